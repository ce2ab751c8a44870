"""Follows up one revocation, until its operations are checked and its last run has ended."""

from collections.abc import Mapping
from functools import partial

from rescind_fence import measures, scopes, timestamps, tracing
from rescind_fence.actions import operations as operation_actions
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation
from rescind_fence.records import history, inbox_waits, intent_marks, intents, operations, receipts, runs
from rescind_fence.records.ledger import BEING_CHECKED, Attempt, Record
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, index, queries, system
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.steps import Count, Empty, Remove
from rescind_fence.transactions.txn import Plan, Txn, one, together
from rescind_reconciler.checks import classify
from rescind_reconciler.claims import Claim, a_few_at_a_time
from rescind_reconciler.jobs import tasks
from rescind_reconciler.pacing import Pacing

# After each batch a job goes to the back of the queue, so a huge intent holds up no other.
_BATCH = 128
_LONGEST_QUIET_WAIT = 600_000


async def follow(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Flag what a revocation left open, then wait for the last of it to be looked into."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    cause = await store.read(keys.partition, intents.revocation(keys, int(claim.job.name)))
    if cause is None:
        return None
    with tracing.continuing("reconcile", cause.traceparent or "", intent=keys.id, epoch=cause.epoch):
        return await _step(store, pacing, claim, keys, cause)


async def _step(
    store: Store, pacing: Pacing, claim: Claim, keys: IntentKeys, cause: Revocation
) -> int | None:
    ctx = system(keys.tenant, cause.trace_id)
    unflagged = operations.unflagged(cause.scope, cause.epoch, cause.scope)
    query = together(
        receipts.tally(keys, cause),
        queries.members(keys.index, unflagged, _BATCH),
        one(Count(keys.partition.intents(keys.tenant), inbox_waits.span(keys.id)), bool),
        intent_marks.last_activity(keys),
    )
    tally, batch, any_waiting, last_activity = await store.read(keys.partition, query)
    if tally.stage is receipts.Stage.FINISHED:
        return None

    now, txn, checking = store.now(), Txn(), tally.count(*BEING_CHECKED)
    stage = receipts.Stage.STARTED if batch or checking else receipts.Stage.FINISHED
    event = partial(history.append, keys, ctx, now)
    if tally.stage is None:
        txn.write(event(EventKind.RECONCILIATION_STARTED, cause, open=checking))
        txn.include(await tasks.follow_up(store, keys, ctx, cause, tally.dropped_tasks))
        if any_waiting:
            txn.write(inbox_waits.review(keys.partition, keys.tenant, now, keys.id))
    if not batch:
        txn.require(*(Empty(keys.index, span) for span in unflagged))
        txn.write(Remove(keys.index, index.member(intents.UNSWEPT, cause.scope, cause.epoch)))
    if stage is receipts.Stage.FINISHED:
        txn.require(*operations.none_in(keys, BEING_CHECKED, cause.scope, cause.epoch, cause.since))
        txn.write(event(EventKind.RECONCILIATION_FINISHED, cause))
        txn.measure(measures.RECONCILIATION.since(cause.at, now, cause.kind))
        if _running(tally.runs):
            job = Job.of("quiet", keys, str(cause.epoch))
            txn.write(job.schedule(keys.partition.jobs, _much_later(pacing, cause, now), Rank.COLLECT))
        else:
            txn.measure(measures.QUIET.since(cause.at, last_activity or 0, cause.kind))
    guard, write = receipts.advance(keys, cause, tally.stage, stage)
    txn.require(guard)
    txn.write(write)
    if not await store.commit(keys.partition, txn) or batch:
        await a_few_at_a_time(partial(_flag, store, keys, ctx, cause, pacing), batch)
        return now
    # An operation that settles brings this job forward; the wait is for when it could not tell which.
    return None if stage is receipts.Stage.FINISHED else _later(pacing, cause, now)


async def await_quiet(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Wait for a reconciled revocation's last run to end, to measure how long that took."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    if (cause := await store.read(keys.partition, intents.revocation(keys, int(claim.job.name)))) is None:
        return None
    query = together(runs.tally(keys, cause.scope, cause.epoch), intent_marks.last_activity(keys))
    counts, last_activity = await store.read(keys.partition, query)
    if _running(counts):
        return _much_later(pacing, cause, store.now())
    done = claim.done()
    done.measure(measures.QUIET.since(cause.at, last_activity or 0, cause.kind))
    await store.commit(keys.partition, done)
    return None


def _running(counts: Mapping[runs.RunState, int]) -> int:
    return counts[runs.RunState.RUNNING] + counts[runs.RunState.BLOCKED]


def _later(pacing: Pacing, cause: Revocation, now: int) -> int:
    return now + pacing.backoff(now - timestamps.from_date(cause.at))


def _much_later(pacing: Pacing, cause: Revocation, now: int) -> int:
    """Looking late does not change the measure, and thousands that looked often would slow real work."""
    return now + max(pacing.shortest_wait, min(now - timestamps.from_date(cause.at), _LONGEST_QUIET_WAIT))


async def _flag(
    store: Store, keys: IntentKeys, ctx: RequestContext, cause: Revocation, pacing: Pacing, entry: str
) -> None:
    def pick(record: Record) -> Attempt | None:
        beneath = (attempt for attempt in record.unresolved() if scopes.covers(cause.scope, attempt.scope))
        return next(
            (attempt for attempt in beneath if (attempt.sweep_epoch or cause.epoch) < cause.epoch), None
        )

    def decide(snapshot: OperationSnapshot, now: int) -> Plan[None]:
        attempt = pick(snapshot.stored.record) if snapshot.stored else None
        if attempt is None:
            return Plan(None)
        return classify.flag(AttemptUpdate(keys, ctx, snapshot, attempt, now), cause, pacing)

    load = partial(operation_actions.read_snapshot, store, keys, index.split(entry)[3], pick, cause.scope)
    await store.transact(keys.partition, load, decide, ctx)
