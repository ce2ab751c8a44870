"""A model's tool calls as operations. Every framework's wrapper is built on this, as your own loop can be."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec import Struct

from rescind import _values, blocking
from rescind._effects import Call, Operation, effect
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost, Revoked
from rescind._invoke import describe, in_thread, is_async
from rescind._run import Run
from rescind._tool_effects import ToolEffect, unbound
from rescind._tool_keys import ToolKeys
from rescind_fence.errors import Conflict, Invalid, RescindError, Unavailable
from rescind_fence.intents.model import Intent, Level
from rescind_fence.operations.model import DEFAULT_TARGET, Reversibility
from rescind_fence.refusals import NextAction, ReasonCode

__all__ = ["TOOL_ERRORS", "Tool", "ToolGate", "operation"]

# What a model should be told of, and may go on from. `Revoked` is not among them: it ends the loop.
TOOL_ERRORS = (Refused, Ambiguous, NotCommitted, ResultLost, Unavailable)

_ADVICE = {
    NextAction.STOP: "Stop. This work is no longer wanted.",
    NextAction.REPLAN: "Do not repeat this call. Plan again for the objective.",
    NextAction.WAIT: "Do not work around this. The same call may be allowed later.",
    NextAction.RETRY: "Make the same call again.",
    NextAction.WAIT_FOR_RESUME: "Stop until the work is resumed.",
    NextAction.READ_AGAIN: "Read the current state, and decide again.",
    NextAction.ACKNOWLEDGE: "Earlier work took effect, and this may duplicate it. Stop, and tell the user.",
    NextAction.USE_ANOTHER_KEY: "This was already done, with other arguments or since undone. Tell the user.",
}
_ASK = "Do not work around this. Stop, and tell the user."
# The call may have been a retry or a replay, of one that did take effect.
_NOT_RUN = "Nothing happened: the tool was not run. That says nothing of any earlier call."

_current = ContextVar[Operation]("operation")


class Tool(Struct, frozen=True, kw_only=True):
    """How one tool is fenced. What it shares with `rescind.effect` means the same here."""

    # It changes nothing, so it is checked against the token and not recorded.
    read_only: bool = False
    # Its business key, from its arguments by name. Without one, the model's call id tells calls apart.
    key: Callable[..., str] | None = None
    # Exceptions that it raises only before it has changed anything.
    harmless: tuple[type[BaseException], ...] = ()
    hold: bool | str = False
    wait: float = 30
    target: str = DEFAULT_TARGET
    reversibility: Reversibility | str = Reversibility.UNKNOWN
    authority: Level | str = Level.CONSEQUENTIAL
    timeout: float = 120
    settles_within: float = 0
    idempotent: bool = False
    # Each takes an `Operation`, and then the tool's arguments by name.
    probe: Callable[..., Any] | None = None
    seal: Callable[..., Any] | None = None
    compensate: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.read_only, bool):
            raise Invalid(f"read_only must be True or False, not {self.read_only!r}")
        for name in ("key", "probe", "seal", "compensate"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise Invalid(f"a tool's {name} must be a function, not {type(given).__name__}")
        if not isinstance(self.harmless, tuple | list) or not all(
            isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.harmless
        ):
            raise Invalid("harmless takes exception types, as in harmless=(KeyError,)")


def operation() -> Operation:
    """The operation that the calling tool is carrying out, for its idempotency key and attempt."""
    try:
        return _current.get()
    except LookupError:
        raise Invalid("this is not inside a tool call that has passed the gate") from None


class ToolGate:
    """Fences the tools of one run. A tool that `tools` does not name is taken to be as `default` says."""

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
        self._loop = self._run._holder.session.loop
        self._tools, self._default = dict(tools or {}), default or Tool()
        self._effects = {name: _declare(name, tool) for name, tool in self._tools.items()}
        self._acknowledged: list[str] = []
        self._keys = ToolKeys(self._run)
        # Holds that have been called for and are not yet in force. Later calls must not overtake them.
        self._filing: set[asyncio.Event] = set()

    @property
    def intent(self) -> Intent:
        return self._run.intent

    @property
    def stamp(self) -> dict[str, Any]:
        """Keep this in the framework's own checkpoint, and give it to `resume`."""
        return {"intent": self.intent.id, "version": self._run.version}

    def resume(self, stamp: Mapping[str, Any] | None, *, from_version: int | None = None) -> None:
        """Raise `Conflict` if a checkpoint is of another intent, or of a version that you have not named."""
        if not isinstance(stamp, Mapping | None):
            raise Invalid(f"{stamp!r} is not a stamp; give `resume` what `gate.stamp` was")
        if stamp is None or (
            stamp.get("intent") == self.intent.id
            and stamp.get("version") in (self._run.version, from_version or self._run.version)
        ):
            return
        made, version = f"version {stamp.get('version')} of {stamp.get('intent')!r}", self._run.version
        raise Conflict(
            f"the checkpoint was made under {made}, and this run is under version {version} of "
            f"{self.intent.id!r}. Start afresh, or tell the model what has changed and pass from_version",
            version,
        )

    def check(self) -> None:
        """Raise `Revoked` if the token has fired. Call it before each request to the model."""
        self._run.token.raise_if_revoked()

    def acknowledge(self, keys: Iterable[str]) -> None:
        """Say that these predecessors are known to have committed, and that further calls are still right."""
        self._acknowledged = list(dict.fromkeys([*self._acknowledged, *_values.sequence("keys", keys)]))

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        function: Callable[[], Any],
        *,
        call_id: str | None = None,
        harmless: Sequence[type[BaseException]] = (),
    ) -> Any:
        """Have `function()`, async or plain, carry out one tool call. A replay gives its result as JSON.

        Raises as `run.perform` does, except that a harmless exception comes out as itself.
        """
        if not isinstance(arguments, Mapping):
            raise Invalid(f"the arguments of {name!r} must be a mapping, not {type(arguments).__name__}")
        if not callable(function):
            raise Invalid(f"the gate takes a function that calls {name!r}, not {type(function).__name__}")
        here = asyncio.get_running_loop()

        async def start() -> Any:
            value = function() if is_async(function) else await in_thread(function)
            return await value if inspect.isawaitable(value) else value

        if here is self._loop:
            return await self._call(name, arguments, start, call_id, harmless)
        # The tool stays on its framework's loop, and the run on its own.
        there = self._call(name, arguments, lambda: _on(here, start()), call_id, harmless)
        return await _on(self._loop, there)

    def call_sync(
        self,
        name: str,
        arguments: Mapping[str, Any],
        function: Callable[[], Any],
        *,
        call_id: str | None = None,
        harmless: Sequence[type[BaseException]] = (),
    ) -> Any:
        """`call`, from any thread but the one that the run's event loop is on."""
        if asyncio._get_running_loop() is self._loop:
            raise Invalid("call_sync would block the run's own event loop; await `call`, or use a thread")
        calling = self.call(name, arguments, function, call_id=call_id, harmless=harmless)
        future = asyncio.run_coroutine_threadsafe(calling, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def explain(self, error: RescindError, now: Intent | None = None) -> dict[str, Any]:
        """An error as a tool result, in words that a model cannot take for a success, or for a failure.

        `now` is the intent as it stands, if it has changed since the run opened.
        """
        status, happened, advice = "refused", _NOT_RUN, _ASK
        if isinstance(error, Ambiguous):
            status, happened = "unknown", "The tool was started, and it MAY HAVE TAKEN EFFECT."
            advice = (
                "Do not assume either way. Do not do it by other means. The very same call is safe to repeat."
            )
        elif isinstance(error, ResultLost):
            status, happened, advice = (
                "done",
                "This took effect earlier, and its result was not kept.",
                "Do not repeat it.",
            )
        elif isinstance(error, NotCommitted):
            status, happened, advice = (
                "failed",
                "The tool ran, and changed nothing.",
                "It is safe to try again.",
            )
        elif isinstance(error, Refused):
            advice = _ADVICE.get(error.decision.required_next_action, _ASK)  # type: ignore[call-overload]
        elif isinstance(error, Unavailable):
            advice = _ADVICE[NextAction.WAIT]
        elif isinstance(error, Revoked):
            advice = _ADVICE[NextAction.REPLAN if error.kind == "superseded" else NextAction.STOP]
        intent = now or self.intent
        return {
            "status": status,
            "happened": happened,
            "reason_code": error.decision.reason_code if isinstance(error, Refused) else error.code,
            "reason": str(error),
            "objective": intent.objective,
            "version": intent.version,
            "next": advice,
        }

    def _tool(self, name: str) -> Tool:
        return self._tools.get(name, self._default)

    async def _call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        start: Callable[[], Awaitable[Any]],
        call_id: str | None,
        harmless: Sequence[type[BaseException]],
    ) -> Any:
        tool = self._tool(name)
        if tool.read_only:
            await self._run._require_scope()
            return await start()
        if name not in self._effects:
            self._effects[name] = _declare(name, tool)
        raised: list[BaseException] = []
        filed = asyncio.Event()

        async def carry_out(op: Operation, /, **_: Any) -> Any:
            filed.set()
            _current.set(op)
            try:
                return await start()
            except (*tool.harmless, *harmless) as error:
                raised.append(error)
                raise NotCommitted(describe(error)) from error

        call = self._effects[name].call(arguments, carry_out)
        ahead = list(self._filing)
        if tool.hold is not False:
            self._filing.add(filed)
        try:
            key = await self._key(name, arguments, call_id)
            for hold in ahead:
                await hold.wait()
            return await self._perform(call, tool, key, filed)
        except NotCommitted:
            if raised:
                raise raised[-1] from None
            raise
        finally:
            filed.set()
            self._filing.discard(filed)

    async def _perform(self, call: Call[Any], tool: Tool, key: str, filed: asyncio.Event) -> Any:
        perform = partial(self._run.perform, call, key, after=self._acknowledged, hold=tool.hold)
        try:
            try:
                result = await perform(wait=tool.wait if tool.hold is False else 0)
            except (Refused, Ambiguous) as error:
                # Only the gate's own "not yet" is asked again, never a tool that has been started.
                refusal = error if isinstance(error, Refused) else error.__cause__
                if tool.hold is False or filed.is_set() or not isinstance(refusal, Refused):
                    raise
                filed.set()
                if not (tool.wait and refusal.decision.retryable):
                    raise
                result = await perform(wait=tool.wait)
        except BaseException as error:
            if isinstance(error, Refused) and not error.decision.retryable:
                # Any other final refusal says nothing of how an earlier call ended.
                if error.decision.reason_code == ReasonCode.KEY_COMPENSATED:
                    self._keys.note(key, answered=True)
            else:
                self._keys.note(key, answered=isinstance(error, NotCommitted | ResultLost))
            raise
        self._keys.note(key, answered=True)
        return result

    async def _key(self, name: str, arguments: Mapping[str, Any], call_id: str | None) -> str:
        if (business_key := self._tool(name).key) is None:
            return await self._keys.choose(name, arguments, call_id)
        try:
            return business_key(**arguments)
        except Exception as error:
            raise Invalid(
                f"the key of {name!r} could not be made from the arguments {list(arguments)}: "
                f"{describe(error)}"
            ) from error


def _declare(name: str, tool: Tool) -> ToolEffect:
    shared = "target", "reversibility", "authority", "timeout", "settles_within", "idempotent"
    spec = effect(name=name, **{option: getattr(tool, option) for option in shared})(unbound)._spec
    made = ToolEffect(unbound, spec, None)
    for kind in ("probe", "seal", "compensate"):
        if hook := getattr(tool, kind):
            getattr(made, kind)(hook)
    return made


async def _on(loop: asyncio.AbstractEventLoop, work: Any) -> Any:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
