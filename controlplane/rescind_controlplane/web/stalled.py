"""Bounds what is held for HTTP clients that have stopped reading, by closing those that stopped first."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from rescind_fence import limits

_BYTES = 48 * limits.KIB * limits.KIB
# With more than this unsent, a connection counts as stalled.
_UNSENT = 8 * limits.KIB
# A stream also holds the piece that it sent last, and the one that it is waiting to send.
_BESIDES = 160 * limits.KIB


class Stalled:
    def __init__(self) -> None:
        self._held: dict[asyncio.Transport, int] = {}
        self._total = 0

    def add(self, transport: asyncio.Transport) -> None:
        self.discard(transport)
        self._held[transport] = size = transport.get_write_buffer_size() + _BESIDES
        self._total += size
        while self._total > _BYTES:
            self.discard(oldest := next(iter(self._held)))
            oldest.abort()

    def discard(self, transport: asyncio.Transport) -> None:
        self._total -= self._held.pop(transport, 0)


def protocol() -> type[asyncio.Protocol]:
    """For one server, whose connections share the bound."""
    stalled = Stalled()

    class Protocol(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(_UNSENT)

        def pause_writing(self) -> None:
            super().pause_writing()
            stalled.add(self.transport)

        def resume_writing(self) -> None:
            stalled.discard(self.transport)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            stalled.discard(self.transport)
            super().connection_lost(exc)

    return Protocol
