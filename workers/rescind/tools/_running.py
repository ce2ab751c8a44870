"""A tool that is running, and how a stop reaches it and any agent that it has started.

A write that is cut short is unknown, so a tool is left to finish. One that is waiting for a model has no
write under way, and is cancelled at once, also if its caller has left. Any other is cancelled when its run's
stop window ends.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from rescind._cancellation.activities import Ended, capture, unwrap
from rescind._effects.effect import Operation
from rescind._errors import Revoked
from rescind._run.state import RunState
from rescind_fence import scopes
from rescind_fence.model.intents import ENDINGS, StopKind

current = ContextVar["RunningTool | None"]("running", default=None)


class Abandoned(Exception):
    """Nobody was waiting for the tool any more, and it had no write under way."""


class RunningTool:
    def __init__(self, state: RunState, scope: str, operation: Operation | None = None) -> None:
        self._state, self._scope, self.operation = state, scope, operation
        # It has asked a model.
        self.delegated = False
        # Its agents' requests to models, with the loop of each; their tools; and its calls of a gate.
        self._requests: dict[Hashable, asyncio.AbstractEventLoop | None] = {}
        self._tools: set[Hashable] = set()
        self._nested: set[Hashable] = set()
        self._task: asyncio.Task[Ended] | None = None
        self._at_once = self._overdue = self._abandoned = False
        # None until it has been cancelled. Then, whether it had nothing under way that the ledger lacks.
        self._cut_cleanly: bool | None = None
        self._timers: list[asyncio.TimerHandle] = []

    def stop(self) -> Revoked | None:
        state = self._state
        if state.token.revoked:
            return state.token._error()
        causes = (state.revoked_scopes.get(above) for above in scopes.path(self._scope))
        return next((Revoked(state.intent, cause) for cause in causes if cause), None)

    def check(self) -> None:
        if stop := self.stop():
            raise stop

    def check_before_request(self) -> None:
        self.check()
        if self._abandoned and self._task and not self._task.done():
            raise Abandoned("its caller had cancelled it")

    def check_if_overdue(self) -> None:
        if self._overdue:
            self.check()

    def abandon(self) -> None:
        self._abandoned = True
        self._review_soon()

    def request_began(self, id: Hashable) -> None:
        self.delegated = True
        self._requests[id] = asyncio._get_running_loop()
        self._check_after(id)
        if self._abandoned:
            self._review_soon()

    def tool_began(self, id: Hashable) -> None:
        self._tools.add(id)
        self._check_after(id)

    def ended(self, id: Hashable) -> None:
        self._requests.pop(id, None)
        self._tools.discard(id)
        self._nested.discard(id)
        if self._requests or self._overdue:
            self._review_soon()

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._nested.add(id := object())
        try:
            yield
        finally:
            self.ended(id)

    @contextlib.contextmanager
    def watching_for_stops(self, *, at_once: bool) -> Iterator[None]:
        """On the run's own loop, for as long as the tool runs."""
        self._at_once = at_once
        self._state.on_revocation.add(self._hear)
        try:
            yield
        finally:
            self._state.on_revocation.discard(self._hear)
            for timer in self._timers:
                timer.cancel()

    async def cancellable(self, start: Callable[[], Awaitable[Any]]) -> Any:
        """On the tool's loop. Not for a tool in a thread, which a cancellation would merely lose sight of."""

        task = self._task = asyncio.create_task(capture(start))
        self._review_soon()
        value, error = await task
        if isinstance(error, asyncio.CancelledError) and self._cut_cleanly:
            self.check()
            raise Abandoned("its caller had cancelled it")
        return unwrap((value, error))

    def _check_after(self, id: Hashable) -> None:
        """In this order, so that a stop which comes from another thread finds one or the other."""
        if stop := self.stop():
            self.ended(id)
            raise stop

    def _hear(self, scope: str, kind: StopKind) -> None:
        if not scopes.covers(scope, self._scope):
            return
        self._review_soon()
        # After the others the work goes on, so the tool is worth finishing.
        if kind in (*ENDINGS, StopKind.SUPERSEDED):
            session = self._state.session
            self._timers.append(session.loop.call_later(session.stop_window, self._expire))

    def _expire(self) -> None:
        self._overdue = True
        self._review_soon()

    def _review_soon(self) -> None:
        if self._task:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._task.get_loop().call_soon_threadsafe(self._review)

    def _review(self) -> None:
        assert self._task is not None
        if self._cut_cleanly is not None or not (self.stop() or self._abandoned):
            return
        loops = set(self._requests.values())
        # An agent in another thread would outlive the cancellation. It stops when its model has answered.
        if loops - {self._task.get_loop()}:
            return
        # A tool that is within a call of a gate is on the receipt by itself.
        idle = len(self._tools) <= len(self._nested)
        if self._overdue or (idle and (self._at_once or loops)):
            self._cut_cleanly = idle and bool(self._at_once or loops or self._nested)
            self._task.cancel()
