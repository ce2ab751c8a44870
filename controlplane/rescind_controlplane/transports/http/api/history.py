"""History and the tenant's feed, as pages and as server-sent events; replays, explanations and exports."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, TypeVar

import msgspec

from rescind_controlplane.server.estimates import MIB
from rescind_controlplane.server.memory import overloaded
from rescind_controlplane.transports.http import decoding, feeds
from rescind_controlplane.transports.http.context import CompositeCalls, HttpContext
from rescind_controlplane.transports.http.endpoints import Cursor, Limit, Section
from rescind_controlplane.transports.http.feeds import Batch
from rescind_controlplane.transports.http.problems import malformed
from rescind_fence.errors import Conflict, Invalid
from rescind_fence.forensics.model import Explanation, Replay
from rescind_fence.model.feed import NOW, FeedPage, ReadFeed
from rescind_fence.model.history import Event, ReadHistory
from rescind_fence.requests import Priority, Request
from rescind_fence.wire import Page

T = TypeVar("T")

section = Section("history")

Start = Annotated[str, msgspec.Meta(description="The cursor of an entry or a page, `now` or `oldest`.")]
Kinds = Annotated[str, msgspec.Meta(description="The kinds of event to give, with commas between them.")]

# Keeps proxies from closing a quiet stream, and lets a reader tell quiet from dead.
_KEEP_ALIVE_SECONDS = 5
# All that a tenant may hold, so that one within the limit can always be served alone.
_FOLDED_MIB = 16


@section("GET /intents/{intent}/history", ReadHistory)
async def history(ctx: HttpContext, intent: str, *, limit: Limit = 100, cursor: Cursor = None) -> Page[Event]:
    """Events in order. The cursor is the sequence to go on after."""
    if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 15):
        raise Invalid("the cursor does not belong to this listing")
    page = await ctx(ReadHistory(intent, after := int(cursor or 0), limit))
    if not page.items:
        await _require_reached(ctx, intent, after)
    return page


@section("GET /intents/{intent}/events", ReadHistory, media_type="text/event-stream", name="watch")
async def events(ctx: HttpContext, intent: str, *, after: int = 0) -> AsyncGenerator[bytes, None]:
    """Follow the history, with no gap and no repeat.

    Each message is an event as JSON, and its id is the event's sequence. `Last-Event-ID` overrides `after`.
    """
    last = decoding.header(ctx.http, "Last-Event-ID", decoding.EVENT_ID, "17")
    if last and not (last.isdecimal() and len(last) < 15):
        raise malformed("Last-Event-ID must be given once, and look like 17")
    after = int(last or after)
    await _require_reached(ctx, intent, after)
    # Subscribe before the response begins, so that a refusal can still set the status.
    await anext(stream := _follow(ctx, intent, Batch(b"", str(after), more=True)))
    return stream


@section("GET /events", ReadFeed, media_type="text/event-stream")
async def watch_all(
    ctx: HttpContext, *, cursor: Start = NOW, kinds: Kinds = ""
) -> AsyncGenerator[bytes, None]:
    """Follow the events of all the tenant's intents and groups, with no gap and no repeat.

    Each message is a feed entry as JSON, and its id is its cursor. `Last-Event-ID` overrides `cursor`.
    """
    cursor = decoding.header(ctx.http, "Last-Event-ID", decoding.EVENT_ID, "an entry's cursor") or cursor
    request = feeds.feed_request(cursor, _split(kinds))
    first = feeds.batch_of(await ctx(request), cursor)
    await anext(stream := _follow(ctx, None, first, request.kinds))
    return stream


@section("GET /events/page", ReadFeed, name="events")
async def feed_page(
    ctx: HttpContext, *, cursor: Start = NOW, kinds: Kinds = "", limit: Limit = 100
) -> FeedPage:
    """The next events of all the tenant's intents and groups, for a caller that polls."""
    return await ctx(ReadFeed(cursor, _split(kinds), limit))


def _split(kinds: str) -> tuple[str, ...]:
    return tuple(kinds.split(",")) if kinds else ()


@section("GET /intents/{intent}/replay", ReadHistory)
async def replay(ctx: HttpContext, intent: str, *, at: int | None = None) -> Replay:
    """What the control plane held, and each run had reported, just after event `at` or the latest."""
    with _folding(ctx) as composite:
        return await composite.replay(intent, at=at)


@section("GET /intents/{intent}/operations/{key}/explanation", ReadHistory)
async def explain(ctx: HttpContext, intent: str, key: str) -> Explanation:
    """The story of an operation, even one that the gate only ever refused."""
    with _folding(ctx) as composite:
        return await composite.explain(intent, key)


@section("GET /intents/{intent}/export", ReadHistory, media_type="application/jsonl")
async def export(ctx: HttpContext, intent: str) -> AsyncGenerator[bytes, None]:
    """The history as JSON Lines, for `rescind replay --from`. Its last line shows that it is whole."""
    await ctx(ReadHistory(intent, 0, 1))
    await anext(stream := _export(ctx, intent))
    return stream


async def _export(ctx: HttpContext, intent: str) -> AsyncGenerator[bytes, None]:
    with _whole_history(ctx):
        yield b""
        async for line in ctx.composite.export(intent):
            yield line.encode()


@contextmanager
def _whole_history(ctx: HttpContext) -> Iterator[None]:
    """Hold memory for the page of events that is kept between requests, however slow the caller is."""
    shedder, place = ctx.backend.whole_histories, (Priority.WORK, ctx.principal.tenant, MIB)
    if not shedder.hold(*place):
        raise overloaded()
    try:
        yield
    finally:
        shedder.release(*place)


@contextmanager
def _folding(ctx: HttpContext) -> Iterator[CompositeCalls]:
    """Hold memory for all the history that is read, since what is built from it is about as large."""
    with ExitStack() as places:
        places.enter_context(_whole_history(ctx))
        read, held = 0, MIB

        async def call(request: Request[T], /) -> T:
            nonlocal read, held
            answer = await ctx(request)
            read += len(msgspec.json.encode(answer))
            if read > _FOLDED_MIB * MIB:
                raise Invalid(
                    f"this takes over {_FOLDED_MIB} MiB of history, the limit over HTTP; "
                    "use `rescind replay` or `rescind explain`, which have no limit"
                )
            while held < read:
                places.enter_context(_whole_history(ctx))
                held += MIB
            return answer

        yield CompositeCalls(call)


async def _require_reached(ctx: HttpContext, intent: str, after: int) -> None:
    """Going on from past the end would skip every event up to there."""
    # Sequences may jump, so what counts is whether any event has this one or a later one.
    page = await ctx(ReadHistory(intent, after - 1 if after > 0 else after, 1))
    if after and not page.items:
        raise Conflict(f"the history of {intent!r} has not reached event {after}; read it from the start")


async def _follow(
    ctx: HttpContext, intent: str | None, first: Batch, kinds: tuple[str, ...] = ()
) -> AsyncGenerator[bytes, None]:
    """Ends on any trouble, rather than look alive. The reader connects again, and is told the cause."""
    async with ctx.backend.feeds.follow(ctx.principal, intent) as follower:
        yield b""
        yield b"retry: 1000\n\n" + first.messages
        after = first.last
        while batch := await follower.next(after, _KEEP_ALIVE_SECONDS, kinds):
            yield batch.messages or b":\n\n"
            after = batch.last
