"""One call of a tool that may change something: finding its key, performing it and returning its result."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rescind._cancellation.activities import capture, unwrap
from rescind._effects import target_state
from rescind._effects.effect import Operation
from rescind._effects.invoke import describe, is_async
from rescind._effects.tool_effect import ToolEffect, WrongGuess
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._run.effects import SharedNames
from rescind._run.operations import late_reports
from rescind._run.run import Run
from rescind._values import Validated
from rescind.tools import _advice
from rescind.tools._body import Body, is_answer, on, verdict
from rescind.tools._declaration import Tool
from rescind.tools._identity import Identity, Keying, ReplayTracker
from rescind.tools._running import RunningTool, current
from rescind.tools._shown import Moment, Shown
from rescind_fence import limits
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.findings import Finding
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import SHARED_NAMES
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.model.runs import CheckRun


@dataclass
class Shared:
    """What the calls of one gate know of each other."""

    run: Run
    acknowledged: list[str] = field(default_factory=list)
    progress: ReplayTracker = field(default_factory=ReplayTracker)
    # Holds that have been called for and are not yet in force. Later calls must not overtake them.
    filing: set[asyncio.Event] = field(default_factory=set)
    shown: Shown = field(default_factory=Shown)
    # The latest call was the first of its kind. A loop that replays or repeats would guess keys in vain.
    guessing: bool = True


class _NotStarted(NotCommitted):
    def __init__(self, refusal: Decision) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


class Write:
    def __init__(
        self,
        shared: Shared,
        tool: Tool,
        effect: ToolEffect,
        arguments: Mapping[str, Any],
        body: Body,
        harmless: Sequence[type[BaseException]],
    ) -> None:
        """On the caller's loop, which the tool stays on. The rest is on the run's."""
        self._shared, self._run, self._tool, self._effect = shared, shared.run, tool, effect
        self._arguments, self._body, self._harmless = arguments, body, (*tool.harmless, *harmless)
        self._loop = asyncio.get_running_loop()
        self._call = effect.call(arguments, self._execute)
        self._call.effect._outlasts_run = body.outlasts_run
        if tool.state:
            self._call.effect._reader = self._read_state
        self._began = Moment(0, None, current.get() or getattr(body, "agent", None))
        # The key that it was last tried under.
        self._key = ""
        self._filed = asyncio.Event()
        self._identity: Identity | None = None
        self._running: RunningTool | None = None
        # How the tool ended, if it ran. The caller gets these themselves, and never a copy.
        self._result: list[Any] = []
        self._error: BaseException | None = None

    async def make(self, call_id: str | None, position: str | None) -> Any:
        shared = self._shared
        ahead, began = list(shared.filing), shared.progress.now()
        self._began = self._began._replace(tick=began, position=position)
        if self._tool.hold is not False:
            shared.filing.add(self._filed)
        try:
            if self._tool.key is None:
                self._identity = Identity(self._effect.name, self._call, call_id, position)
            await late_reports.delivered(self._run._state)
            result = await self._keyed(ahead)
        except asyncio.CancelledError:
            if self._running:
                self._running.abandon()
            raise
        except Exception as error:
            if isinstance(error, Refused):
                self._refused(error.decision)
            if is_answer(error) or isinstance(error, NotCommitted | ResultLost):
                self._answered(began)
            if not (is_answer(error) and self._error):
                raise
        else:
            self._answered(began)
            return self._result[0] if self._result else result
        finally:
            self._filed.set()
            shared.filing.discard(self._filed)
        # Outside the handler, which would become its context.
        _advice.mark_as_the_tools(self._error)
        if self._body.yielded:
            return self._body.yielded(self._error)
        raise self._error

    def _now(self) -> Moment:
        return self._began._replace(tick=self._shared.progress.now())

    def _refused(self, refusal: Decision) -> None:
        if refusal.reason_code == ReasonCode.PREDECESSOR_COMMITTED and self._tool.replaces:
            self._shared.shown.refused(refusal, self._now())
        elif refusal.reason_code == ReasonCode.APPROVAL_REJECTED and self._tool.hold is not False:
            self._shared.shown.rejected(self._effect.name, refusal.current, self._now())

    def _behind_rejection(self) -> Decision | None:
        """A call with a hold of its own is for its own reviewer to judge."""
        return self._shared.shown.rejection(self._began) if self._tool.hold is False else None

    def _answered(self, began: int) -> None:
        self._shared.shown.returned(self._key, self._now())
        if self._identity:
            self._shared.progress.answered(self._identity.mark, began, new=self._identity.new)
        else:
            self._shared.progress.looked(began)

    async def _keyed(self, ahead: list[asyncio.Event]) -> Any:
        if self._identity is None:
            business_key = self._business_key()
            await self._require_a_way_to_the_gateway()
            return await self._perform(business_key, ahead)
        run = self._run
        while True:
            try:
                async with self._identity.turn(run._state, run.scope, self._shared.progress) as keying:
                    if not ahead and self._may_guess() and (key := keying.guess()):
                        with suppress(WrongGuess):
                            return await self._perform(key, ahead)
                    return await self._perform(await self._identify(keying), ahead)
            except Refused as refused:
                # The call that it was waiting for has failed, so it runs by itself.
                if refused.decision.reason_code != ReasonCode.KEY_FAILED:
                    raise

    def _may_guess(self) -> bool:
        """Not if anything is done with the key before the gate has it, or if the gate is another's to ask."""
        tool, effect, state = self._tool, self._effect, self._run._state
        plain = tool.hold is False and not (tool.state or tool.replaces or state.authority.mandate.observed)
        gated = effect._spec.authority.exceeds(Level.PROPOSE)
        direct = state.session.principal.granted(effect.name, effect.target)
        return bool(self._shared.guessing and self._call.link and plain and gated and direct)

    async def _identify(self, keying: Keying) -> str:
        try:
            found = await keying.find()
        except Unavailable as error:
            raise Unavailable(f"the gate did not answer, so the tool was not called: {error}") from None
        self._shared.guessing = found.new and found.key == keying.first_key
        return found.key

    async def _require_a_way_to_the_gateway(self) -> None:
        """A call that is sent into an outage would be unknown, since a gateway might have had it."""
        state = self._run._state
        if state.session.principal.uses_gateway(self._effect.name, self._effect.target):
            state.require()
            # If the answer is a refusal, the gate gives it again, and puts it in the history.
            await state.session.caller.call(CheckRun(state.authority, self._run.scope))

    def _business_key(self) -> str:
        assert self._tool.key is not None
        return self._derive("key", self._tool.key)  # type: ignore[no-any-return]

    def _replaces(self) -> Sequence[str]:
        if (function := self._tool.replaces) is None:
            return ()
        names = SharedNames(self._derive("`replaces`", lambda **given: _names(function(**given))))
        names.faced = self._shared.shown.faced(self._began, self._shared.acknowledged)
        return names or ()

    def _derive(self, what: str, function: Callable[..., Any]) -> Any:
        given = self._arguments
        try:
            return function(**given.for_a_key if isinstance(given, Validated) else given)
        except Exception as error:
            raise Invalid(
                f"the {what} of {self._effect.name!r} could not be made from the arguments "
                f"{list(self._arguments)}: {describe(error)}"
            ) from error

    async def _read_state(self, op: Operation, /, **generated: Any) -> Any:
        """Where the tool would run, since the two are likely to share a connection."""
        assert self._tool.state is not None
        call = partial(self._tool.state, **{**self._arguments, **generated})
        plain = not is_async(self._tool.state)

        async def read() -> Any:
            found = await self._body.thread(call) if plain else call()
            return await found if inspect.isawaitable(found) else found

        return unwrap(await on(self._loop, capture(read)))

    async def _perform(self, key: str, ahead: list[asyncio.Event]) -> Any:
        state = self._run._state
        for hold in ahead:
            await hold.wait()
        if self._effect._hooks:
            # Not the call's own copy, which would keep its arguments alive.
            state.session.responder.registry.add(self._effect, (state.intent, key))
        tool, self._key = self._tool, key
        state.require()
        if behind := self._behind_rejection():
            raise Refused(behind)
        perform = partial(
            self._run.perform,
            self._call,
            key,
            after=self._shared.acknowledged,
            replaces=self._replaces(),
            state=target_state.AS_FOUND if tool.state else None,
            hold=tool.hold,
        )
        try:
            return await perform(wait=tool.wait if tool.hold is False else 0)
        except _NotStarted as error:
            raise Refused(error.refusal) from None
        except (Refused, Ambiguous) as error:
            # The gate's own "not yet" is asked again, and never a tool that has been started.
            refusal = error if isinstance(error, Refused) else error.__cause__
            if tool.hold is False or self._filed.is_set() or not isinstance(refusal, Refused):
                raise
            self._filed.set()
            if not (tool.wait and refusal.decision.retryable):
                raise
        return await perform(wait=tool.wait)

    async def _execute(self, op: Operation, /, **generated: Any) -> Any:
        self._filed.set()
        if refusal := self._behind_rejection():
            # That came while this call was waiting for something else.
            raise _NotStarted(refusal)
        if isinstance(self._arguments, Validated):
            self._arguments.update(generated)
        running = self._running = RunningTool(self._run._state, op.scope, op)
        try:
            with running.watching_for_stops(at_once=self._tool.delegates):
                result, recorded = await self._body.run(running, self._loop)
        except BaseException as error:
            self._error = error
            # Its failure says nothing of the attempt that it repeats.
            strict = self._tool._strict or (self._tool.idempotent and op.attempt > 1)
            if (meaning := verdict(error, self._harmless, strict=strict)) is error:
                raise
            raise meaning from (None if meaning is error.__cause__ else error)
        if not isinstance(result, Finding):
            self._result = [result]
        return recorded


def _names(given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    names = [] if given is None else list(given) if several else [given]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise Invalid(f"a name must be text, not {type(wrong[0]).__name__}")
    limits.names("name", names := list(dict.fromkeys(names)), SHARED_NAMES)
    return names
