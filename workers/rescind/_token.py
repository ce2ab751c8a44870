"""A run's local cancellation token, and the lease whose expiry also fires it."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from rescind._errors import Revoked
from rescind_fence.intents.model import Revocation, StopKind
from rescind_fence.runs.model import Channel

# Within a step: the tokens that it has found to have fired.
noticed = ContextVar[set["Token"] | None]("noticed", default=None)


class Lease:
    """Counted from when a renewal was sent, so it always ends here before it does in the store."""

    def __init__(self, id: str, until: float, on_lost: Callable[["Lease", Channel], None]) -> None:
        self.id, self._until, self._on_lost = id, until, on_lost
        self._timer = self._schedule()

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._until

    def renew(self, until: float) -> None:
        if not self.expired:
            self._until = max(self._until, until)

    def lose(self, via: Channel) -> None:
        self._until = 0
        self._timer.cancel()
        self._on_lost(self, via)

    def _schedule(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(max(self._until - time.monotonic(), 0.001), self._check)

    def _check(self) -> None:
        if self.expired:
            self.lose(Channel.TIMER)
        else:
            self._timer = self._schedule()


class Token:
    """Fires once, when the run's authority is gone. All but `wait` may be used from any thread."""

    def __init__(self, intent: str) -> None:
        self._intent = intent
        self._lease: Lease | None = None
        self._cause: Revocation | None = None
        self._via: Channel | None = None
        self._kind = StopKind.LEASE_LOST
        # Held until it fires. A `threading.Event` would add over a kilobyte to every run.
        self._latch = threading.Lock()
        self._latch.acquire()
        self._awaited = asyncio.Event()
        # Keys whose effect was called, with no word yet that it did or did not commit.
        self._unresolved: dict[str, None] = {}

    @property
    def revoked(self) -> bool:
        # The lease is read here too, since a blocked or frozen event loop fires no timers.
        fired = self._via is not None or (self._lease is not None and self._lease.expired)
        if fired:
            self._notice()
        return fired

    @property
    def kind(self) -> StopKind | None:
        return (self._cause.kind if self._cause else self._kind) if self.revoked else None

    @property
    def actor(self) -> str | None:
        return self._error().actor

    @property
    def reason(self) -> str | None:
        return self._error().reason if self.revoked else None

    @property
    def via(self) -> Channel | None:
        """How the news arrived."""
        return self._via or (Channel.TIMER if self.revoked else None)

    def raise_if_revoked(self) -> None:
        if self.revoked:
            raise self._error()

    async def wait(self) -> None:
        """Return when the token fires. For tasks outside the run's body, which is simply cancelled."""
        await self._awaited.wait()
        self._notice()

    def sleep(self, seconds: float) -> None:
        """Block this thread, raising `Revoked` as soon as the token fires."""
        if self._via is None and self._latch.acquire(timeout=max(seconds, 0)):
            self._latch.release()
        self.raise_if_revoked()

    def _notice(self) -> None:
        if (stops := noticed.get()) is not None:
            stops.add(self)

    def _fire(self, cause: Revocation | None, via: Channel, kind: StopKind = StopKind.LEASE_LOST) -> bool:
        if self._via is not None:
            return False
        self._cause, self._kind = cause, kind
        self._via = via
        self._latch.release()
        self._awaited.set()
        return True

    def _error(self) -> Revoked:
        return Revoked(self._intent, self._cause, list(self._unresolved), self._kind)
