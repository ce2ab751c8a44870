"""`Turn`, and how one takes its place in a conversation, opens its run and reads its briefing."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from rescind import _values
from rescind._connection.calls import new_id
from rescind._connection.session import Session
from rescind._errors import Refused, Revoked, error_for
from rescind._run.briefing import BriefingUse
from rescind._run.run import Run
from rescind._run.state import RunState
from rescind._run.turn_waiting import keep_place, read_briefing, waits
from rescind_fence import limits, scopes
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.briefings import Briefing
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Ending, RunOutcome
from rescind_fence.model.turns import OpenTurn, Started, StartTurn, StopTurn, WhenBusy, objective_for


class TurnProperties:
    """The base of both the async turn and the blocking one."""

    _state: RunState
    _conversation: str
    _started: Started

    @property
    def conversation(self) -> str:
        """The id of the conversation, as it was given to `Client.turn`."""
        return self._conversation

    @property
    def id(self) -> str:
        """The turn's id, which `Client.stop_turn` takes. Unless one was given, it is that of its run."""
        return self._started.turn

    @property
    def number(self) -> int:
        """The turn's place in its conversation, counted from 1."""
        return self._started.number

    @property
    def briefing(self) -> str:
        """Plain text for the model on what interrupted work did. It is empty if there is nothing to tell."""
        assert self._state.briefing is not None
        self._state.briefing.read = True
        return self._state.briefing.given.text


class Turn(TurnProperties, Run):
    """The `Run` that answers one message of a conversation. `Client.turn` opens one.

    `Client.stop_turn` or a message that interrupts stops it, just as a cancel stops any run.
    """

    def __init__(self, state: RunState, conversation: str, started: Started) -> None:
        super().__init__(state, scopes.ROOT)
        self._conversation, self._started = conversation, started


class TurnOpener:
    """Checks the arguments of `Client.turn` at once, and opens the turn when asked to."""

    def __init__(
        self,
        session: Session,
        conversation: str,
        text: str | None,
        id: str | None,
        when_busy: WhenBusy | str,
        groups: Sequence[str],
        idle: float,
        wait: float,
        observe_only: bool,
    ) -> None:
        session.require_same_process()
        self.session, self._wait = session, wait
        self.request = StartTurn(
            conversation,
            new_id(),
            None if text is None else objective_for(text),
            id,
            _values.choice(WhenBusy, "when_busy", when_busy),
            _values.sequence("groups", groups),
            idle,
            observe_only,
        )
        self.request.check()
        limits.seconds("wait", wait)

    async def open(self) -> Turn:
        started = await self._start()
        state = RunState(self.session, started.intent, self.request.run)
        try:
            opened = await state.open(
                OpenTurn(state.opening(started.version, scopes.ROOT), self.request.observe_only)
            )
        except Refused as refused:
            if refused.decision.reason_code == ReasonCode.LEASE_LOST:
                raise Revoked(started.intent, None) from None
            raise
        try:
            state.briefing = BriefingUse(await self._briefing(state) if opened.brief else Briefing())
            state.require()
        except BaseException:
            state.close(RunOutcome(Ending.STOPPED))
            raise
        return Turn(state, self.request.conversation, started)

    async def _start(self) -> Started:
        first, heard = await self.session.caller.call(self.request), time.monotonic()

        async def ask(again: StartTurn) -> Started:
            nonlocal heard
            try:
                answer, heard = await self.session.caller.call(again), time.monotonic()
            except Unavailable:
                if time.monotonic() - heard > self.session.watcher.lease_seconds:
                    raise
                return first
            return answer

        queued = waits(first) and not first.version
        try:
            started = await keep_place(ask, self.request, first)
        except asyncio.CancelledError:
            if queued:
                self.session.reports.spawn(self._leave(first.turn))
            raise
        if started.refusal and started.refusal.reason_code == ReasonCode.LEASE_LOST:
            raise Revoked(started.intent, None)
        if started.refusal:
            raise error_for(started.intent, started.refusal)
        return started

    async def _leave(self, id: str) -> None:
        # If this is lost, the turns behind it go on once it has been silent for a few seconds.
        with contextlib.suppress(RescindError):
            await self.session.caller.call(StopTurn(self.request.conversation, id, "its caller left"))

    async def _briefing(self, state: RunState) -> Briefing:
        async def check() -> None:
            state.require()

        return await read_briefing(state.ask, state.authority, self._wait, check)
