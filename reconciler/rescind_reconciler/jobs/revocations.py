"""Follows up one revocation, until its operations are checked and its last run has ended."""

from functools import partial

from rescind_fence import measures, scopes, timestamps, tracing
from rescind_fence.actions import operations as operation_actions
from rescind_fence.model.intents import Revocation
from rescind_fence.records import intent_marks, intents, receipts, runs
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.rules import sweeps
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, index, system
from rescind_fence.transactions.txn import Plan, together
from rescind_reconciler.checks import classify
from rescind_reconciler.claims import REMOVED, Claim, a_few_at_a_time
from rescind_reconciler.pacing import Pacing

# A group's members wait in their thousands for the same few targets, so they seldom look for themselves.
_MEMBER_WAIT = 5_000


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
    found = await store.read(keys.partition, sweeps.snapshot(keys, cause))
    if found.stage is receipts.Stage.FINISHED:
        return None
    now = store.now()
    age = now - timestamps.from_date(cause.at)
    txn = sweeps.step(keys, cause, found, now, now + pacing.slow_backoff(age))
    if found.finishes:
        txn.write(claim.job.finish(claim.queue))
    if not await store.commit(keys.partition, txn) or found.unflagged:
        ctx = system(keys.tenant, cause.trace_id)
        await a_few_at_a_time(partial(_flag, store, keys, ctx, cause, pacing), found.unflagged)
        return now
    if found.finishes:
        return REMOVED
    # An operation that settles brings this job forward; the wait is for when it could not tell which.
    return now + (pacing.backoff(age) if cause.group is None else pacing.slow_backoff(age + _MEMBER_WAIT))


async def await_quiet(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Wait for a reconciled revocation's last run to end, to measure how long that took."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    if (cause := await store.read(keys.partition, intents.revocation(keys, int(claim.job.name)))) is None:
        return None
    query = together(runs.live(keys, cause.scope, cause.epoch), intent_marks.last_activity(keys))
    live, last_activity = await store.read(keys.partition, query)
    if live:
        return store.now() + pacing.slow_backoff(store.now() - timestamps.from_date(cause.at))
    done = claim.done()
    done.measure(measures.QUIET.since(cause.at, last_activity or 0, cause.kind))
    await store.commit(keys.partition, done)
    return REMOVED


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
