"""`Turn`, and how one takes its place in a conversation, opens its run and reads its briefing."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from rescind import _values
from rescind._connection.calls import new_id
from rescind._connection.session import Session
from rescind._errors import Refused, Revoked, error_for
from rescind._run.run import Run
from rescind._run.state import RunState
from rescind._shared.backoff import backoff
from rescind_fence import limits, scopes
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.briefings import Briefing, ReadBriefing
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Ending, RunOutcome
from rescind_fence.model.turns import OpenTurn, Started, StartTurn, StopTurn, WhenBusy, objective_for

# How long a turn waits for the run before it to end. A frozen or dead one never will.
_LINGER_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 0.25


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
        return self._state.briefing.text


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
            opened = await state.open(OpenTurn(state.opening(started.version, scopes.ROOT)))
        except Refused as refused:
            if refused.decision.reason_code == ReasonCode.LEASE_LOST:
                raise Revoked(started.intent, None) from None
            raise
        try:
            if opened.brief:
                state.briefing = await self._briefing(state)
            state.require()
        except BaseException:
            state.close(RunOutcome(Ending.STOPPED))
            raise
        return Turn(state, self.request.conversation, started)

    async def _start(self) -> Started:
        """Ask until it is this turn's time. Asking is also what keeps its place in the queue."""
        caller, request, pauses = self.session.caller, self.request, backoff(0.01, _LONGEST_POLL_SECONDS)
        started, heard = await caller.call(request), time.monotonic()
        queued = _waits(started) and not started.version
        try:
            while _waits(started):
                await asyncio.sleep(next(pauses))
                try:
                    started, heard = await caller.call(replace(request, turn=started.turn)), time.monotonic()
                except Unavailable:
                    if time.monotonic() - heard > self.session.watcher.lease_seconds:
                        raise
        except asyncio.CancelledError:
            if queued:
                self.session.reports.spawn(self._leave(started.turn))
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
        began, pauses = time.monotonic(), backoff(0.01, _LONGEST_POLL_SECONDS)
        while True:
            waited = time.monotonic() - began
            request = ReadBriefing(
                state.authority, waited < self._wait, waited < min(self._wait, _LINGER_SECONDS)
            )
            found = await state.ask(request)
            if not (found.settling or found.stopping):
                return found
            await asyncio.sleep(min(next(pauses), self._wait - waited))
            state.require()


def _waits(started: Started) -> bool:
    return started.refusal is not None and started.refusal.reason_code == ReasonCode.TURN_QUEUED
