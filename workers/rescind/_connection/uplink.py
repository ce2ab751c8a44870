"""Flow control for a client's requests: only a little is sent to NATS at a time, and the rest waits here.

What has been sent can be neither overtaken nor withdrawn, so a backlog on the network would hold up
heartbeats, and resent requests would queue behind their own copies. A ping shows when all that was sent
before it has arrived.
"""

import asyncio
import time
from collections import deque

import msgspec
from msgspec import Raw

from rescind._connection.loop_clock import LoopClock
from rescind._shared.nats_connection import NatsConnection, propagating_cancellation
from rescind_fence import limits, subjects, wire
from rescind_fence.errors import Unavailable

# The bytes that may be on the link. They follow its speed, so that it is clear in about so many seconds.
_LEAST, _MOST = 256 * limits.KIB, 4096 * limits.KIB
_CLEAR_SECONDS = 0.25
_SMALL = 8 * limits.KIB
_RETRY_SECONDS = 0.02
# So many calls leave at once, so that the control plane starts on them while the rest of a burst is made.
_BURST = 16


class Uplink:
    def __init__(self, bus: NatsConnection, token: str, inbox: str, clock: LoopClock) -> None:
        self._bus, self._token, self._inbox, self._clock = bus, token, inbox, clock
        self._outgoing: list[tuple[Raw, int]] = []
        # Bytes so far: handed over, given to NATS's client, and known to have left the link.
        self._put = self._published = self._carried = 0
        self._window, self._pongs = _LEAST, 0
        # Each kind waits apart, so that neither a stop nor a report is behind every checkpoint.
        self._held: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {
            kind: deque() for kind in ("stop", "small", "large")
        }
        self._next_clear: asyncio.Future[None] | None = None
        self._to_ping = asyncio.Event()

    def put(self, call: bytes) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._publish)
        self._outgoing.append((Raw(call), len(call)))
        self._put += len(call)
        if len(self._outgoing) == _BURST:
            self._publish()

    def has_room(self, size: int, *, stop: bool) -> bool:
        return self._put - self._carried < self._window and not self._queue(size, stop)

    async def room_for(self, size: int, seconds: float, *, stop: bool) -> bool:
        """Waits for as long as the link is carrying others. False once it has carried nothing for so long."""
        room: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue(size, stop).append((size, room))
        self._to_ping.set()
        try:
            pongs = None
            while not room.done() and pongs != (pongs := self._pongs):
                await self._clock.wait(room, seconds)
            return room.done()
        finally:
            room.cancel()

    def cleared(self) -> asyncio.Future[None]:
        """Done when all that is on the link now, in either direction, has arrived or been lost."""
        self._next_clear = self._next_clear or asyncio.get_running_loop().create_future()
        self._to_ping.set()
        return self._next_clear

    async def run(self) -> None:
        try:
            await self._ping()
        finally:
            self._release(everything=True)

    def _queue(self, size: int, stop: bool) -> deque[tuple[int, asyncio.Future[None]]]:
        return self._held["stop" if stop else "large" if size > _SMALL else "small"]

    def _publish(self) -> None:
        """Send whatever is ready, together. No call is held back to fill a batch."""
        ready, self._outgoing = self._outgoing, []
        for bundle in wire.bundles(ready, self._bus.message_bytes):
            message = msgspec.json.encode(wire.Calls(wire.FORMAT, self._token, bundle))
            self._bus.write(subjects.CALLS, message, self._inbox)
        self._published = self._put
        if self._published - self._carried >= self._window // 2 or any(self._held.values()):
            self._to_ping.set()

    async def _ping(self) -> None:
        while True:
            await self._to_ping.wait()
            self._to_ping.clear()
            clear, self._next_clear = self._next_clear, None
            through, began = self._published, time.monotonic()
            if await self._round_trip():
                self._pongs += 1
                self._resize(through - self._carried, time.monotonic() - began)
            self._carried = through
            if clear:
                clear.set_result(None)
            self._release(everything=not self._bus.connected)
            if any(self._held.values()):
                # In case those that were let go send nothing. If they do, the ping follows them.
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._to_ping.set)

    async def _round_trip(self) -> bool:
        """False if the connection has gone, and with it whatever was on the link."""
        while self._bus.connected:
            try:
                with propagating_cancellation():
                    await self._bus.flush()
                return True
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)
        return False

    def _resize(self, carried: int, seconds: float) -> None:
        if seconds > 2 * _CLEAR_SECONDS:
            self._window = max(self._window // 2, _LEAST)
        elif carried and carried / max(seconds, 1e-6) * _CLEAR_SECONDS > 2 * self._window:
            self._window = min(self._window * 2, _MOST)

    def _release(self, *, everything: bool) -> None:
        for held in self._held.values():
            free = self._window - (self._put - self._carried)
            while held and (free > 0 or everything):
                size, room = held.popleft()
                if not room.done():
                    room.set_result(None)
                    free -= size
