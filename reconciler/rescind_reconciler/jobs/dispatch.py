"""Runs each kind of job. A stop leaves its follow-up to these, so its own cost is fixed."""

from functools import partial

from rescind_fence.actions import runs as run_actions
from rescind_fence.actions import turns
from rescind_fence.records import runs
from rescind_fence.rules import run_endings
from rescind_fence.store.store import Store
from rescind_fence.transactions import one, system, together
from rescind_fence.transactions.steps import Lifetime
from rescind_reconciler.claims import REMOVED, Claim, a_few_at_a_time
from rescind_reconciler.jobs import cleanups, erasure, groups, retention, revocations, steering, tasks
from rescind_reconciler.pacing import Pacing

# After each batch a job goes to the back of the queue, so a huge intent holds up no other.
_BATCH = 128


async def sweep(store: Store, pacing: Pacing, claim: Claim) -> None:
    steps = {
        "revocation": revocations.follow,
        "quiet": revocations.await_quiet,
        "lease": _lease,
        "run": _stop_window,
        "copy": groups.copy,
        "triage": groups.triage,
        "walk": groups.walk,
        "timer": tasks.timer,
        "wake": tasks.wake,
        "restart": tasks.settle,
        "collect": tasks.settle,
        "aftermath": cleanups.review,
        "policy": steering.copy_policy,
        "review": steering.review,
        "undone": steering.undone,
        "remove": retention.remove,
        "idle": _idle,
        "erase": erasure.finish,
    }
    due = await steps[claim.job.kind](store, pacing, claim)
    if due != REMOVED:
        await store.commit(claim.partition, claim.done() if due is None else claim.again(due))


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
        keys, ctx = store.intent(tenant, intent), system(tenant)
        load = partial(run_actions.read_snapshot, store, keys, run)
        await store.transact(keys.partition, load, partial(run_endings.lose, keys, ctx), ctx)

    await a_few_at_a_time(lambda entry: lose(*entry), batch)
    return store.now() if len(batch) == _BATCH else None


async def _idle(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    return await turns.end_if_idle(store, store.intent(claim.job.tenant, claim.job.owner))


async def _stop_window(store: Store, pacing: Pacing, claim: Claim) -> None:
    keys, ctx = store.intent(claim.job.tenant, claim.job.owner), system(claim.job.tenant)
    load = partial(run_actions.read_snapshot, store, keys, claim.job.name)
    await store.transact(keys.partition, load, partial(run_endings.block, keys, ctx), ctx)
