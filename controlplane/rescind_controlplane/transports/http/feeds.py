"""Feeds the event streams. One poll serves all of a replica's, so an idle one costs next to nothing."""

import asyncio
import contextlib
import itertools
import resource
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import msgspec

from rescind_controlplane.transports.http.wakeups import EventWakeups
from rescind_fence import limits
from rescind_fence.actions import feed as feed_actions
from rescind_fence.actions import history as actions
from rescind_fence.actions import tokens
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.feed import FeedPage, ReadFeed
from rescind_fence.model.history import ReadHistory
from rescind_fence.model.tokens import Principal
from rescind_fence.records import feed as feed_records
from rescind_fence.records import history as records
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, Query, each, system

T = TypeVar("T")

_STREAMS = 4096
_POLL_SECONDS = 0.25
_POLLS_PER_TOKEN_CHECK = 4
# Keeps a round trip short, for the stops that wait behind it.
_READS_AT_ONCE = 512
# A reader that stalls keeps a batch or two in memory.
_EVENTS, _ENTRIES, _BATCH_BYTES = 32, 100, 64 * limits.KIB

Kinds = tuple[str, ...]
_Load = Callable[[str, Kinds], Awaitable["Batch"]]


class Batch(NamedTuple):
    """Server-sent events, and the id to go on after."""

    messages: bytes
    last: str
    more: bool


class _Feed:
    """What a stream follows. `probes` change when there may be something new, and are no more than that."""

    def __init__(self, tenant: str, probes: dict[PartitionKeys, Query[Any]], load: _Load) -> None:
        self._tenant, self.probes, self._load = tenant, probes, load
        self.followers: set[Follower] = set()
        self.probed: dict[PartitionKeys, object] = {}
        self._reading: dict[tuple[str, Kinds], asyncio.Task[Batch | None]] = {}

    def invalidate(self) -> None:
        """Forget the reads under way, which may have begun before the latest event."""
        self._reading = {}

    async def read(self, after: str, kinds: Kinds) -> Batch | None:
        """Followers that are at the same place share one read. None if it failed."""
        reading, place = self._reading, (after, kinds)
        if place not in reading:
            reading[place] = asyncio.create_task(self._read(after, kinds))
            reading[place].add_done_callback(lambda _: reading.pop(place))
        return await asyncio.shield(reading[place])

    async def _read(self, after: str, kinds: Kinds) -> Batch | None:
        queue_as(Priority.BACKGROUND, self._tenant)
        try:
            return await self._load(after, kinds)
        except RescindError:
            return None


def _intent_feed(store: Store, tenant: str, intent: str) -> _Feed:
    async def load(after: str, kinds: Kinds) -> Batch:
        page = await actions.read(store, system(tenant), ReadHistory(intent, int(after), _EVENTS))
        events = limits.fit(page, _BATCH_BYTES)
        messages = b"".join(_message(str(event.sequence), event) for event in events)
        more = page.cursor is not None or len(events) < len(page)
        return Batch(messages, str(events[-1].sequence) if events else after, more)

    keys = store.intent(tenant, intent)
    return _Feed(tenant, {keys.partition: records.length(keys)}, load)


def _tenant_feed(store: Store, tenant: str) -> _Feed:
    async def load(after: str, kinds: Kinds) -> Batch:
        return batch_of(await feed_actions.read(store, system(tenant), feed_request(after, kinds)), after)

    return _Feed(tenant, {p: feed_records.newest(p, tenant) for p in store.partitions}, load)


def feed_request(after: str, kinds: Kinds) -> ReadFeed:
    return ReadFeed(after, kinds, _ENTRIES)


def batch_of(page: FeedPage, after: str) -> Batch:
    entries = limits.fit(page.items, _BATCH_BYTES)
    messages = b"".join(_message(entry.cursor, entry) for entry in entries)
    last = entries[-1].cursor if entries else after
    if len(entries) < len(page.items):
        return Batch(messages, last, more=True)
    if last != page.cursor:
        # An id alone is no event. It moves the reader's place, so that it has one before any event comes.
        messages += b"id: %s\n\n" % page.cursor.encode()
    return Batch(messages, page.cursor, page.more)


def _message(id: str, data: object) -> bytes:
    return b"id: %s\ndata: %s\n\n" % (id.encode(), msgspec.json.encode(data))


class Follower:
    def __init__(self, feed: _Feed, principal: Principal) -> None:
        self._feed, self.principal = feed, principal
        self._woken, self.ended = asyncio.Event(), False
        self._woken.set()

    def notify(self) -> None:
        self._feed.invalidate()
        self._woken.set()

    def end(self) -> None:
        self.ended = True
        self._woken.set()

    async def woken(self, seconds: float) -> bool:
        """Wait until something may have happened. False after `seconds`."""
        try:
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        except TimeoutError:
            return False
        self._woken.clear()
        return True

    async def next(self, after: str, seconds: float, kinds: Kinds = ()) -> Batch | None:
        """Wait for events. Returns an empty batch after `seconds`, and None when the stream must end."""
        if not await self.woken(seconds):
            return Batch(b"", after, more=False)
        batch = None if self.ended else await self._feed.read(after, kinds)
        if batch and batch.more:
            self._woken.set()
        return None if self.ended else batch


class Feeds:
    def __init__(self, store: Store, wakeups: EventWakeups, closing: asyncio.Event) -> None:
        self._store, self._wakeups, self._closing = store, wakeups, closing
        self._feeds: dict[tuple[str, str | None], _Feed] = {}
        self._open = Counter[str]()
        self._polling: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def follow(self, principal: Principal, intent: str | None) -> AsyncIterator[Follower]:
        """With no intent, it follows the whole tenant. Only the poll wakes such a follower."""
        store, tenant = self._store, principal.tenant
        self._require_capacity(tenant)
        if (feed := self._feeds.get((tenant, intent))) is None:
            feed = _intent_feed(store, tenant, intent) if intent else _tenant_feed(store, tenant)
            self._feeds[tenant, intent] = feed
        feed.followers.add(follower := Follower(feed, principal))
        self._open[tenant] += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            async with self._wakeups.of(tenant, intent, follower.notify) if intent else nullcontext():
                yield follower
        finally:
            self._open -= Counter([tenant])
            feed.followers.remove(follower)
            if not feed.followers:
                del self._feeds[tenant, intent]

    @contextlib.contextmanager
    def place(self, tenant: str) -> Iterator[None]:
        """For a request that holds its connection as a stream does."""
        self._require_capacity(tenant)
        self._open[tenant] += 1
        try:
            yield
        finally:
            self._open -= Counter([tenant])

    def _require_capacity(self, tenant: str) -> None:
        # Each holds a file descriptor, and a cancel needs one too.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _STREAMS if files == resource.RLIM_INFINITY else min(_STREAMS, files // 2)
        if self._open[tenant] >= most // 2:
            raise Unavailable(f"a replica serves {most // 2} event streams for one tenant", retry_after=1)
        if self._open.total() >= most:
            raise Unavailable(f"a replica serves {most} event streams in all", retry_after=1)

    async def _poll(self) -> None:
        """Whatever ends it ends the streams, which would otherwise look alive."""
        queue_as(Priority.BACKGROUND, "")
        try:
            with contextlib.suppress(RescindError):
                for number in itertools.count():
                    await asyncio.sleep(_POLL_SECONDS)
                    if not self._feeds or self._closing.is_set():
                        return
                    if number % _POLLS_PER_TOKEN_CHECK == 0:
                        await self._check_tokens()
                    by_partition = defaultdict(list)
                    for feed in self._feeds.values():
                        for partition in feed.probes:
                            by_partition[partition].append(feed)
                    await asyncio.gather(*itertools.starmap(self._look, by_partition.items()))
        finally:
            for follower in self._followers():
                follower.end()

    async def _look(self, partition: PartitionKeys, feeds: list[_Feed]) -> None:
        found = await self._read(partition, [feed.probes[partition] for feed in feeds])
        for feed, value in zip(feeds, found, strict=True):
            if value != feed.probed.get(partition):
                feed.probed[partition] = value
                for follower in feed.followers:
                    follower.notify()

    async def _check_tokens(self) -> None:
        followers = [follower for follower in self._followers() if not follower.principal.root]
        ids = list({follower.principal.id for follower in followers})
        queries = [tokens.works(id, self._store.now()) for id in ids]
        valid = dict(zip(ids, await self._read(self._store.home, queries), strict=True))
        for follower in followers:
            if not valid[follower.principal.id]:
                follower.end()

    async def _read(self, partition: PartitionKeys, queries: Sequence[Query[T]]) -> list[T]:
        found = []
        for start in range(0, len(queries), _READS_AT_ONCE):
            found += await self._store.read(partition, each(queries[start : start + _READS_AT_ONCE]))
        return found

    def _followers(self) -> list[Follower]:
        return [follower for feed in self._feeds.values() for follower in feed.followers]
