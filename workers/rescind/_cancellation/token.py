"""A run's local cancellation token, and the lease whose expiry also fires it."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

from rescind._errors import Revoked
from rescind._shared import fork
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.runs import Channel

# Within a step: the tokens that it has found to have fired.
noticed = ContextVar[set["Token"] | None]("noticed", default=None)


class Lease:
    """This process's view of a lease in the store. All but `lose` may be used from any thread.

    Its time is counted from when a renewal was sent, so it always ends here before it does in the store.
    """

    def __init__(self, id: str, until: float, on_lost: Callable[["Lease", Channel], None]) -> None:
        self.id, self._until, self._on_lost = id, until, on_lost
        self._ended = False
        self._timer = self._schedule()

    @property
    def left(self) -> float:
        return 0 if self._ended else max(self._until - time.monotonic(), 0)

    @property
    def expired(self) -> bool:
        # Remembered, so that a renewal on another thread cannot bring back what was seen to have ended.
        if not self.left:
            self.end()
        return self._ended

    def end(self) -> None:
        self._ended = True

    def renew(self, until: float) -> None:
        if not self.expired:
            self._until = max(self._until, until)

    def lose(self, via: Channel) -> None:
        self.end()
        self._timer.cancel()
        self._on_lost(self, via)

    def _schedule(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(max(self.left, 0.001), self._check)

    def _check(self) -> None:
        if self.expired:
            self.lose(Channel.TIMER)
        else:
            self._timer = self._schedule()


class Token:
    """A run's cancellation token, which fires once, when the run is stopped or loses its lease.

    Reading it costs no request. Everything but `wait` may be used from any thread.
    """

    def __init__(self, intent: str) -> None:
        self._intent, self._pid = intent, os.getpid()
        self._lease: Lease | None = None
        self._cause: Revocation | None = None
        self._via: Channel | None = None
        self._kind = StopKind.LEASE_LOST
        # A stop that another thread has heard of, and that the event loop may have yet to act on.
        self._early: tuple[Revocation | None, Channel, StopKind] | None = None
        # Held until it fires. A `threading.Event` would add over a kilobyte to every run.
        self._latch = threading.Lock()
        self._latch.acquire()
        self._awaited = asyncio.Event()
        # Keys whose effect was called, with no word yet that it did or did not commit.
        self._unresolved: dict[str, None] = {}

    @property
    def revoked(self) -> bool:
        """Whether the token has fired."""
        # A forked child's copy would never hear of a stop.
        fork.require_process(self._pid)
        # The lease is read here too, since a blocked or frozen event loop fires no timers.
        lease = self._lease
        fired = self._via is not None or self._early is not None or (lease is not None and lease.expired)
        if fired:
            self._notice()
        return fired

    @property
    def kind(self) -> StopKind | None:
        """The kind of stop, such as `cancelled` or `paused`, or None until the token fires."""
        if not self.revoked:
            return None
        cause, kind = self._why
        return cause.kind if cause else kind

    @property
    def actor(self) -> str | None:
        """Who stopped the work. None until the token fires, and for a stop such as a lost lease."""
        return self._error().actor

    @property
    def reason(self) -> str | None:
        """The reason that was given for the stop, or None until the token fires."""
        return self._error().reason if self.revoked else None

    @property
    def via(self) -> Channel | None:
        """How this process learned of the stop, such as by an event or a heartbeat. None until it has."""
        if not self.revoked:
            return None
        return self._via or (self._early[1] if self._early else Channel.TIMER)

    def raise_if_revoked(self) -> None:
        """Raise `Revoked` if the token has fired. Call it now and then in a long computation."""
        if self.revoked:
            raise self._error()

    async def wait(self) -> None:
        """Return when the token fires.

        This is for tasks outside the run's body, which a stop cancels anyway.
        """
        fork.require_process(self._pid)
        await self._awaited.wait()
        self._notice()

    def sleep(self, seconds: float) -> None:
        """Block this thread for `seconds`, but raise `Revoked` as soon as the token fires."""
        until = time.monotonic() + seconds
        while not self.revoked and (left := until - time.monotonic()) > 0:
            # If this is the event loop's thread, no timer will say that the lease has run out.
            lease = self._lease
            if self._latch.acquire(timeout=min(left, lease.left) if lease else left):
                self._wake_sleepers()
        self.raise_if_revoked()

    @property
    def _why(self) -> tuple[Revocation | None, StopKind]:
        if self._via is None and self._early:
            return self._early[0], self._early[2]
        return self._cause, self._kind

    def _wake_sleepers(self) -> None:
        # The loop and another thread may both come here.
        with suppress(RuntimeError):
            self._latch.release()

    def _notice(self) -> None:
        if (stops := noticed.get()) is not None:
            stops.add(self)

    def _fire(self, cause: Revocation | None, via: Channel, kind: StopKind = StopKind.LEASE_LOST) -> bool:
        if self._via is not None:
            return False
        if self._early:
            cause, via, kind = self._early
        self._cause, self._kind = cause, kind
        self._via = via
        self._wake_sleepers()
        self._awaited.set()
        return True

    def _fire_from_thread(
        self, cause: Revocation | None, via: Channel, kind: StopKind = StopKind.LEASE_LOST
    ) -> None:
        """For code that reads the token. Whatever awaits is told by `_fire`, once the loop is free."""
        if self._via is None and not self._early:
            self._early = cause, via, kind
            self._wake_sleepers()

    def _error(self) -> Revoked:
        cause, kind = self._why
        return Revoked(self._intent, cause, list(self._unresolved), kind)
