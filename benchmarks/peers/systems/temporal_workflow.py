"""Jobs as Temporal workflows. They are apart because the default sandbox imports them again for each run."""

import asyncio
import contextlib
import functools
import itertools
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

with workflow.unsafe.imports_passed_through():
    from benchmarks.peers import work
    from benchmarks.peers.work import Job

QUEUE = "work"
_LONG = timedelta(hours=1)


@activity.defn
async def wait(job: Job, heartbeat_seconds: float) -> None:
    """An activity hears of a cancel in the answer to a heartbeat."""
    with work.running(job):
        while True:
            activity.heartbeat()
            await asyncio.sleep(heartbeat_seconds)


@activity.defn
async def effect(job: Job, number: int) -> tuple[int, bool]:
    blocks = job.kind != "tick"
    more = await asyncio.to_thread(work.effect, job, number) if blocks else work.effect(job, number)
    if not more:
        work.mark("done", job.id)
    return number, more


@workflow.defn
class Waiting:
    @workflow.run
    async def run(self, jobs: list[Job], heartbeat_seconds: float) -> None:
        start = functools.partial(workflow.start_activity, wait, start_to_close_timeout=_LONG)
        await asyncio.gather(*(start(args=[job, heartbeat_seconds]) for job in jobs))


@workflow.defn
class Performing:
    @workflow.run
    async def run(self, job: Job, variant: str) -> None:
        for number in itertools.count():
            step = _start_effect(job, number, variant)
            _, more = await (step if variant == "default" else _to_its_end(step))
            if not more:
                return


def _start_effect(job: Job, number: int, variant: str) -> workflow.ActivityHandle[tuple[int, bool]]:
    if variant == "local":
        return workflow.start_local_activity(effect, args=[job, number], start_to_close_timeout=_LONG)
    return workflow.start_activity(
        effect,
        args=[job, number],
        task_queue=QUEUE,
        start_to_close_timeout=timedelta(seconds=work.FROZEN_SECONDS) if job.kind == "freeze" else _LONG,
        retry_policy=RetryPolicy(maximum_attempts=1),
    )


async def _to_its_end(step: workflow.ActivityHandle[tuple[int, bool]]) -> tuple[int, bool]:
    """A cancelled workflow stays open until its effect has ended, so that its history has the result."""
    try:
        return await asyncio.shield(step)
    except asyncio.CancelledError:
        with contextlib.suppress(ActivityError):
            await step
        raise
