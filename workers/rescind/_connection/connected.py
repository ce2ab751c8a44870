"""The base class of every part of the client, and the reading of lists that come in pages."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from rescind._connection.session import Session
from rescind_fence import limits
from rescind_fence.model.history import Event, ReadHistory
from rescind_fence.model.intents import WhichPause
from rescind_fence.requests import Request
from rescind_fence.wire import Page

T = TypeVar("T")


class Call(Protocol):
    async def __call__(self, request: Request[T], /) -> T: ...


class Connected:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._call: Call = session.caller.call

    def _which_pause(self, number: int | None) -> WhichPause:
        clock = self._session.caller.clock
        return WhichPause(number, (clock.earliest(), clock.latest()))


async def every(call: Callable[[Any], Awaitable[Any]], request: Request[Page[T]]) -> AsyncIterator[T]:
    """The items of a listing, page after page."""
    while True:
        page: Page[T] = await call(request)
        for item in page:
            yield item
        if page.cursor is None:
            return
        request = replace(request, cursor=page.cursor)


async def read_history(call: Call, id: str, after: int = 0, limit: int | None = None) -> list[Event]:
    events: list[Event] = []
    while True:
        room = limits.PAGE_ITEMS if limit is None else min(limit - len(events), limits.PAGE_ITEMS)
        page = await call(ReadHistory(id, events[-1].sequence if events else after, room))
        events += page.items
        if page.cursor is None or len(events) == limit:
            return events
