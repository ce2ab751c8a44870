"""Passing a model's tool calls through the gate, for an agent loop of your own or a framework's wrapper."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rescind import _values, blocking
from rescind._cancellation.activities import Ended, unwrap
from rescind._effects.effect import Operation
from rescind._effects.tool_effect import ToolEffect
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._run import unfenced
from rescind._run.run import Run
from rescind._run.turn import Turn
from rescind.tools import _dangling
from rescind.tools._body import Body, on
from rescind.tools._caller_thread import CallerThread
from rescind.tools._dangling import Filled, Missing
from rescind.tools._declaration import Tool, declare
from rescind.tools._failures import treat_as_unknown
from rescind.tools._identity import Unique
from rescind.tools._linked import LinkedWrite, ModelCall, call_digest, earlier_operations, explain
from rescind.tools._running import RunningTool, current
from rescind.tools._telling import Telling, trim
from rescind.tools._write import Shared
from rescind_fence import limits
from rescind_fence.errors import Conflict, Invalid, RescindError, Unavailable
from rescind_fence.model.briefings import Told
from rescind_fence.model.intents import Intent, Level
from rescind_fence.model.operations import State

__all__ = ["TOOL_ERRORS", "Tool", "ToolGate", "operation", "treat_as_unknown"]

# What a model should be told of, and may go on from. `Revoked` is not among them: it ends the loop.
TOOL_ERRORS = (Refused, Ambiguous, NotCommitted, ResultLost, Unavailable)
_SUBAGENTS = 64


def operation() -> Operation:
    """Inside a tool, return its `Operation`, which has the idempotency key and the attempt's number."""
    running = current.get()
    if running is None or running.operation is None:
        raise Invalid("this is not inside a tool call that has passed the gate")
    return running.operation


class ToolGate:
    """Performs the tool calls of one run as operations, so that a stop refuses them and a receipt lists them.

    `tools` says how each tool is fenced, by name. Any other follows `default`, or else counts as a write.
    """

    def __init__(
        self, run: Run | blocking.Run, tools: Mapping[str, Tool] | None = None, *, default: Tool | None = None
    ) -> None:
        if not isinstance(run, Run | blocking.Run):
            raise Invalid(f"a ToolGate takes a run, from `client.run(...)`, not {type(run).__name__}")
        if not isinstance(tools, Mapping | None):
            raise Invalid(f'a ToolGate takes a Tool for each name, as in {{"pay": Tool()}}, not {tools!r}')
        for name, tool in [*(tools or {}).items(), (None, default or Tool())]:
            if not isinstance(tool, Tool):
                raise Invalid(f"{repr(name) if name else 'default'} must be a Tool(...), not {tool!r}")
        self._run = run._inner if isinstance(run, blocking.Run) else run
        self._loop = self._run._state.session.loop
        self._tools, self._default = dict(tools or {}), default or Tool()
        self._effects = {name: declare(name, tool) for name, tool in self._tools.items()}
        self._shared = Shared(self._run)
        # The loop has resumed an earlier turn's checkpoint, and has yet to ask its model.
        self._outdated = False
        self._telling = Telling(self._run)
        # What a sub-agent has been told counts for its own calls, since its caller may never hear of it.
        self._told_within: dict[Hashable, list[str]] = {}

    @property
    def intent(self) -> Intent:
        """The version of the intent that the run works under."""
        return self._run.intent

    @property
    def stamp(self) -> dict[str, Any]:
        """The intent's id and version, the run's id and a turn's conversation, as JSON.

        Keep it in your loop's checkpoint, and give it to `resume`.
        """
        stamp = {
            "intent": self.intent.id,
            "version": self._run.version,
            "run": self._run._state.authority.run,
        }
        return stamp | ({"conversation": self._run.conversation} if isinstance(self._run, Turn) else {})

    def resume(self, stamp: Mapping[str, Any] | None, *, from_version: int | None = None) -> bool:
        """Call this when you go on from a checkpoint, with the `stamp` that was saved in it.

        It raises `Conflict` if that is of another intent, or of another version than the run's or
        `from_version`. A turn also takes one of any earlier turn of its conversation, and then this returns
        False: the checkpoint's pending calls are not to be made. Until the `check` before the next request to
        the model, `call` raises `Conflict`.
        """
        self._outdated = not self._resume(stamp, from_version)
        return not self._outdated

    def _resume(self, stamp: Mapping[str, Any] | None, from_version: int | None) -> bool:
        observed = self._run._state.authority.mandate.observed
        if (
            (stamp := _checked(stamp)) is None
            or observed
            or (
                stamp.get("intent") == self.intent.id
                and stamp.get("version") in (self._run.version, from_version or self._run.version)
            )
        ):
            self._shared.progress.restart()
            return True
        if isinstance(self._run, Turn) and stamp.get("conversation") == self._run.conversation:
            self._shared.progress.restart()
            return False
        made, version = f"version {stamp.get('version')} of {stamp.get('intent')!r}", self._run.version
        raise Conflict(
            f"the checkpoint was made under {made}, and this run is under version {version} of "
            f"{self.intent.id!r}. Start afresh, or tell the model what has changed and pass from_version",
            version,
        )

    def check(self) -> None:
        """Raise `Revoked` if the token has fired. Call it before each request to the model."""
        if outer := current.get():
            outer.check_before_request()
        self._run.token.raise_if_revoked()
        self._outdated = False

    def acknowledge(self, keys: Iterable[str]) -> None:
        """Let calls go on although the operations of stopped work with these keys have committed."""
        known = self._shared.acknowledged
        self._shared.acknowledged = list(dict.fromkeys([*known, *_values.sequence("keys", keys)]))

    async def told(self, prompt: object) -> None:
        """Call this once the model has answered `prompt`: the text, or the messages, that it was sent.

        Operations are acknowledged if `prompt` has the words about them from the turn's briefing, from
        `recover` or from `explain`. Call it before you make the tool calls in the model's answer.
        """
        await self._told(prompt)

    def told_sync(self, prompt: object) -> None:
        """Call `told` from any thread but the one that the run's event loop is on."""
        if told := self._note_told(prompt):
            self._block(lambda: self._telling.record(told), name="told")

    async def recover(
        self, name: str, *, call_id: str, position: str, stamp: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Give a tool result for a call that a stop left without one. This never runs the tool.

        `call_id` and `position` are what `call` was, or would have been, given. `stamp` is that of the run
        whose model made the call. The result's `status` is `done`, `error`, `failed`, `undone`, `not_run`,
        `interrupted` (for a tool that only reads) or `unknown`. `done` has the `result`, if it was kept.
        """
        for what, given in {"name": name, "id": call_id, "position": position}.items():
            if not (given and isinstance(given, str)):
                raise Invalid(f"a call's {what} must be text that is not empty, not {given!r}")
        call = Missing(name, self._digest(name, call_id, position), _checked(stamp))
        [filled] = await self._fill([call], wait=True)
        self._expect(filled)
        return filled.words | ({"result": filled.result[0]} if filled.result else {})

    def recover_sync(
        self, name: str, *, call_id: str, position: str, stamp: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Call `recover` from any thread but the one that the run's event loop is on."""
        work = partial(self.recover, name, call_id=call_id, position=position, stamp=stamp)
        return dict(self._block(work, name="recover"))

    async def unfenced(self, names: Iterable[str]) -> None:
        """Declare abilities that never pass the gate, such as hosted tools, so that receipts list them.

        Call it before they can be used. Declaring a new one raises `Revoked` if the run has been stopped.
        """
        state, given = self._run._state, _values.sequence("names", names)
        if not all(isinstance(name, str) for name in given):
            raise Invalid(f"the names of unfenced abilities must be text, and these are {given!r}")
        state.session.require_same_process()
        if unfenced.undeclared(state, self._run.scope, given):
            await on(self._loop, unfenced.declare(state, self._run.scope, given))

    def unfenced_sync(self, names: Iterable[str]) -> None:
        """Call `unfenced` from any thread but the one that the run's event loop is on."""
        given = _values.sequence("names", names)
        if unfenced.undeclared(self._run._state, self._run.scope, map(str, given)):
            self._block(lambda: self.unfenced(given))

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        function: Callable[[], Any],
        *,
        call_id: str | None = None,
        position: str | None = None,
        harmless: Sequence[type[BaseException]] = (),
    ) -> Any:
        """Have `function()`, async or plain, carry out the call of the tool `name` if the gate admits it.

        `call_id` is the model's id for the call, and `position` names the response that has it. They tell a
        replay, which returns the recorded result as JSON, from a new call. `harmless` lists exception
        types to add to those in `Tool.harmless`.

        The tool's own error comes out as itself, unless the tool has a key, a probe or a seal. Otherwise this
        raises as `Run.perform` does. A stop leaves the tool to finish, and ends any agent that it started.
        """
        if not isinstance(arguments, Mapping):
            raise Invalid(f"the arguments of {name!r} must be a mapping, not {type(arguments).__name__}")
        if not callable(function):
            raise Invalid(f"the gate takes a function that calls {name!r}, not {type(function).__name__}")
        if not isinstance(position, str | None):
            raise Invalid(f"a call's position must be text, not {type(position).__name__}")
        if self._outdated:
            raise Conflict(
                f"this call of {name!r} is from the checkpoint of an earlier turn. "
                "Call `gate.check()`, and ask the model again with the new message",
                self._run.version,
            )
        self._run._state.session.require_same_process()
        tool, outer = self._tool(name), current.get()
        body = function if isinstance(function, Body) else Body(function)
        link = (self._digest(name, call_id, position) if call_id and position else "", "")
        agent: Hashable = outer
        if isinstance(body, ModelCall):
            link, agent = (body.call, body.response), outer or body.agent
        if position and not isinstance(position, Unique):
            position = ascii((self._run._state.authority.mandate.task, self._run.scope, position))
        with outer.nested() if outer else contextlib.nullcontext():
            if tool.read_only:
                return await self._look(body, outer)
            shared = self._shared
            if own := self._told_within.get(agent):
                shared = replace(shared, acknowledged=_latest(shared.acknowledged, own))
            write = LinkedWrite(shared, tool, self._effect(name), arguments, body, harmless)
            write.link(*link)
            return unwrap(await on(self._loop, _ended(write.make(call_id, position))))

    def call_sync(
        self,
        name: str,
        arguments: Mapping[str, Any],
        function: Callable[[], Any],
        *,
        call_id: str | None = None,
        position: str | None = None,
        harmless: Sequence[type[BaseException]] = (),
    ) -> Any:
        """Make a `call` from any thread but the one that the run's event loop is on.

        A plain function runs on the calling thread, unless its tool has a timeout.
        """
        here = CallerThread()
        if callable(function) and self._tool(name).timeout is None:
            function = replace(function if isinstance(function, Body) else Body(function), thread=here.run)
        return self._block(
            lambda: self.call(
                name, arguments, function, call_id=call_id, position=position, harmless=harmless
            ),
            here,
        )

    def explain(self, error: RescindError, now: Intent | None = None) -> dict[str, Any]:
        """Turn one of `TOOL_ERRORS` into a tool result that tells the model what happened and what to do.

        `now` is the intent as it stands, if it has changed since the run opened.
        """
        for each in (earlier := earlier_operations(error)):
            self._telling.expect(each.text, [each.told])
        return explain(error, now or self.intent, earlier)

    def _digest(self, name: str, call_id: str, position: str) -> str:
        return call_digest(
            (self._run._state.authority.mandate.task, self._run.scope, position), name, call_id
        )

    async def _fill(self, calls: Sequence[Missing], *, wait: bool) -> list[Filled]:
        self._run._state.session.require_same_process()
        outcomes = await on(self._loop, _dangling.look_up(self._run, calls, wait=wait))
        return [
            _dangling.filled(call, outcome, self._recorded_as(call.name, outcome.operations))
            for call, outcome in zip(calls, outcomes, strict=True)
        ]

    def _recorded_as(self, name: str, operations: Sequence[object]) -> ToolEffect | None:
        tool = self._tool(name)
        recorded = not tool.read_only and Level(tool.authority).exceeds(Level.PROPOSE)
        # Not `_effect`, since a model may have made the name up, and it need not be a valid one.
        return declare("tool", tool) if recorded or operations else None

    def _expect(self, filled: Filled) -> None:
        for each in filled.operations:
            self._telling.expect(each.text, [each.told])

    async def _told(self, prompt: object, agent: Hashable = None) -> None:
        if told := self._note_told(prompt, agent):
            await on(self._loop, self._telling.record(told))

    def _note_told(self, prompt: object, agent: Hashable = None) -> list[Told]:
        """Returns what the ledger is to record."""
        agent = current.get() or agent
        told = self._telling.found_in(prompt, once=agent is None)
        keys = [each.key for each in told if each.state is State.COMMITTED]
        if agent is None:
            if keys:
                self._shared.acknowledged = _latest(self._shared.acknowledged, keys)
            return told
        if keys:
            self._told_within[agent] = _latest(self._told_within.pop(agent, []), keys)
            trim(self._told_within, _SUBAGENTS)
        return []

    def _tool(self, name: str) -> Tool:
        return self._tools.get(name, self._default)

    def _effect(self, name: str) -> ToolEffect:
        return self._effects.get(name) or self._effects.setdefault(name, declare(name, self._default))

    async def _look(self, body: Body, outer: RunningTool | None) -> Any:
        run, progress = self._run, self._shared.progress
        began = progress.now()
        await on(self._loop, run._require_scope())
        try:
            return await body.look(RunningTool(run._state, run.scope, outer.operation if outer else None))
        finally:
            progress.looked(began)

    def _block(
        self,
        work: Callable[[], Coroutine[Any, Any, Any]],
        here: CallerThread | None = None,
        name: str = "call",
    ) -> Any:
        self._run._state.session.require_same_process()
        if asyncio._get_running_loop() is self._loop:
            raise Invalid(
                f"{name}_sync would block the run's own event loop; await `{name}`, or use a thread"
            )
        future = asyncio.run_coroutine_threadsafe(_ended(work()), self._loop)
        try:
            if here:
                here.serve(until=future)
            return unwrap(future.result())
        finally:
            future.cancel()


def _checked(stamp: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not isinstance(stamp, Mapping | None):
        raise Invalid(f"{stamp!r} is not a stamp; give what `gate.stamp` was")
    return stamp


def _latest(known: list[str], new: list[str]) -> list[str]:
    """As many as one call can name."""
    return [*(key for key in known if key not in new), *new][-limits.NAMED_KEYS :]


async def _ended(work: Coroutine[Any, Any, Any]) -> Ended:
    """Crossing between threads would replace some exceptions, and `SystemExit` would end the run's loop."""
    try:
        return await work, None
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        return None, error
