"""What an endpoint's handler is given: the authenticated HTTP request, and a way to call the service."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request as HttpRequest

from rescind._client.forensics import HistoryCalls
from rescind._client.groups import GroupCalls
from rescind._client.steering import SteeringCalls
from rescind._client.undo import UndoCalls
from rescind._connection.connected import Call
from rescind_controlplane.server import estimates, service
from rescind_controlplane.server.auth import Authenticator
from rescind_controlplane.server.load_shedding import LoadShedder
from rescind_controlplane.server.memory import MemoryBudget, overloaded
from rescind_controlplane.transports.http.feeds import Feeds
from rescind_controlplane.transports.http.wakeups import EventWakeups
from rescind_fence import timestamps
from rescind_fence.errors import DEADLINE_PASSED, Unavailable
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Request
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Query

T = TypeVar("T")

# As an SDK call's default. A change that has not been made by then never will be.
CALL_SECONDS = 5.0
_RESEND_SECONDS = 0.1


@dataclass
class Backend:
    store: Store
    authenticate: Authenticator
    shedder: LoadShedder
    memory: MemoryBudget
    wakeups: EventWakeups
    # Set when the replica begins to stop.
    closing: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.feeds = Feeds(self.store, self.wakeups, self.closing)
        # The bytes that exports, replays and explanations hold between their requests.
        self.whole_histories = LoadShedder(0)


class CompositeCalls(SteeringCalls, GroupCalls, UndoCalls, HistoryCalls):
    """The SDK's calls that take several requests, reused so that both transports give the same answers."""

    def __init__(self, call: Call) -> None:
        self._call = call


@dataclass
class HttpContext:
    """One authenticated HTTP request. `await ctx(request)` passes a request to the service layer."""

    backend: Backend
    http: HttpRequest
    principal: Principal
    expected_version: int | None = None
    # The request id of the change that it makes, and for how many ms a resend must be recognised.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    keep: int = 0
    # A change has been sent to the store.
    changing: bool = False
    # Memory is reserved for its body, and that covers its requests too.
    reserved: bool = False

    @property
    def composite(self) -> CompositeCalls:
        return CompositeCalls(self)

    async def __call__(self, request: Request[T], /) -> T:
        first = request.changes and not self.changing
        return await self.send(request, self.id if first else secrets.token_hex(12))

    async def send(self, request: Request[T], id: str) -> T:
        """For a handler that makes several changes, each of which a resend must make under the same id."""
        store, shedder, tenant = self.backend.store, self.backend.shedder, self.principal.tenant
        priority = request.priority
        if not shedder.enter(priority, tenant):
            raise overloaded()
        estimate = None if self.reserved else estimates.of(request.method, 0)
        try:
            async with self.backend.memory.reserve(tenant, estimate, CALL_SECONDS):
                deadline = store.now() + timestamps.from_seconds(CALL_SECONDS)
                envelope = service.Envelope(id, deadline, self.http.headers.get("traceparent", ""), self.keep)
                self.changing |= request.changes
                return await resending(lambda: service.perform(store, self.principal, request, envelope))
        finally:
            shedder.leave(priority, tenant)

    async def read(self, intent: str, query: Callable[[IntentKeys], Query[T]]) -> T:
        """A record that no request shows. The caller has checked the names that lead to it."""
        keys = self.backend.store.intent(self.principal.tenant, intent)
        return await resending(lambda: self.backend.store.read(keys.partition, query(keys)))


async def resending(attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry through a brief outage of Redis, as the SDK does."""
    give_up, cause = time.monotonic() + CALL_SECONDS, None
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            # A resend that came too late says nothing of why it was needed.
            cause = cause if cause and str(error) == DEADLINE_PASSED else error
            if time.monotonic() + _RESEND_SECONDS > give_up:
                raise cause from None
        await asyncio.sleep(_RESEND_SECONDS)
