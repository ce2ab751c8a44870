"""Jobs for tasks and timers. A fence has already decided what becomes of each task; these record it."""

from rescind_fence import measures
from rescind_fence.actions import current_state
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Change, Revocation
from rescind_fence.records import history, intents, task_queues
from rescind_fence.records import tasks as records
from rescind_fence.records.task_queues import Subqueue
from rescind_fence.rules import intents as intent_rules
from rescind_fence.rules import sweeps, task_lifecycle
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Txn, index, queries, system, together
from rescind_fence.transactions.jobs import Kind
from rescind_reconciler.claims import Claim
from rescind_reconciler.pacing import Pacing

_BATCH = 32
# So many in one step of a job, before it goes to the back of the queue.
_BATCHES = 8


async def settle(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Start some root tasks again under the new version, or file some dropped ones away."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    if (cause := await store.read(keys.partition, intents.revocation(keys, int(claim.job.name)))) is None:
        return None
    for _ in range(_BATCHES):
        if await _settle_batch(store, keys, claim.job.kind, cause):
            return None
    return store.now()


async def _settle_batch(store: Store, keys: IntentKeys, kind: Kind, cause: Revocation) -> bool:
    """Says whether none is left."""
    spans = sweeps.task_spans(kind, cause)
    if not (rows := await store.read(keys.partition, records.indexed(keys, spans, _BATCH + 1))):
        return True
    wanted, last = [(s.record.id, s.record.scope) for _, s in rows[:_BATCH]], len(rows) <= _BATCH
    query = together(intents.existing_head(keys), task_lifecycle.snapshots(keys, wanted))
    head, snapshots = await current_state.read(store, keys, query)
    restarted, txn = task_lifecycle.settle_all(keys, snapshots, now := store.now())
    txn.require(intents.at_epoch(keys, head.epoch))
    if restarted:
        ctx = system(keys.tenant, cause.trace_id)
        txn.write(history.append(keys, ctx, now, EventKind.TASKS_RESTARTED, cause, count=restarted))
    if last and kind == "collect":
        txn.measure(measures.QUEUE_CANCELLATION.since(cause.at, now))
    return await store.commit(keys.partition, txn) and last


async def wake(store: Store, pacing: Pacing, claim: Claim) -> None:
    partition, (_, tenant, intent, cursor) = claim.partition, claim.job
    spans = index.resume([task_queues.parked(intent)], cursor or None)
    batch = await store.read(partition, queries.members(partition.intents(tenant), spans, _BATCH))
    txn = Txn()
    for subqueue in map(Subqueue.parse_parked, batch):
        txn.include(subqueue.unpark(store.intent(tenant, subqueue.intent)))
    if len(batch) == _BATCH:
        txn.write(task_queues.wake(partition, tenant, intent, store.now(), index.cursor(batch[-1])))
    await store.commit(partition, txn)


async def timer(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """End an intent at its deadline, or lift a deferral."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    # Reading an intent is what applies a deadline that has passed.
    query = together(intents.deadline(keys), intents.revocation(keys, int(claim.job.name or 0)))
    deadline, deferral = await current_state.read(store, keys, query)
    if deferral is None:
        return deadline
    state = await current_state.read(store, keys, intents.state(keys, deferral.scope))
    change = Change(keys.id, deferral.scope, "the time that it was deferred to has come")
    edit = Edit(keys, system(keys.tenant, deferral.trace_id), change, state, store.now())
    if edit.fence.hold != deferral:
        return None
    txn = intent_rules.lift(edit, deferral).txn
    return None if txn and await store.commit(keys.partition, txn) else store.now()
