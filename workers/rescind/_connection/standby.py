"""Heartbeats from a thread, for as long as the event loop that should send them is blocked.

A frozen process stops this thread too, so it still loses its leases. The thread has an event loop and a
connection of its own, which exist only while they are needed.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rescind._connection.calls import Caller, new_id
from rescind._connection.loop_clock import LoopClock
from rescind._shared.background import Tasks
from rescind._shared.discovery import Profile
from rescind._shared.nats_connection import NatsConnection
from rescind_fence import subjects
from rescind_fence.errors import RescindError
from rescind_fence.model.tokens import Hello

log = logging.getLogger("rescind")

# The connection is kept for this many intervals after a block, since another often follows.
_LINGER = 5
_WARN_AFTER_SECONDS = 5


class Standby:
    def __init__(
        self,
        profile: Profile,
        clock: LoopClock,
        interval: float,
        has_runs: Callable[[], bool],
        beat: Callable[[Caller], Awaitable[None]],
    ) -> None:
        """`has_runs` and `beat` are called on the thread."""
        self._profile, self._clock, self._interval = profile, clock, interval
        self._has_runs, self._beat = has_runs, beat
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(
                target=self._watch, args=(self._clock.stalled,), name="rescind-standby", daemon=True
            )
            thread.start()
            self._thread = thread

    def close(self) -> None:
        self._closed.set()

    @property
    def _over(self) -> bool:
        return self._closed.is_set() or self._loop.is_closed()

    def _watch(self, stalled: float) -> None:
        while not self._closed.wait(self._interval / 2) and not self._over:
            if self._clock.stalled - stalled > self._interval / 4 and self._has_runs():
                try:
                    asyncio.run(self._take_over())
                except Exception:
                    # Out of descriptors, say. The next try may still be in time.
                    log.exception("leases could not be renewed while the event loop was blocked")
            stalled = self._clock.stalled

    async def _take_over(self) -> None:
        bus, tasks = NatsConnection(self._profile.url), Tasks()
        inbox = f"{subjects.inboxes_of(bus.user)}.{new_id()}"
        caller = Caller(bus, self._profile.token, inbox, max(5 * self._interval, 1))
        try:
            await bus.listen(inbox, caller.receive)
            for work in (bus.run(), caller.run(), self._keep_beating(caller)):
                tasks.spawn(work)
            await self._until_unblocked()
        finally:
            await tasks.cancel()

    async def _keep_beating(self, caller: Caller) -> None:
        with suppress(RescindError):
            await caller.bus.wait_connected(None)
            # For the store's clock, which the deadline of a heartbeat is set by.
            await caller.call(Hello(), resend_after=self._interval)
        while True:
            started = time.monotonic()
            try:
                await self._beat(caller)
            except RescindError as error:
                log.info("%s", error)
            await asyncio.sleep(started + self._interval - time.monotonic())

    async def _until_unblocked(self) -> None:
        calm, warned = 0, False
        at_first = stalled = self._clock.stalled
        while calm < _LINGER and not self._over:
            await asyncio.sleep(self._interval)
            before, stalled = stalled, self._clock.stalled
            calm = 0 if stalled - before > self._interval / 4 else calm + 1
            if not warned and not calm and stalled - at_first > _WARN_AFTER_SECONDS:
                warned = True
                self._warn()

    def _warn(self) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        log.warning(
            "the event loop is blocked. Its runs keep their leases, but none can go on or be cancelled "
            "until it is free; move blocking calls to a plain function or a thread. It is at:\n%s",
            "".join(traceback.format_stack(frame, limit=8)).rstrip() if frame else "an unknown place",
        )
