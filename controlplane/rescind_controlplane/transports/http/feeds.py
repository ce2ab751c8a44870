"""Feeds the event streams. One poll serves all of a replica's, so an idle one costs next to nothing."""

import asyncio
import contextlib
import itertools
import resource
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from rescind_controlplane.transports.http.wakeups import EventWakeups
from rescind_fence import limits
from rescind_fence.actions import history as actions
from rescind_fence.actions import tokens
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.history import ReadHistory
from rescind_fence.model.tokens import Principal
from rescind_fence.records import history as records
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, each, system

T = TypeVar("T")

_STREAMS = 4096
_POLL_SECONDS = 0.25
_POLLS_PER_TOKEN_CHECK = 4
# Keeps a round trip short, for the stops that wait behind it.
_READS_AT_ONCE = 512
# A reader that stalls keeps a batch or two in memory.
_EVENTS, _BATCH_BYTES = 32, 64 * limits.KIB


class Batch(NamedTuple):
    """Server-sent events, and the sequence to go on after."""

    messages: bytes
    last: int
    more: bool


class _Feed:
    """One followed intent."""

    def __init__(self, store: Store, keys: IntentKeys) -> None:
        self._store, self.keys = store, keys
        self.followers: set[Follower] = set()
        # Only ever compared with itself: it is no sequence.
        self.length: int | None = None
        self._reading: dict[int, asyncio.Task[Batch | None]] = {}

    def invalidate(self) -> None:
        """Forget the reads under way, which may have begun before the latest event."""
        self._reading = {}

    async def read(self, after: int) -> Batch | None:
        """Followers that are at the same place share one read. None if it failed."""
        reading = self._reading
        if after not in reading:
            reading[after] = asyncio.create_task(self._read(after))
            reading[after].add_done_callback(lambda _: reading.pop(after))
        return await asyncio.shield(reading[after])

    async def _read(self, after: int) -> Batch | None:
        queue_as(Priority.BACKGROUND, self.keys.tenant)
        try:
            page = await actions.read(
                self._store, system(self.keys.tenant), ReadHistory(self.keys.id, after, _EVENTS)
            )
        except RescindError:
            return None
        events = limits.fit(page, _BATCH_BYTES)
        messages = (b"id: %d\ndata: %s\n\n" % (e.sequence, msgspec.json.encode(e)) for e in events)
        more = page.cursor is not None or len(events) < len(page)
        return Batch(b"".join(messages), events[-1].sequence if events else after, more)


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

    async def next(self, after: int, seconds: float) -> Batch | None:
        """Wait for events. Returns an empty batch after `seconds`, and None when the stream must end."""
        if not await self.woken(seconds):
            return Batch(b"", after, more=False)
        batch = None if self.ended else await self._feed.read(after)
        if batch and batch.more:
            self._woken.set()
        return None if self.ended else batch


class Feeds:
    def __init__(self, store: Store, wakeups: EventWakeups, closing: asyncio.Event) -> None:
        self._store, self._wakeups, self._closing = store, wakeups, closing
        self._feeds: dict[tuple[str, str], _Feed] = {}
        self._open = Counter[str]()
        self._polling: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def follow(self, principal: Principal, intent: str) -> AsyncIterator[Follower]:
        tenant = principal.tenant
        self._require_capacity(tenant)
        feed = self._feeds.setdefault(
            (tenant, intent), _Feed(self._store, self._store.intent(tenant, intent))
        )
        feed.followers.add(follower := Follower(feed, principal))
        self._open[tenant] += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            async with self._wakeups.of(tenant, intent, follower.notify):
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
                        by_partition[feed.keys.partition].append(feed)
                    await asyncio.gather(*itertools.starmap(self._look, by_partition.items()))
        finally:
            for follower in self._followers():
                follower.end()

    async def _look(self, partition: PartitionKeys, feeds: list[_Feed]) -> None:
        lengths = await self._read(partition, [records.length(feed.keys) for feed in feeds])
        for feed, length in zip(feeds, lengths, strict=True):
            if length != feed.length:
                feed.length = length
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
