"""Waiting for something in the store to change: woken by a nudge, and looking anyway in case it is lost."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from nats.aio.msg import Msg

from rescind._shared.nats_connection import Bus

POLL_SECONDS = 1.0


class Nudges:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._waiting: dict[str, set[asyncio.Event]] = {}

    @contextlib.asynccontextmanager
    async def about(self, subject: str) -> AsyncIterator[asyncio.Event]:
        nudged, others = asyncio.Event(), self._waiting.setdefault(subject, set())
        others.add(nudged)
        try:
            if len(others) == 1:
                await self._bus.listen(subject, partial(self._nudge, others))
            yield nudged
        finally:
            others.discard(nudged)
            if not others:
                del self._waiting[subject]
                await self._bus.ignore(subject)

    async def _nudge(self, waiting: set[asyncio.Event], message: Msg) -> None:
        for nudged in waiting:
            nudged.set()


async def doze(nudged: asyncio.Event, at_most: float = POLL_SECONDS) -> None:
    timer = asyncio.get_running_loop().call_later(max(min(at_most, POLL_SECONDS), 0), nudged.set)
    try:
        await nudged.wait()
    finally:
        timer.cancel()
    nudged.clear()
