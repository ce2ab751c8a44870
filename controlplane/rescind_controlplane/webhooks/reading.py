"""How notifications read a tenant's work: with the requests that any viewer can make."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from rescind._client.groups import GroupCalls
from rescind_controlplane.server import service
from rescind_fence.model.groups import TENANT, Kind, Selector, latest_stop
from rescind_fence.model.intents import Revocation
from rescind_fence.model.receipts import GroupReceipt
from rescind_fence.model.tokens import Principal
from rescind_fence.records import groups
from rescind_fence.requests import Priority, Request, Role
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import each

T = TypeVar("T")

# A count is used for so many times as long as it took.
_REUSE = 20


class Reader(GroupCalls):
    def __init__(self, store: Store, tenant: str) -> None:
        self.store, self.tenant = store, tenant
        self._call = self.__call__

    async def __call__(self, request: Request[T], /) -> T:
        viewer = Principal("", self.tenant, "rescind", Role.VIEWER)
        try:
            return await service.perform(self.store, viewer, request, service.Envelope("", 0))
        finally:
            queue_as(Priority.BACKGROUND, self.tenant)

    async def stops(self, group: str, generation: int) -> tuple[Revocation, Revocation] | None:
        """A group's stop, and the one that its receipt is of, which may be a later stop of the tenant.

        None if the group itself has been stopped again. That stop has messages of its own.
        """
        query = each([groups.original(self.tenant, key) for key in (group, TENANT)])
        fences = await self.store.read(self.store.home, query)
        own = latest_stop(fences[0])
        return (own, latest_stop(*fences) or own) if own and own.generation == generation else None


@dataclass
class _Count:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    found: tuple[GroupReceipt, int] | None = None
    good_until: int = 0
    readers: int = 0


class GroupCounts:
    """A group's receipt may read many members. So webhooks share a count, and retries reuse a dear one."""

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._counts: dict[Hashable, _Count] = {}

    async def of(
        self, stop: Hashable, read: Callable[[], Awaitable[GroupReceipt]]
    ) -> tuple[GroupReceipt, int]:
        """The receipt, and when the counting began."""
        self._counts = {key: c for key, c in self._counts.items() if c.readers or c.good_until > self._now()}
        count = self._counts.setdefault(stop, _Count())
        count.readers += 1
        try:
            async with count.turn:
                if count.found is None or count.good_until <= self._now():
                    began = self._now()
                    count.found = await read(), began
                    count.good_until = began + _REUSE * (self._now() - began)
                return count.found
        finally:
            count.readers -= 1


def selector(group: str) -> Selector:
    return Selector(Kind.GROUP if group else Kind.TENANT, group)
