"""Rescind, through its public SDK, on a throwaway `rescind dev` stack. Run as a program, it is the worker."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from importlib.metadata import version
from typing import ClassVar

import rescind
from benchmarks import machine
from benchmarks.peers import driver, work
from benchmarks.peers.work import Job
from rescind_controlplane.devtools.local.launch import temporary_stack

_PATIENCE = 60


async def _tick(op: rescind.Operation, job: Job) -> bool:
    return work.effect(job, int(op.key))


def _pay(op: rescind.Operation, job: Job) -> bool:
    try:
        return work.effect(job, int(op.key))
    except work.Refused:
        raise rescind.NotCommitted("the target had been sealed") from None


def effects() -> dict[str, rescind.Effect[[Job], bool]]:
    """By kind of job."""
    return {
        "tick": rescind.effect(name="tick")(_tick),
        "pay": rescind.effect(name="pay")(_pay),
        "freeze": rescind.effect(name="freeze", timeout=work.FROZEN_SECONDS)(_pay),
    }


class Driver(driver.Driver):
    peer = False
    settings: ClassVar = {
        "plain": "`rescind dev` as it comes: tokens, history, the journal, metrics, and appendfsync always. "
        "An effect is `run.perform`. A crowd is a group of intents, stopped by `cancel_group`. "
        "The target has neither a probe nor a seal.",
        "sealed": "With a seal, which a second process answers.",
    }

    async def open(self) -> str:
        profiles = self.stage.enter_context(temporary_stack()).profiles
        owner, worker = profiles["owner"], profiles["worker"]
        self._owner = await self.stage.enter_async_context(
            rescind.connect(owner.url, owner.token, timeout=_PATIENCE)
        )
        if self.variant == "sealed":
            sealed = [self._with_seal(effect) for effect in effects().values()]
            await self.stage.enter_async_context(rescind.connect(worker.url, worker.token, effects=sealed))
        self.stage.worker = await self.stage.spawn(__name__, url=worker.url, token=worker.token)
        return f"Rescind {version('rescind')}, {machine.servers()}"

    def _with_seal(self, effect: rescind.Effect[[Job], bool]) -> rescind.Effect[[Job], bool]:
        @effect.seal
        async def seal(op: rescind.Operation, job: Job) -> rescind.Finding:
            landed = self.stage.target.seal(job.id, int(op.key))
            return rescind.Committed(False) if landed else rescind.Absent()

        return effect

    async def start(self, jobs: Sequence[Job]) -> None:
        groups = [jobs[0].crowd] if jobs[0].crowd else []
        await asyncio.gather(*(self._owner.create("Work", id=job.id, groups=groups) for job in jobs))
        await super().start(jobs)

    async def cancel(self, job: Job) -> None:
        await self._owner.cancel(job.id)

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        await self._owner.cancel_group(jobs[0].crowd)

    async def last_word(self, job: Job) -> str | None:
        outcome = (await self._owner.receipt(job.id)).outcome
        return None if outcome is rescind.Outcome.PENDING else outcome

    async def recorded(self, job: Job) -> set[int]:
        """As its receipt has them. A repeated cancel changes nothing."""
        receipt = await self._owner.cancel(job.id)
        operations, cursor = receipt.operations, receipt.cursor
        while cursor:
            page = await self._owner.operations(job.id, epoch=receipt.cause.epoch, cursor=cursor)
            operations, cursor = operations + page.items, page.cursor
        return {int(each.key) for each in operations if each.state is rescind.State.COMMITTED}


async def _work() -> None:
    setup, effect_of = work.setup(), effects()

    async def carry_out(job: Job) -> None:
        with contextlib.suppress(rescind.Revoked):
            async with client.run(job.id, version=1) as run:
                if job.kind == "wait":
                    await work.wait(job)
                for number in itertools.count():
                    if not await run.perform(effect_of[job.kind](job), key=str(number)):
                        break
            work.mark("done", job.id)

    async with rescind.connect(setup["url"], setup["token"], timeout=_PATIENCE) as client:
        await work.take_jobs(carry_out)


if __name__ == "__main__":
    work.serve(_work())
