"""The client's calls that read history: events, replays, explanations and exports."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

from rescind._client.receipts import sentence_of
from rescind._connection.connected import Call, Connected, read_history
from rescind_fence import limits
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.forensics import explanation, export, replay
from rescind_fence.forensics.fold import Fold
from rescind_fence.forensics.model import Explanation, Replay
from rescind_fence.model.feed import NOW, FeedEntry, FeedPage, ReadFeed
from rescind_fence.model.history import Event, ReadHistory
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Version
from rescind_fence.model.tokens import Hello

_POLL_SECONDS = 0.25


class HistoryCalls(Connected):
    async def history(self, id: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """Read the events whose `sequence` is above `after`, in order: all of them, or up to `limit`."""
        limits.between("limit", limit, 1)
        return await read_history(self._call, id, after, limit)

    async def watch(self, id: str, *, after: int = 0) -> AsyncIterator[Event]:
        """Yield each event above the sequence `after` as it comes, through outages, with no gap or repeat."""
        await self._call(GetIntent(id))
        while True:
            events: list[Event] = []
            with contextlib.suppress(Unavailable):
                events = await self.history(id, after=after, limit=limits.PAGE_ITEMS)
            for event in events:
                after = event.sequence
                yield event
            if not events:
                await asyncio.sleep(_POLL_SECONDS)

    async def events(self, *, cursor: str = NOW, kinds: Sequence[str] = (), limit: int = 100) -> FeedPage:
        """Read the next page of the tenant's feed, which has the events of all its intents and groups.

        `cursor` is that of an entry or a page, `"now"` or `"oldest"`. With `kinds`, other kinds are left out.
        Raises `CursorExpired` if events that follow the cursor are no longer in the feed.
        """
        return await self._call(ReadFeed(cursor, _kinds(kinds), limit))

    async def watch_all(self, *, cursor: str = NOW, kinds: Sequence[str] = ()) -> AsyncIterator[FeedEntry]:
        """Yield each entry of the tenant's feed as it comes, through outages, with no gap or repeat.

        It takes `cursor` and `kinds`, and raises `CursorExpired`, as `events` does. Save each entry's
        `cursor` to resume after it. `"now"` is when the first entry is asked for.
        """
        while True:
            try:
                page = await self._call(ReadFeed(cursor, _kinds(kinds), limits.PAGE_ITEMS, polling=True))
            except Unavailable:
                # A later "now" would leave out what happened in between.
                if cursor == NOW:
                    raise
                page = FeedPage([], cursor, more=False)
            for entry in page.items:
                yield entry
            cursor = page.cursor
            if not page.more:
                await asyncio.sleep(_POLL_SECONDS)

    async def replay(self, id: str, *, at: int | None = None) -> Replay:
        """Show the intent, its runs and its operations as they were just after event `at`, or the latest."""
        if at is not None and not (isinstance(at, int) and at >= 1):
            raise Invalid(f"at must be an event's sequence number, which counts from 1, not {at!r}")
        fold = await _fold(self._call, id, at)
        replay.require_reached(fold, at)
        return replay.replay(fold, await _version(self._call, id, fold.version))

    async def explain(self, id: str, key: str) -> Explanation:
        """Tell what happened to the operation with this key, even if the gate only ever refused it."""
        limits.name("key", key)
        fold = await _fold(self._call, id, None)
        versions = {n: await _version(self._call, id, n) for n in explanation.versions_needed(fold, key)}
        return explanation.explain(fold, key, versions, await sentence_of(self._call, fold, key))

    async def export(self, id: str) -> AsyncIterator[str]:
        """Yield the history as JSON Lines, each with its newline. It has every event from before the call."""
        latest = (await self._call(GetIntent(id))).version
        tenant = (await self._call(Hello())).tenant
        yield export.line(export.Header(export.FORMAT, tenant, id))
        for number in range(1, latest + 1):
            yield export.line(await _version(self._call, id, number))
        count = 0
        async with aclosing(_events(self._call, id, None)) as events:
            async for event in events:
                # A version made meanwhile has no line above, so the export ends just before it.
                if event.new_version > latest:
                    break
                count += 1
                yield export.line(event)
        yield export.line(export.End(latest, count))


def _kinds(kinds: Sequence[str]) -> tuple[str, ...]:
    return (kinds,) if isinstance(kinds, str) else tuple(kinds)


async def _events(call: Call, id: str, until: int | None) -> AsyncGenerator[Event, None]:
    after = 0
    while until is None or after < until:
        room = limits.PAGE_ITEMS if until is None else min(until - after, limits.PAGE_ITEMS)
        page = await call(ReadHistory(id, after, room))
        for event in page:
            if until is None or event.sequence <= until:
                yield event
        if page.cursor is None:
            return
        after = page.items[-1].sequence


async def _fold(call: Call, id: str, until: int | None) -> Fold:
    fold = Fold(id)
    async for event in _events(call, id, until):
        fold.apply(event)
    return fold


async def _version(call: Call, id: str, number: int) -> Version:
    """Read a version without the intent's present status, which is no part of the past."""
    intent = await call(GetIntent(id, number))
    return Version(*(getattr(intent, name) for name in Version.__struct_fields__))
