"""The work that a fence leaves for later, so that raising it costs the same whatever lies beneath."""

from functools import partial

from rescind_fence import moments, scopes
from rescind_fence.history import records as history
from rescind_fence.history.model import EventKind
from rescind_fence.inbox import waiting
from rescind_fence.intents import records as intents
from rescind_fence.intents.model import Revocation
from rescind_fence.operations import actions as operation_actions
from rescind_fence.operations import records as operations
from rescind_fence.operations.evidence import Amendment, Exhibit
from rescind_fence.operations.ledger import BEING_CHECKED, Attempt, Record
from rescind_fence.receipts import records as receipts
from rescind_fence.receipts.records import Stage
from rescind_fence.runs import actions as run_actions
from rescind_fence.runs import endings
from rescind_fence.runs import records as runs
from rescind_fence.store import index
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin, system
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Count, Empty, Lifetime, Members, Plan, Remove, Txn, one, together
from rescind_reconciler import aftermath, classify, groups, steering, tasks
from rescind_reconciler.claims import Claim, a_few_at_a_time
from rescind_reconciler.pacing import Pacing

# After each batch a job goes to the back of the queue, so a huge intent holds up no other.
_BATCH = 128


async def sweep(store: Store, pacing: Pacing, claim: Claim) -> None:
    steps = {
        "revocation": _revocation,
        "lease": _lease,
        "run": _stop_window,
        "copy": groups.copy,
        "triage": groups.triage,
        "walk": groups.walk,
        "timer": tasks.timer,
        "wake": tasks.wake,
        "restart": tasks.settle,
        "collect": tasks.settle,
        "aftermath": aftermath.review,
        "policy": steering.copy_policy,
        "review": steering.review,
        "undone": steering.undone,
    }
    due = await steps[claim.job.kind](store, pacing, claim)
    await store.commit(claim.partition, claim.done() if due is None else claim.again(due))


async def _revocation(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Flag what a revocation left open, then wait for the last of it to be looked into."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    cause = await store.read(keys.partition, intents.revocation(keys, int(claim.job.name)))
    if cause is None:
        return None
    origin = system(keys.tenant, cause.trace_id)
    unflagged = operations.unflagged(cause.scope, cause.epoch, cause.scope)
    query = together(
        receipts.tally(keys, cause),
        one(Members(keys.index, unflagged, _BATCH), list),
        one(Count(keys.partition.intents(keys.tenant), waiting.span(keys.id)), bool),
    )
    tally, batch, any_waiting = await store.read(keys.partition, query)
    if tally.stage is Stage.FINISHED:
        return None

    now, txn, checking = store.now(), Txn(), tally.count(*BEING_CHECKED)
    stage = Stage.STARTED if batch or checking else Stage.FINISHED
    event = partial(history.append, keys, origin, now)
    if tally.stage is None:
        txn.write(event(EventKind.RECONCILIATION_STARTED, cause, open=checking))
        txn.write(*await tasks.follow_up(store, keys, origin, cause, tally.dropped_tasks))
        if any_waiting:
            txn.write(waiting.review(keys.partition, keys.tenant, now, keys.id))
    if not batch:
        txn.require(*(Empty(keys.index, span) for span in unflagged))
        txn.write(Remove(keys.index, index.member(intents.UNSWEPT, cause.scope, cause.epoch)))
    if stage is Stage.FINISHED:
        txn.require(*operations.none_in(keys, BEING_CHECKED, cause.scope, cause.epoch))
        txn.write(event(EventKind.RECONCILIATION_FINISHED, cause))
    guard, write = receipts.advance(keys, cause, tally.stage, stage)
    txn.require(guard)
    txn.write(write)
    if not await store.commit(keys.partition, txn) or batch:
        await a_few_at_a_time(partial(_flag, store, keys, origin, cause, pacing), batch)
        return now
    # An operation that settles brings this job forward; the wait is for when it could not tell which.
    return None if stage is Stage.FINISHED else now + pacing.backoff(now - moments.from_date(cause.at))


async def _flag(
    store: Store, keys: IntentKeys, origin: Origin, cause: Revocation, pacing: Pacing, entry: str
) -> None:
    def pick(record: Record) -> Attempt | None:
        beneath = (attempt for attempt in record.unresolved() if scopes.covers(cause.scope, attempt.scope))
        return next(
            (attempt for attempt in beneath if (attempt.sweep_epoch or cause.epoch) < cause.epoch), None
        )

    def decide(exhibit: Exhibit, now: int) -> Plan[None]:
        attempt = pick(exhibit.stored.record) if exhibit.stored else None
        return (
            classify.flag(Amendment(keys, origin, exhibit, attempt, now), cause, pacing)
            if attempt
            else Plan(None)
        )

    load = partial(operation_actions.exhibit, store, keys, index.split(entry)[3], pick, cause.scope)
    await store.transact(keys.partition, load, decide, origin)


async def _lease(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Once a lease has expired, record its runs as lost. The gate has refused them since it did."""
    _, tenant, actor, name = claim.job
    session, lease = name.split(".")
    key = claim.partition.lease(tenant, actor, session)
    query = together(
        runs.lease(key), one(Lifetime(key), int), runs.under_lease(claim.partition, lease, _BATCH)
    )
    current, lifetime, batch = await store.read(claim.partition, query)
    if current == lease:
        return store.now() + max(lifetime, 0) + 1

    async def lose(intent: str, run: str) -> None:
        keys, origin = store.intent(tenant, intent), system(tenant)
        load = partial(run_actions.situation, store, keys, run)
        await store.transact(keys.partition, load, partial(endings.lose, keys, origin), origin)

    await a_few_at_a_time(lambda entry: lose(*entry), batch)
    return store.now() if len(batch) == _BATCH else None


async def _stop_window(store: Store, pacing: Pacing, claim: Claim) -> None:
    keys, origin = store.intent(claim.job.tenant, claim.job.owner), system(claim.job.tenant)
    load = partial(run_actions.situation, store, keys, claim.job.name)
    await store.transact(keys.partition, load, partial(endings.block, keys, origin), origin)
