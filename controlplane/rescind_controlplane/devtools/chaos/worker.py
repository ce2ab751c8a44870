"""A worker process: many runs at once, on whichever intents the owner has posted."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio

import rescind
from rescind.tools import ToolGate
from rescind_controlplane.devtools.chaos import commands, tool_calls, workload
from rescind_controlplane.devtools.chaos.logs import Called, Log, Told, now
from rescind_controlplane.devtools.chaos.skew import Skew
from rescind_controlplane.devtools.chaos.target_client import Target
from rescind_controlplane.devtools.chaos.workload import Board, Job, ProcessConfig, Try

# Nobody creates it, so the gate must never let it act.
_MISSING = "never-created"
# These follow a loss of data: of the intent, of its version, or of the token.
_AFTER_LOSS = (rescind.NotFound, rescind.Conflict, rescind.Forbidden)
_EXPECTED_ERRORS = (rescind.Revoked, rescind.Refused, rescind.Unavailable, *_AFTER_LOSS)


class _CallContext(NamedTuple):
    run: str
    opened: float
    asked: float
    plan: Try


# Not among the effect's arguments, which must be the same for every try at a key.
_context = ContextVar[_CallContext]("asking")


class Worker:
    def __init__(self, config: ProcessConfig, target: Target) -> None:
        self._config, self._target = config, target
        self._log, self._board = Log(Path(config.folder), config.name), Board(Path(config.folder))
        self._numbers, self._tools = itertools.count(), tool_calls.ToolCalls(config.name, self._log, target)
        self._unused = defaultdict[str, list[int]](config.keys.copy)
        self.working = True
        sealable = rescind.effect(name="sealable", timeout=workload.EFFECT_SECONDS)(self._write)
        probed = rescind.effect(name="probe_only", timeout=workload.EFFECT_SECONDS)(self._write)
        sealable.seal(self._seal)
        sealable.probe(self._probe)
        probed.probe(self._probe)
        self.effects = sealable, sealable, sealable, probed

    async def lane(self, client: rescind.Client, number: int) -> None:
        rng = workload.seeded(self._config.seed, self._config.name, number)
        while self.working:
            job, use_missing = workload.job(rng), rng.random() < 0.01
            posted = (_MISSING, 1) if use_missing else self._board.read(job.lane)
            if posted and self._unused[posted[0]]:
                with contextlib.suppress(*_EXPECTED_ERRORS):
                    await self._run(client, job, *posted)
            await asyncio.sleep(0.05)

    async def _run(self, client: rescind.Client, job: Job, intent: str, version: int) -> None:
        async with client.run(intent, version=version, scope=job.scope) as run:
            opened = now()
            attempt = (
                partial(self._call_tool, run, tool_calls.gate_for(run), opened)
                if job.lane in workload.TOOL_LANES
                else partial(self._try, run, intent, opened, [])
            )
            for pause, tries in job.bursts:
                await asyncio.sleep(pause)
                if not (self.working and self._unused[intent]):
                    return
                async with anyio.create_task_group() as burst:
                    for plan in tries:
                        burst.start_soon(attempt, plan)

    async def _call_tool(self, run: rescind.Run, gate: ToolGate, opened: float, plan: Try) -> None:
        # Its key is the gate's to choose. This keeps the intent to the size of the others.
        if unused := self._unused[run.intent.id]:
            unused.pop()
            with contextlib.suppress(TimeoutError, rescind.Ambiguous, *_EXPECTED_ERRORS):
                await self._tools.make(gate, run.id, opened, plan)

    async def _try(self, run: rescind.Run, intent: str, opened: float, after: list[str], plan: Try) -> None:
        unused = self._unused[intent]
        if plan.fresh and not unused:
            return
        number = unused.pop() if plan.fresh else plan.key
        key, asked, call = f"k{number}", now(), self.effects[number % len(self.effects)]()
        _context.set(_CallContext(run.id, opened, asked, plan))
        again = plan.fresh
        try:
            place = run.within(plan.within) if plan.within else run
            result = await place.perform(call, key, after=after, wait=0)
            self._log.write(Told(intent, key, run.id, asked, now(), result=result))
            again = False
        except rescind.Refused as refused:
            code = refused.decision.reason_code
            self._log.write(Told(intent, key, run.id, asked, now(), refusal=code))
            if code == "predecessor_committed":
                after[:] = dict.fromkeys([*after, *refused.decision.keys])
        except (rescind.Ambiguous, rescind.NotCommitted, *_EXPECTED_ERRORS):
            pass
        finally:
            # To be retried, by whichever run gets there, under whichever version.
            if again:
                unused.insert(len(unused) // 2, number)

    async def _write(self, op: rescind.Operation) -> str:
        run, opened, asked, plan = _context.get()
        call = f"{self._config.name}/{next(self._numbers)}"
        self._log.write(
            Called(call, op.intent, op.key, op.attempt, run, op.epoch, op.scope, opened, asked, now())
        )
        if plan.mode == "declined":
            raise rescind.NotCommitted("declined")
        if plan.mode == "request lost":
            raise ConnectionResetError
        written = await self._ask("write", op, call=call, delay=plan.delay)
        if plan.mode == "reply lost":
            raise ConnectionResetError
        if written is None:
            raise rescind.NotCommitted("the target had sealed this attempt out")
        return written

    async def _seal(self, op: rescind.Operation) -> rescind.Finding:
        return _finding(await self._ask("seal", op))

    async def _probe(self, op: rescind.Operation) -> rescind.Finding:
        return _finding(await self._ask("probe", op))

    async def _ask(self, verb: str, op: rescind.Operation, **more: Any) -> str | None:
        return await self._target.ask(verb, op.intent, op.key, op.attempt, **more)


def _finding(call: str | None) -> rescind.Finding:
    return rescind.Committed(call) if call else rescind.Absent()


async def _main(config: ProcessConfig, skew: Skew) -> None:
    target = await Target.connect(config.target)
    worker = Worker(config, target)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(target.listen())
        async with commands.connected(*worker.effects) as client:
            lanes = [tasks.create_task(worker.lane(client, n)) for n in range(workload.WORKER_LANES)]
            async for command, *details in commands.receive():
                if command == "skew":
                    skew.set(*details)
                elif command == "rest":
                    # It stays connected, to answer the reconciler.
                    worker.working = False
                    await asyncio.wait(lanes)


if __name__ == "__main__":
    asyncio.run(_main(commands.config(), Skew()))
