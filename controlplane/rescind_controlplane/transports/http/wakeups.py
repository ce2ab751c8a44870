"""Wakes event streams when NATS publishes an intent's event. This only saves time: `feeds` also polls."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from nats.aio.msg import Msg

from rescind._shared.nats_connection import NatsConnection
from rescind_fence import subjects


class EventWakeups:
    def __init__(self, bus: NatsConnection) -> None:
        self.bus = bus
        self._following: dict[str, set[Callable[[], None]]] = {}

    @asynccontextmanager
    async def of(self, tenant: str, intent: str, wake: Callable[[], None]) -> AsyncIterator[None]:
        wanted = subjects.events(tenant, intent), subjects.group_events(tenant)
        try:
            for subject in wanted:
                self._following.setdefault(subject, set()).add(wake)
                await self.bus.listen(subject, self._wake)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                for subject in wanted:
                    self._following.get(subject, set()).discard(wake)
                    if not self._following.get(subject, True):
                        del self._following[subject]
                        await self.bus.ignore(subject)

    async def _wake(self, message: Msg) -> None:
        for wake in self._following.get(message.subject, ()):
            wake()
