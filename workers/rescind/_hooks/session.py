"""One agent's tool calls, whatever its host. Each is a `ToolGate` call that waits for the host's report."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from rescind._errors import NotCommitted, Revoked
from rescind._hooks import words
from rescind._hooks.runs import Runs
from rescind._run.run import Run
from rescind._shared.background import Tasks
from rescind.tools import Tool, ToolGate, treat_as_unknown
from rescind.tools._linked import ModelCall
from rescind.tools._telling import trim
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.model.intents import StopKind

_OPEN_CALLS = _AGENTS = 256
_REFUSALS = 32
_LEFT_RUNNING = "whatever shell commands left running"


class Kind(Enum):
    # It is refused after a stop, and is not recorded.
    READ = auto()
    WRITE = auto()
    # A write that can leave processes behind, and whose exit status says nothing once a stop has ended it.
    SHELL = auto()


@dataclass(frozen=True)
class Call:
    # No other open call of the session has it.
    id: str
    tool: str
    arguments: Mapping[str, Any]
    kind: Kind = Kind.WRITE
    # The agent or sub-agent whose model made it. Each is told of a change for itself.
    agent: str = ""
    # What it starts that never passes the gate, for receipts to list.
    outside: Sequence[str] = ()


class Ending(Enum):
    DONE = auto()
    # It answered with an error, and may have changed something first.
    FAILED = auto()
    # The host has said that it never started the tool.
    NOT_RUN = auto()
    UNKNOWN = auto()


class ToolError(Exception):
    """The host reported that the tool failed."""


class Interrupted(Exception):
    """The tool was cut short, or the host never said how it ended."""


treat_as_unknown(Interrupted)
_ERRORS = {Ending.FAILED: ToolError, Ending.NOT_RUN: NotCommitted, Ending.UNKNOWN: Interrupted}


class _Open:
    def __init__(self, call: Call) -> None:
        loop = asyncio.get_running_loop()
        self.call = call
        # None lets the tool run.
        self.refusal: asyncio.Future[str | None] = loop.create_future()
        self.ending: asyncio.Future[tuple[Ending, Any]] = loop.create_future()
        self.task: asyncio.Task[None]


@dataclass
class _Agent:
    # What its model is planning for, and what its latest response has been refused with.
    version: int
    next_version: int = 0
    refusals: list[str] = field(default_factory=list)


class Session:
    """A host's protocol calls `before` and `after` for each call, and `between` before a model is asked."""

    def __init__(self, runs: Runs, tools: Mapping[str, Tool] | None = None) -> None:
        self._runs, self._tools, self._first_version = runs, dict(tools or {}), runs.run.version
        self._gate = ToolGate(runs.run, tools)
        self._open: dict[str, _Open] = {}
        self._agents: dict[str, _Agent] = {}
        self._calls = Tasks()
        self._closed = False
        # Past this a call is refused, so a host's own timeout has to be longer.
        self.patience = max(tool.wait for tool in (Tool(), *self._tools.values())) + 30

    async def before(self, call: Call) -> str | None:
        """Give None if the tool may run, or else words for the model. Cancel this if the host has left."""
        if self._closed or len(self._open) >= _OPEN_CALLS:
            raise Invalid(
                "the session has ended" if self._closed else f"{_OPEN_CALLS} calls are under way already"
            )
        # A hook that is set up in two places is run twice.
        if (entry := self._open.get(call.id)) is None or entry.call != call:
            await self.after(call.id, Ending.UNKNOWN, "its id was used again before it was reported")
            entry = self._open[call.id] = _Open(call)
            entry.task = self._calls.spawn(self._make(entry))
        try:
            await asyncio.wait([entry.refusal], timeout=self.patience)
        finally:
            self._withdraw(entry)
        return entry.refusal.result()

    async def after(self, id: str, ending: Ending, detail: Any = None, outside: Sequence[str] = ()) -> None:
        """`detail` is the result to record, or says what went wrong. Only a call's first report counts."""
        if (entry := self._open.pop(id, None)) is None:
            return
        self._withdraw(entry)
        ran = ending in (Ending.DONE, Ending.FAILED)
        if self._runs.ended and ran and (ending is Ending.FAILED or entry.call.kind is Kind.SHELL):
            ending, detail = Ending.UNKNOWN, "it was under way when the agent was stopped"
        try:
            if outside:
                await self._declare(self._gate, outside)
        except RescindError:
            ending, detail = Ending.UNKNOWN, f"the receipt could not be told of {', '.join(outside)}"
        finally:
            entry.ending.set_result((ending, detail))

    def under_way(self, agent: str) -> list[Call]:
        """The agent's calls that have yet to be reported."""
        return [entry.call for entry in self._open.values() if entry.call.agent == agent]

    async def between(self, agent: str, *, can_tell: bool = False) -> str | None:
        """The agent's next calls will come from a model that has read the refusals so far.

        With `can_tell`, this gives any news that the host is to add to the model's next request.
        """
        known = self._agent(agent)
        refusals, known.refusals = known.refusals, []
        await self._gate._told(refusals, (agent,))
        known.version = max(known.version, known.next_version)
        if can_tell and known.version < (run := self._runs.run).version:
            known.version = run.version
            return words.new_objective(run.intent, refused=False)
        return None

    async def close(self) -> None:
        """Call once the host has gone, or will report no more."""
        self._closed = True
        for id in list(self._open):
            await self.after(id, Ending.UNKNOWN, "the agent ended before it reported this call")
        await self._calls.wait()

    def _agent(self, name: str) -> _Agent:
        # A new sub-agent may have been given its task under any version.
        agent = self._agents.pop(name, _Agent(self._first_version))
        self._agents[name] = agent
        trim(self._agents, _AGENTS)
        return agent

    def _withdraw(self, entry: _Open) -> None:
        if not entry.refusal.done():
            self._refuse(entry, words.refusal(self._gate, Unavailable("the gate did not answer")))
            entry.task.cancel()

    def _refuse(self, entry: _Open, text: str) -> None:
        if entry.refusal.done():
            return
        entry.refusal.set_result(text)
        self._forget(entry)
        agent = self._agent(entry.call.agent)
        agent.refusals = [*agent.refusals, text][-_REFUSALS:]

    def _forget(self, entry: _Open) -> None:
        if self._open.get(entry.call.id) is entry:
            del self._open[entry.call.id]

    async def _make(self, entry: _Open) -> None:
        try:
            while not entry.refusal.done():
                run = await self._runs.live()
                try:
                    await self._make_in(run, entry)
                except Revoked as stop:
                    if stop.kind is not StopKind.SUPERSEDED:
                        raise
        except RescindError as error:
            if not entry.refusal.done():
                self._refuse(entry, words.refusal(self._gate, error))
        except ToolError:
            pass
        finally:
            self._refuse(entry, "Rescind failed, so this call was not run. Stop, and tell the user.")

    async def _make_in(self, run: Run, entry: _Open) -> None:
        call, agent = entry.call, self._agent(entry.call.agent)
        if self._gate._run is not run:
            self._gate = ToolGate(run, self._tools)
        gate = self._gate
        if agent.version < run.version:
            agent.next_version = run.version
            self._refuse(entry, words.new_objective(run.intent, refused=True))
            return
        declared = self._tools.get(call.tool)
        if declared.read_only if declared else call.kind is Kind.READ:
            await run._require_scope()
            await self._declare(gate, call.outside)
            entry.refusal.set_result(None)
            self._forget(entry)
            return

        async def run_by_the_host() -> Any:
            try:
                await self._declare(gate, [*call.outside, *[_LEFT_RUNNING] * (call.kind is Kind.SHELL)])
            except RescindError as error:
                self._refuse(entry, words.refusal(gate, error))
            if entry.refusal.done():
                raise NotCommitted("the host was told not to run it")
            entry.refusal.set_result(None)
            ending, detail = await entry.ending
            if ending is Ending.DONE:
                return detail
            raise _ERRORS[ending](detail)

        # As if in a thread: cancelling the wait would not stop the tool, and would lose its report.
        body = ModelCall(run_by_the_host, threaded=True, outlasts_run=True, agent=(call.agent,))
        result = await gate.call(call.tool, call.arguments, body)
        if not entry.refusal.done():
            self._refuse(entry, words.already_done(result))

    async def _declare(self, gate: ToolGate, names: Sequence[str]) -> None:
        try:
            async with asyncio.timeout(gate._run._state.session.caller.timeout):
                await gate.unfenced(names)
        except TimeoutError:
            raise Unavailable("the gate did not answer") from None
