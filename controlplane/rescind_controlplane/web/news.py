"""Wakes the streams that follow an intent. For speed alone: each also looks for itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from nats.aio.msg import Msg

from rescind._bus import Bus
from rescind_fence import subjects


class News:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._following: dict[str, set[asyncio.Event]] = {}

    @asynccontextmanager
    async def of(self, tenant: str, intent: str) -> AsyncIterator[asyncio.Event]:
        woken, wanted = asyncio.Event(), (subjects.events(tenant, intent), subjects.group_events(tenant))
        try:
            for subject in wanted:
                self._following.setdefault(subject, set()).add(woken)
                await self._bus.listen(subject, self._wake)
            yield woken
        finally:
            with anyio.CancelScope(shield=True):
                for subject in wanted:
                    self._following.get(subject, set()).discard(woken)
                    if not self._following.get(subject, True):
                        del self._following[subject]
                        await self._bus.ignore(subject)

    async def _wake(self, message: Msg) -> None:
        for woken in self._following.get(message.subject, ()):
            woken.set()
