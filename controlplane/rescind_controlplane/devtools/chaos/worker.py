"""A worker process: many runs at once, on whichever intents the owner has posted."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio

import rescind
from rescind import tools
from rescind_controlplane.devtools.chaos import commands, workload
from rescind_controlplane.devtools.chaos.logs import Called, Failed, Finished, Log, Told, Turn, now
from rescind_controlplane.devtools.chaos.target_client import Target
from rescind_controlplane.devtools.chaos.workload import Board, Job, ProcessConfig, Try

# Nobody creates it, so the gate must never let it act.
_MISSING = "never-created"
# These follow a loss of data: of the intent, of its version, or of the token.
_AFTER_LOSS = (rescind.NotFound, rescind.Conflict, rescind.Forbidden)
_EXPECTED_ERRORS = (rescind.Revoked, rescind.Refused, rescind.Unavailable, *_AFTER_LOSS)
# As the default, but for a timeout that is short enough for a dead worker's calls to be settled in time,
# and a short wait behind a call that only the audit will resolve.
_PLAIN = tools.Tool(timeout=4 * workload.EFFECT_SECONDS, wait=workload.EFFECT_SECONDS)


class SeatTaken(Exception):
    """The tool's own error."""


class ToolCalls:
    """A worker's calls of a plain tool: one with no business key, probe or seal."""

    def __init__(self, name: str, log: Log, target: Target) -> None:
        self._log, self._target = log, target
        self._names = (f"{name}/tool{number}" for number in itertools.count())

    async def make(self, gate: tools.ToolGate, run: str, opened: float, plan: Try) -> None:
        """As a model would, it answers an error by making the same call once more."""
        seat = next(self._names)
        for mode in (plan.mode, "lands"):
            call = next(self._names)
            tool = partial(self._book, call, seat, run, opened, now(), plan._replace(mode=mode))
            with contextlib.suppress(SeatTaken):
                await gate.call(workload.TOOL, {"seat": seat}, tool, call_id=call)
                return

    async def _book(self, call: str, seat: str, run: str, opened: float, asked: float, plan: Try) -> str:
        op = tools.operation()
        named = op.intent, op.key, op.attempt
        self._log.write(Called(call, *named, run, op.epoch, op.scope, opened, asked, now(), seat))
        written = None
        if plan.mode != "fails":
            # As an HTTP client's would, its timeout leaves the request on its way.
            async with asyncio.timeout(workload.EFFECT_SECONDS):
                written = await self._target.ask("write", *named, call=call, delay=plan.delay)
        if written is None or plan.mode == "fails half way":
            self._log.write(Failed(call, op.intent, now()))
            raise SeatTaken(call)
        return written


class Skew:
    """Makes the clocks of this process wrong, for the SDK and for asyncio alike."""

    def __init__(self) -> None:
        self._since = self._reading = now()
        self._rate, self._wall = 1.0, time.time() - now()
        time.monotonic = self._monotonic
        time.time = lambda: self._monotonic() + self._wall
        time.time_ns = lambda: int(time.time() * 1e9)

    def set(self, rate: float, step: float) -> None:
        """Both clocks run at this rate from now on, and the wall clock jumps by so many seconds."""
        self._reading, self._since, self._rate = self._monotonic(), now(), rate
        self._wall += step

    def _monotonic(self) -> float:
        return self._reading + (now() - self._since) * self._rate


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
        self._numbers, self._tools = itertools.count(), ToolCalls(config.name, self._log, target)
        self._unused = defaultdict[str, list[int]](config.keys.copy)
        self._rng = workload.seeded(config.seed, config.name)
        self.working = True
        sealable = rescind.effect(name="sealable", timeout=workload.EFFECT_SECONDS)(self._write)
        probed = rescind.effect(name="probe_only", timeout=workload.EFFECT_SECONDS)(self._write)
        sealable.seal(self._seal)
        sealable.probe(self._probe)
        probed.probe(self._probe)
        self.effects = sealable, sealable, sealable, probed

    async def lane(self, client: rescind.Client, number: int) -> None:
        rng = workload.seeded(self._config.seed, self._config.name, number)
        chat = number < workload.TURN_LANES
        draw = workload.turn if chat else workload.job
        while self.working:
            job, use_missing = draw(rng), not chat and rng.random() < 0.01
            posted = (_MISSING, 1) if use_missing else self._board.read(job.lane)
            if posted and self._unused[posted[0]]:
                with contextlib.suppress(*_EXPECTED_ERRORS):
                    await (
                        self._take_turn(client, job, posted[0]) if chat else self._run(client, job, *posted)
                    )
            await asyncio.sleep(0.05)

    async def _run(self, client: rescind.Client, job: Job, intent: str, version: int) -> None:
        async with client.run(intent, version=version, scope=job.scope) as run:
            opened = now()
            attempt = (
                partial(self._call_tool, run, tools.ToolGate(run, default=_PLAIN), opened)
                if job.lane in workload.TOOL_LANES
                else partial(self._try_in_series, run, intent, opened, [])
            )
            await self._work(job, intent, attempt)

    async def _take_turn(self, client: rescind.Client, job: Job, chat: str) -> None:
        asked = now()
        async with client.turn(chat, "Book seats", when_busy=job.when_busy, wait=job.wait) as turn:
            opened, gate = now(), tools.ToolGate(turn, default=_PLAIN)
            self._log.write(Turn(chat, turn.id, turn.epoch, asked, opened, turn.briefing))
            await gate.told(turn.briefing)
            await self._work(job, chat, partial(self._call_tool, turn, gate, opened))
            self._log.write(Finished(chat, turn.id, now()))

    async def _work(self, job: Job, intent: str, attempt: Callable[[Try], Coroutine[Any, Any, None]]) -> None:
        for pause, tries in job.bursts:
            await asyncio.sleep(pause)
            if not (self.working and self._unused[intent]):
                return
            async with anyio.create_task_group() as burst:
                for plan in tries:
                    burst.start_soon(attempt, plan)

    async def _call_tool(self, run: rescind.Run, gate: tools.ToolGate, opened: float, plan: Try) -> None:
        # Its key is the gate's to choose. This keeps the intent to the size of the others.
        if unused := self._unused[run.intent.id]:
            unused.pop()
            with contextlib.suppress(TimeoutError, rescind.Ambiguous, *_EXPECTED_ERRORS):
                await self._tools.make(gate, run.id, opened, plan)

    async def _try_in_series(
        self, run: rescind.Run, intent: str, opened: float, after: list[str], plan: Try
    ) -> None:
        """As many tries as the load, for as long as each commits. A stop then finds the run at work."""
        for _ in range(self._config.load):
            if (number := await self._try(run, intent, opened, after, plan)) is None or not self.working:
                return
            # What it has acknowledged holds for the rest of the run.
            plan, after = workload.sequel(self._rng, number), []

    async def _try(
        self, run: rescind.Run, intent: str, opened: float, after: list[str], plan: Try
    ) -> int | None:
        """Returns the number of the key, if that has committed."""
        unused = self._unused[intent]
        if plan.fresh and not unused:
            return None
        number = unused.pop() if plan.fresh else plan.key
        key, asked, call = f"k{number}", now(), self.effects[number % len(self.effects)]()
        _context.set(_CallContext(run.id, opened, asked, plan))
        again = plan.fresh
        try:
            place = run.within(plan.within) if plan.within else run
            result = await place.perform(call, key, after=after, wait=0)
            self._log.write(Told(intent, key, run.id, asked, now(), result=result))
            again = False
            return number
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
                unused.insert(max(len(unused) // 2, len(unused) - 10), number)
        return None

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
