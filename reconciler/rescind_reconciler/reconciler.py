"""The reconciler's three loops. Any number of replicas may run them."""

import asyncio
from functools import partial

from rescind_fence.store.store import Store
from rescind_reconciler.checks.check import Ask, check_operation
from rescind_reconciler.checks.scheduler import CheckScheduler
from rescind_reconciler.claims import Claim, JobQueue, StoreJobs
from rescind_reconciler.jobs.cleanups import clean_up
from rescind_reconciler.jobs.dispatch import sweep
from rescind_reconciler.pacing import Pacing
from rescind_reconciler.relay import Publish, relay

_JOBS_AT_ONCE = 32
_CLAIM_MARGIN = 5_000


async def reconcile(store: Store, ask: Ask, publish: Publish, pacing: Pacing) -> None:
    """Runs until cancelled."""
    # Apart, so that slow targets can use up every check and still not delay a sweep.
    sweeps = StoreJobs(store, partial(sweep, store, pacing), pacing.ageing)
    jobs = JobQueue(
        store,
        sweeps,
        concurrency=_JOBS_AT_ONCE,
        claim_for=_CLAIM_MARGIN,
        poll=pacing.poll,
        refill_at=_JOBS_AT_ONCE // 2,
    )
    claim_for = pacing.answer_within + _CLAIM_MARGIN

    async def visit(claim: Claim) -> bool | None:
        return await (clean_up if claim.job.kind == "cleanup" else check_operation)(store, ask, pacing, claim)

    targets = CheckScheduler(store, visit, pacing, claim_for)
    checks = JobQueue(store, targets, concurrency=pacing.concurrency, claim_for=claim_for, poll=pacing.poll)
    async with asyncio.TaskGroup() as loops:
        loops.create_task(jobs.run())
        loops.create_task(checks.run())
        loops.create_task(relay(store, publish, pacing.poll))
