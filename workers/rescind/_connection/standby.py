"""Heartbeats from a thread, for as long as the event loop that should send them is blocked.

A frozen process stops this thread too, so it still loses its leases. The clients on one event loop share a
thread, since a thread for each would starve that loop. It connects for a client only while that is needed.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import ClassVar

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
        self._profile, self._clock, self.interval = profile, clock, interval
        self._has_runs, self._beat = has_runs, beat
        self._thread: _Thread | None = None
        self._closed = False
        # When the clock was last looked at, and for how long it had stalled by then.
        self._looked_at = self._seen = 0.0

    def start(self) -> None:
        if self._thread is None and not self._closed:
            self._seen = self._clock.stalled
            self._thread = _Thread.joined_by(self)

    def close(self) -> None:
        self._closed = True
        if self._thread is not None:
            self._thread.leave(self)

    def is_needed(self) -> bool:
        """Whether it has runs, and the loop has been blocked since the last look."""
        # Beside a client with a shorter lease, the thread asks too often for a long stall to fit between.
        if (now := time.monotonic()) - self._looked_at < 0.4 * self.interval:
            return False
        self._looked_at = now
        before, self._seen = self._seen, self._clock.stalled
        return self._seen - before > self.interval / 4 and self._has_runs()

    async def take_over(self, warn: Callable[[], None]) -> None:
        bus, tasks = NatsConnection(self._profile.url), Tasks()
        inbox = f"{subjects.inboxes_of(bus.user)}.{new_id()}"
        caller = Caller(bus, self._profile.token, inbox, max(5 * self.interval, 1))
        try:
            await bus.listen(inbox, caller.receive)
            for work in (bus.run(), caller.run(), self._keep_beating(caller)):
                tasks.spawn(work)
            await self._until_unblocked(warn)
        finally:
            await tasks.cancel()

    async def _keep_beating(self, caller: Caller) -> None:
        with suppress(RescindError):
            await caller.bus.wait_connected(None)
            # For the store's clock, which the deadline of a heartbeat is set by.
            await caller.call(Hello(), resend_after=self.interval)
        stalled: float | None = None
        while True:
            started = time.monotonic()
            # A free loop sends its own heartbeats, and more would only slow it down.
            if stalled == (stalled := self._clock.stalled):
                await asyncio.sleep(self.interval / 4)
                continue
            try:
                await self._beat(caller)
            except RescindError as error:
                log.info("%s", error)
            await asyncio.sleep(started + self.interval - time.monotonic())

    async def _until_unblocked(self, warn: Callable[[], None]) -> None:
        calm = 0
        at_first = stalled = self._clock.stalled
        while calm < _LINGER:
            await asyncio.sleep(self.interval)
            before, stalled = stalled, self._clock.stalled
            calm = 0 if stalled - before > self.interval / 4 else calm + 1
            if not calm and stalled - at_first > _WARN_AFTER_SECONDS:
                warn()
        self._seen = stalled


class _Thread:
    """Has an event loop of its own only while it stands in for a client. It ends with its last client."""

    _of_loop: ClassVar[dict[asyncio.AbstractEventLoop, "_Thread"]] = {}

    def __init__(self, first: Standby) -> None:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._clients = {first}
        self._shortest = first.interval
        self._changed = threading.Event()
        self._warned = False
        threading.Thread(target=self._watch, name="rescind-standby", daemon=True).start()

    @classmethod
    def joined_by(cls, client: Standby) -> "_Thread":
        loop = asyncio.get_running_loop()
        if (thread := cls._of_loop.get(loop)) is None:
            thread = cls._of_loop[loop] = cls(client)
        thread._clients.add(client)
        if client.interval < thread._shortest:
            thread._shortest = client.interval
            thread._changed.set()
        return thread

    def leave(self, client: Standby) -> None:
        self._clients.discard(client)
        if not self._clients:
            self._forget()
            self._changed.set()

    def _forget(self) -> None:
        if self._of_loop.get(self._loop) is self:
            self._of_loop.pop(self._loop, None)

    def _current(self) -> set[Standby]:
        return set() if self._loop.is_closed() else self._clients.copy()

    def _watch(self) -> None:
        while self._current():
            if self._changed.wait(self._shortest / 2):
                self._changed.clear()
            if needed := [client for client in self._current() if client.is_needed()]:
                self._warned = False
                try:
                    asyncio.run(self._stand_in(needed))
                except Exception:
                    # Out of descriptors, say. The next try may still be in time.
                    log.exception("leases could not be renewed while the event loop was blocked")
        self._forget()

    async def _stand_in(self, needed: list[Standby]) -> None:
        tasks, working = Tasks(), dict[Standby, asyncio.Task[None]]()
        while needed or working:
            working |= {client: tasks.spawn(client.take_over(self._warn)) for client in needed}
            await asyncio.sleep(self._shortest / 2)
            clients = self._current()
            for gone in working.keys() - clients:
                working.pop(gone).cancel()
            working = {client: task for client, task in working.items() if not task.done()}
            needed = [client for client in clients - working.keys() if client.is_needed()]
        await tasks.wait()

    def _warn(self) -> None:
        if self._warned:
            return
        self._warned = True
        frame = sys._current_frames().get(self._loop_thread)
        log.warning(
            "the event loop is blocked. Its runs keep their leases, but none can go on or be cancelled "
            "until it is free; move blocking calls to a plain function or a thread. It is at:\n%s",
            "".join(traceback.format_stack(frame, limit=8)).rstrip() if frame else "an unknown place",
        )
