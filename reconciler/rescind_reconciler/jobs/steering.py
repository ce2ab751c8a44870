"""Jobs that follow a decision, a new policy or an undo. Each has taken effect; these record it."""

from functools import partial

from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.actions import current_state
from rescind_fence.actions import operations as operation_actions
from rescind_fence.actions import policy as policy_actions
from rescind_fence.model.inbox import RequestState
from rescind_fence.model.tasks import TaskState
from rescind_fence.records import inbox as records
from rescind_fence.records import inbox_waits, operations, tasks
from rescind_fence.records import policy as policy_records
from rescind_fence.rules import inbox as rules
from rescind_fence.rules import undo
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, Stored, Txn, index, queries, system
from rescind_reconciler.claims import Claim, a_few_at_a_time
from rescind_reconciler.pacing import Pacing

_BATCH = 32


async def copy_policy(store: Store, pacing: Pacing, claim: Claim) -> None:
    await policy_actions.enforce(store, claim.job.tenant)


async def review(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Close the inbox requests that have lapsed, and wake the tasks whose wait is over."""
    partition, (_, tenant, intent, place) = claim.partition, claim.job
    awaits, _, cursor = place.partition(".")
    if awaits and not await _over(store, keys := store.intent(tenant, intent), awaits):
        stored = await store.read(partition, records.item(keys, awaits))
        return timestamps.from_date(stored.record.expires) if stored and stored.record.expires else None
    spans = index.resume([inbox_waits.span(intent, awaits)], cursor or None)
    batch = await store.read(partition, queries.members(partition.intents(tenant), spans, _BATCH))

    async def visit(entry: str) -> None:
        _, owner, awaited, task = entry.split("\0")
        if await _over(store, keys := store.intent(tenant, owner), awaited) and task:
            await _wake(store, keys, task, awaited)

    await a_few_at_a_time(visit, batch)
    if len(batch) == _BATCH:
        more = inbox_waits.review(partition, tenant, store.now(), intent, awaits, index.cursor(batch[-1]))
        await store.commit(partition, Txn(writes=[more]))
    return None


async def undone(store: Store, pacing: Pacing, claim: Claim) -> None:
    """A compensation has committed, so the operation that it undoes is compensated."""
    keys, ctx = store.intent(claim.job.tenant, claim.job.owner), system(claim.job.tenant)
    if by := await store.read(keys.partition, operations.operation(keys, claim.job.name)):
        key = by.record.deciding.undoes
        load = partial(operation_actions.read_snapshot, store, keys, key, lambda record: record.deciding)
        await store.transact(keys.partition, load, partial(undo.undone, keys, ctx, by.record), ctx)


async def _over(store: Store, keys: IntentKeys, awaited: str) -> bool:
    if version := inbox_waits.policy_in(awaited):
        in_force = await store.read(keys.partition, policy_records.in_force(keys.partition, keys.tenant))
        return in_force.latest > version
    ctx, item = system(keys.tenant), records.item(keys, awaited)
    while (stored := await store.read(keys.partition, item)) and stored.record.state is RequestState.OPEN:
        snapshot = await current_state.read(store, keys, records.snapshot(keys, stored.record.scope))
        if (txn := rules.lapse(keys, ctx, stored, snapshot, store.now())) is None:
            return False
        await store.commit(keys.partition, txn)
    return True


async def _wake(store: Store, keys: IntentKeys, id: str, awaited: str) -> None:
    def decide(stored: Stored[tasks.Record] | None, now: int) -> Plan[None]:
        if stored is None or (stored.record.state, stored.record.awaits) != (TaskState.QUEUED, awaited):
            return Plan(None)
        return Plan(None, tasks.save(keys, stored, replace(stored.record, awaits="", due=now)))

    await store.transact(keys.partition, tasks.task(keys, id), decide, system(keys.tenant))
