"""A worker's calls of a plain tool: one with no business key, probe or seal."""

import asyncio
import contextlib
import itertools
from functools import partial

import rescind
from rescind import tools
from rescind_controlplane.devtools.chaos import workload
from rescind_controlplane.devtools.chaos.logs import Called, Failed, Log, now
from rescind_controlplane.devtools.chaos.target_client import Target
from rescind_controlplane.devtools.chaos.workload import Try

# As the default, but for a timeout that is short enough for a dead worker's calls to be settled in time.
_PLAIN = tools.Tool(timeout=4 * workload.EFFECT_SECONDS)


class SeatTaken(Exception):
    """The tool's own error."""


def gate_for(run: rescind.Run) -> tools.ToolGate:
    return tools.ToolGate(run, default=_PLAIN)


class ToolCalls:
    def __init__(self, name: str, log: Log, target: Target) -> None:
        self._log, self._target = log, target
        self._names = (f"{name}/tool{number}" for number in itertools.count())

    async def make(self, gate: tools.ToolGate, run: str, opened: float, plan: Try) -> None:
        """As a model would, it answers an error by making the same call once more."""
        arguments = {"seat": next(self._names)}
        for mode in (plan.mode, "lands"):
            call = next(self._names)
            tool = partial(self._book, call, run, opened, now(), plan._replace(mode=mode))
            with contextlib.suppress(SeatTaken):
                await gate.call(workload.TOOL, arguments, tool, call_id=call)
                return

    async def _book(self, call: str, run: str, opened: float, asked: float, plan: Try) -> str:
        op = tools.operation()
        named = op.intent, op.key, op.attempt
        self._log.write(Called(call, *named, run, op.epoch, op.scope, opened, asked, now()))
        written = None
        if plan.mode != "fails":
            # As an HTTP client's would, its timeout leaves the request on its way.
            async with asyncio.timeout(workload.EFFECT_SECONDS):
                written = await self._target.ask("write", *named, call=call, delay=plan.delay)
        if written is None or plan.mode == "fails half way":
            self._log.write(Failed(call, op.intent, now()))
            raise SeatTaken(call)
        return written
