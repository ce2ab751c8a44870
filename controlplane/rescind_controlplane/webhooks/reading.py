"""How notifications read a tenant's work: with the requests that any viewer can make."""

from typing import TypeVar

from rescind._client.groups import GroupCalls
from rescind_controlplane.server import service
from rescind_fence.model.groups import Kind, Selector
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Priority, Request, Role
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store

T = TypeVar("T")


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


def selector(group: str) -> Selector:
    return Selector(Kind.GROUP if group else Kind.TENANT, group)
