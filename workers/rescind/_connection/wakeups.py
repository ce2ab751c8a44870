"""Waiting for a change in the store. A NATS message wakes the waiter, which also polls in case it is lost."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from nats.aio.msg import Msg

from rescind._shared.nats_connection import NatsConnection

POLL_SECONDS = 1.0


class Wakeups:
    """Shares one subscription among all who wait on a subject."""

    def __init__(self, bus: NatsConnection) -> None:
        self._bus = bus
        self._waiting: dict[str, set[asyncio.Event]] = {}

    @contextlib.asynccontextmanager
    async def subscribe(self, subject: str) -> AsyncIterator[asyncio.Event]:
        woken, others = asyncio.Event(), self._waiting.setdefault(subject, set())
        others.add(woken)
        try:
            if len(others) == 1:
                await self._bus.listen(subject, partial(self._on_wakeup, others))
            yield woken
        finally:
            others.discard(woken)
            if not others:
                del self._waiting[subject]
                await self._bus.ignore(subject)

    async def _on_wakeup(self, waiting: set[asyncio.Event], message: Msg) -> None:
        for woken in waiting:
            woken.set()


async def wait_or_poll(woken: asyncio.Event, at_most: float = POLL_SECONDS) -> None:
    timer = asyncio.get_running_loop().call_later(max(min(at_most, POLL_SECONDS), 0), woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
    woken.clear()
