"""The fourth design: all of Rescind, through its public SDK. Run as a program, it is a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop

import rescind
from benchmarks.designs.work import Place, Setup, Work
from benchmarks.designs.workload import LEASE, PARAMETERS, Job, Step
from rescind_controlplane.devtools.demo.bank_client import Voided

_PATIENCE = 60


class Full:
    def __init__(self, client: rescind.Client, token: str) -> None:
        self._client, self.token = client, token

    async def start(self, job: Job) -> None:
        await self._client.create("Benchmark", id=job.id, parameters=PARAMETERS)
        await asyncio.gather(
            *(
                self._client.submit(
                    rescind.TaskCall("branch", {"steps": steps}), job.id, version=1, scope=name, task_id=name
                )
                for name, steps in job.branches.items()
            )
        )

    async def stop(self, job: Job) -> None:
        assert job.change
        if job.cancelled:
            await self._client.cancel(job.id)
        else:
            patch = {job.change.parameter: 1}
            await self._client.amend(job.id, expected_version=1, scope=job.change.scope, parameters=patch)

    async def closing_account(self, job: Job) -> set[str]:
        """The receipt, once it is settled."""
        while not (receipt := await self._client.receipt(job.id)).settled:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return _committed(receipt.operations)

    async def account(self, job: Job) -> set[str]:
        return _committed((await self._client.operations(job.id, limit=100)).items)

    async def result(self, job: Job) -> dict[str, list[str]]:
        return {name: (await self._client.result(job.id, name)).value for name in job.branches}


def _committed(operations: list[rescind.OperationEntry]) -> set[str]:
    return {each.key for each in operations if each.state is rescind.State.COMMITTED}


@asynccontextmanager
async def full(url: str, root_token: str) -> AsyncIterator[Full]:
    async with rescind.connect(url, root_token, timeout=_PATIENCE) as client:
        token, _ = await client.create_token("worker", "worker", grants=[rescind.Grant()])
        yield Full(client, token)


async def serve(setup: Setup) -> None:
    work = Work(setup)

    # The target's key is the one that the other designs send, so that it loses the same replies.
    @rescind.effect(reversibility="compensatable", timeout=LEASE)
    async def charge(op: rescind.Operation, job: str, branch: str) -> None:
        try:
            await work.charge(Place(job, branch, op.version), op.key, op.attempt)
        except Voided:
            raise rescind.NotCommitted("the target had voided this attempt") from None

    @charge.seal
    async def void_unless_charged(op: rescind.Operation, job: str, branch: str) -> rescind.Finding:
        return rescind.Committed(None) if await work.ask("/void", op.key, op.attempt) else rescind.Absent()

    worker = rescind.Worker(effects=[charge], lease=LEASE, timeout=_PATIENCE)

    async def pay(run: rescind.Run, key: str) -> None:
        after: list[str] = []
        while True:
            try:
                return await run.perform(charge(run.intent.id, run.scope), key=key, after=after)
            except (rescind.Ambiguous, rescind.NotCommitted):
                continue
            except rescind.Refused as refused:
                # The other designs are not told of an old effect, so this one goes on as they do.
                if refused.decision.reason_code != "predecessor_committed":
                    raise
                after += refused.decision.keys

    @worker.task
    async def branch(run: rescind.Run, steps: list[Step]) -> list[str]:
        place, results = Place(run.intent.id, run.scope, run.version), []

        async def compute(number: int, before: str) -> str:
            read = run.intent.parameters[steps[number].reads]
            return await work.compute(place, number, steps[number], read, before)

        for number, step in enumerate(steps):
            named = rescind.Step(str(number), [f"parameters.{step.reads}" if step.declared else "arguments"])
            results.append(await run.step(named, compute, number, results[-1] if step.chained else ""))
            await pay(run, results[-1])
        return results

    async with worker.serve(setup.nats, setup.token):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(Setup.given()))
