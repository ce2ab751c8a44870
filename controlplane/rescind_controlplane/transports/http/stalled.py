"""Limits the memory held for stalled HTTP clients, by closing those that stalled first.

A client is stalled if it has stopped reading, or if its request has not been accepted yet.
"""

import asyncio
from typing import Any

from starlette.requests import Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from rescind_controlplane.server.load_shedding import LARGE
from rescind_fence import limits

_BYTES = 48 * limits.KIB * limits.KIB
# With more than this unsent, a connection counts as stalled.
_UNSENT = 8 * limits.KIB
# A stream also holds the piece that it sent last, and the one that it is waiting to send.
_STREAM_OVERHEAD = 160 * limits.KIB
# What a connection takes by itself, and with a request that has reached the application.
_IDLE, _STARTED = 6 * limits.KIB, 24 * limits.KIB


class _Connection(H11Protocol):
    def abort(self) -> None:
        self.transport.abort()
        # Now, since thousands more can be read before this connection is reported lost.
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.body = bytearray()


class Stalled:
    def __init__(self) -> None:
        self._held: dict[_Connection, int] = {}
        self._total = 0

    def add(self, connection: _Connection, size: int) -> None:
        self.discard(connection)
        self._held[connection] = size
        self._total += size
        while self._total > _BYTES:
            self.discard(oldest := next(iter(self._held)))
            oldest.abort()

    def discard(self, connection: _Connection) -> None:
        self._total -= self._held.pop(connection, 0)


def take_on(request: Request) -> None:
    """From here on, its body is counted by whoever serves it."""
    request.state.take_on()


def protocol() -> type[asyncio.Protocol]:
    """For one server, whose connections share the bounds."""
    # Large requests are apart, so that a flood of them closes no connection that carries a cancel.
    readers, small, large = Stalled(), Stalled(), Stalled()

    class Protocol(_Connection):
        _arrived, _taken_on = 0, False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(_UNSENT)
            self.app_state = {"take_on": self._take_on}
            self._count()

        def data_received(self, data: bytes) -> None:
            self._arrived += len(data)
            super().data_received(data)
            self._count()

        def on_response_complete(self) -> None:
            self._arrived, self._taken_on = self._unparsed(), False
            super().on_response_complete()
            self._count()

        def pause_writing(self) -> None:
            super().pause_writing()
            readers.add(self, self.transport.get_write_buffer_size() + _STREAM_OVERHEAD)

        def resume_writing(self) -> None:
            readers.discard(self)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            for bound in (readers, small, large):
                bound.discard(self)
            # Or its buffers would wait for the garbage collector.
            self.app_state, self.scope = {}, None  # type: ignore[assignment]
            super().connection_lost(exc)
            self.cycle = None  # type: ignore[assignment]

        def _take_on(self) -> None:
            self._taken_on = True
            self._count()

        def _unparsed(self) -> int:
            return len(self.conn.trailing_data[0])

        def _count(self) -> None:
            small.discard(self)
            large.discard(self)
            if self.transport.is_closing():
                return
            if self.cycle is None or self.cycle.response_complete:
                # The rest of a body that has been answered is thrown away as it comes.
                self._arrived = self._unparsed()
                size = (
                    _IDLE + self._arrived + sum(len(name) + len(value) for name, value in self.headers or ())
                )
            else:
                size = self._unparsed() if self._taken_on else _STARTED + self._arrived
            if size:
                (large if size > _STARTED + LARGE else small).add(self, size)

    return Protocol
