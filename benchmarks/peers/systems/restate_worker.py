"""Jobs as invocations of a Restate service. Run as a program, it serves them."""

import asyncio
import itertools

import restate
from restate.serde import JsonSerde

from benchmarks.peers import work
from benchmarks.peers.work import Job
from rescind_controlplane.devtools.local.servers import HOST

jobs = restate.Service("jobs")


@jobs.handler()
async def carry_out(ctx: restate.Context, fields: list[str]) -> None:
    job, tuned = Job(*fields), work.setup()["variant"] == "tuned"
    # Without a serde, the SDK inspects the function's signature at every step.
    options = restate.RunOptions(serde=JsonSerde()) if tuned else restate.RunOptions()
    if job.kind == "wait":
        await ctx.run_typed("wait", work.wait, options, job)
    for number in itertools.count():
        step = ctx.run_typed("effect", _effect, options, job, number)
        _, more = await (_to_its_end(step) if tuned and job.kind != "tick" else step)
        if not more:
            break
    work.mark("done", job.id)


async def _effect(job: Job, number: int) -> tuple[int, bool]:
    blocks = job.kind != "tick"
    return number, await asyncio.to_thread(work.effect, job, number) if blocks else work.effect(job, number)


async def _to_its_end(step: restate.RestateDurableFuture[tuple[int, bool]]) -> tuple[int, bool]:
    """A cancelled invocation stays open until its step has ended, so that its journal has the result."""
    try:
        # A cancel that interrupted `await step` would become the step's result.
        await restate.wait_completed(step)
    except restate.TerminalError:
        await step
        raise
    return await step


async def _work() -> None:
    work.mark("ready")
    await restate.serve(restate.app([jobs]), host=HOST, port=work.setup()["port"])


if __name__ == "__main__":
    work.serve(_work())
