"""Reading a tenant's feed.

`read` gives events. A consumer in the control plane can take its two steps apart: `scan` finds pointers,
which cost little, and `entry` reads the event that one points to.
"""

import asyncio
import heapq
import itertools
from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.actions import groups
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Archived, CursorExpired, RescindError, Unavailable
from rescind_fence.model.feed import NOW, OLDEST, FeedEntry, FeedPage, ReadFeed
from rescind_fence.model.groups import GroupEvent
from rescind_fence.records import feed as records
from rescind_fence.records import groups as group_records
from rescind_fence.records import history
from rescind_fence.records.feed import Place, Pointer
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, RequestContext, together, tombstones
from rescind_fence.transactions.codec import Unreadable

# The most pointers that one scan looks at, over all partitions.
_SCANNED = 4096
# An event can be 25 kB, so they are read a few at a time until the page is full.
_AT_ONCE = 64
_PAGE_BYTES = 256 * limits.KIB
# In milliseconds. Followers that have caught up have the same cursor, so one look serves them all.
_IDLE_FOR = 200
_START_AGAIN = f"Start again from {OLDEST!r} or {NOW!r}, and read the intents' histories for what you missed"


class _Scanned(NamedTuple):
    """What a scan found in one partition."""

    before: Place
    pointers: list[Pointer]
    after: Place
    more: bool


class Scan(NamedTuple):
    # Those of one intent are in order.
    pointers: list[Pointer]
    # Past all of them, and past those of other kinds.
    cursor: str
    more: bool


async def newest(store: Store, tenant: str) -> list[str]:
    """Differs from its last answer if the feed has changed. It costs one Redis command for each partition."""
    return await store.read_all(lambda partition: records.newest(partition, tenant))


async def scan(store: Store, tenant: str, cursor: str = NOW, kinds: Collection[str] = ()) -> Scan:
    """Find the next pointers of these kinds, or of all, without reading a history. Raises `CursorExpired`."""
    found = await _scan(store, tenant, cursor, kinds, _SCANNED)
    pointers = [pointer for part in found for pointer in part.pointers]
    return Scan(pointers, records.cursor(tenant, [p.after for p in found]), any(p.more for p in found))


@serves(ReadFeed)
async def read(store: Store, ctx: RequestContext, request: ReadFeed) -> FeedPage:
    tenant, kinds = ctx.tenant, request.kinds
    idle, began = ("feed", tenant), store.now()
    cursor, seen_at = store.cached(idle) or ("", 0)
    if request.polling and cursor and cursor == request.cursor and 0 <= began - seen_at < _IDLE_FOR:
        return FeedPage([], cursor, more=False)
    found = await _scan(store, tenant, request.cursor, kinds, _SCANNED if kinds else request.limit)
    # The partitions take turns, so that a busy one holds up no other.
    turns = itertools.chain.from_iterable(itertools.zip_longest(*(part.pointers for part in found)))
    wanted = list(itertools.islice(filter(None, turns), request.limit))
    taken: list[list[tuple[Pointer, FeedEntry]]] = [[] for _ in found]
    for pointer, item in zip(wanted, await _entries(store, tenant, wanted), strict=False):
        taken[pointer.partition].append((pointer, item))

    places, items = [part.before for part in found], []
    for pointer, item in heapq.merge(*taken, key=lambda pair: at.timestamp() if (at := pair[1].at) else 0):
        places[pointer.partition] = pointer.place
        items.append(replace(item, cursor=records.cursor(tenant, places)))
    more = False
    for number, part in enumerate(found):
        if whole := len(taken[number]) == len(part.pointers):
            places[number] = part.after
        more |= part.more or not whole
    page = FeedPage(items, records.cursor(tenant, places), more)
    if not more:
        store.cache(idle, (page.cursor, began))
    return page


async def _entries(store: Store, tenant: str, pointers: list[Pointer]) -> list[FeedEntry]:
    """Those of the leading pointers, as many as fit in a page with their cursors."""
    found: list[FeedEntry] = []
    room = _PAGE_BYTES
    for start in range(0, len(pointers), _AT_ONCE):
        step = pointers[start : start + _AT_ONCE]
        for item in await asyncio.gather(*(entry(store, tenant, pointer) for pointer in step)):
            found.append(item)
            room -= len(msgspec.json.encode(item)) + 24 * len(store.partitions)
            if room < 0:
                return found
    return found


async def entry(store: Store, tenant: str, pointer: Pointer) -> FeedEntry:
    """Read a pointer's event, or say why it is missing. The entry has no cursor. Raises `Unavailable`."""
    selector = pointer.selector
    found = FeedEntry(pointer.id, pointer.kind, None if selector else pointer.subject or None, None, selector)
    try:
        if selector:
            found = replace(found, change=await _group_event(store, tenant, pointer))
        elif pointer.subject:
            keys = store.intent(tenant, pointer.subject)
            with tombstones.checking(keys):
                event = await store.read(keys.partition, history.event_at(keys, pointer.position))
            found = replace(found, event=event)
    except Archived:
        return replace(found, missing="archived")
    except RescindError as error:
        if isinstance(error, Unavailable) and not isinstance(error, Unreadable):
            raise
    return found if found.at else replace(found, missing="damaged")


async def _group_event(store: Store, tenant: str, pointer: Pointer) -> GroupEvent | None:
    """A change is shown only once it is in force, and its maker may still be copying it."""
    home, key = store.home, pointer.subject
    query = together(records.group_event(tenant, pointer), records.being_copied(home, tenant, key))
    change, copying = await store.read(home, query)
    if copying and (fence := await store.read(home, group_records.original(tenant, key))):
        await groups.enforce(store, tenant, fence)
    return change


async def _scan(store: Store, tenant: str, cursor: str, kinds: Collection[str], limit: int) -> list[_Scanned]:
    partitions = store.partitions
    if cursor in (NOW, OLDEST):
        places = await asyncio.gather(*(_start(store, tenant, p, cursor) for p in partitions))
    else:
        places = records.places(tenant, cursor, len(partitions))
    limit = min(limit, max(_SCANNED // len(partitions), 16))

    async def one(partition: PartitionKeys, place: Place) -> _Scanned:
        before, pointers, end = await _after(store, tenant, partition, place, limit)
        after = pointers[-1].place if pointers else before
        # A damaged pointer has no kind, and might have been of any.
        chosen = [p for p in pointers if not kinds or not p.kind or p.kind in kinds]
        return _Scanned(before, chosen, after, after.passed < end)

    return await asyncio.gather(*map(one, partitions, places))


async def _start(store: Store, tenant: str, partition: PartitionKeys, where: str) -> Place:
    first, end, _ = await store.read(partition, records.stretch(partition, tenant, 0, 1))
    # A place names the pointer before it, so in a trimmed list the very oldest is passed.
    passed = end if where == NOW else first and first + 1
    return await _place(store, tenant, partition, passed)


async def _place(store: Store, tenant: str, partition: PartitionKeys, passed: int) -> Place:
    if not passed:
        return Place()
    found = await store.read(partition, records.stretch(partition, tenant, passed - 1, 1))
    if not found.pointers or found.pointers[0].place.passed != passed:
        raise Unavailable("the feed was trimmed or restored while it was being read")
    return found.pointers[0].place


async def _after(
    store: Store, tenant: str, partition: PartitionKeys, place: Place, limit: int
) -> tuple[Place, list[Pointer], int]:
    """The place, found again if a restore moved it; the pointers after it; and the end of the list."""
    last = max(place.passed - 1, 0)
    first, end, pointers = await store.read(partition, records.stretch(partition, tenant, last, limit + 1))
    if not (place.passed or first):
        return place, pointers[:limit], end
    if pointers and pointers[0].place == place:
        return place, pointers[1:], end
    restored = await store.read(partition, records.generation(partition)) > place.generation
    if not (restored or last < first):
        raise CursorExpired(f"the store no longer has the feed that this cursor came from. {_START_AGAIN}")
    passed = await _up_to(store, tenant, partition, place, first, end) if restored else first
    if first and passed == first:
        raise CursorExpired(f"the feed no longer has the events that follow this cursor. {_START_AGAIN}")
    return await _after(store, tenant, partition, await _place(store, tenant, partition, passed), limit)


async def _up_to(
    store: Store, tenant: str, partition: PartitionKeys, place: Place, low: int, high: int
) -> int:
    """How many pointers were made no later than the last that a place had passed."""
    while low < high:
        middle = (low + high + 1) // 2
        found = await _place(store, tenant, partition, middle)
        # A damaged pointer is taken for a later one, so the reader may see events twice and misses none.
        if found.generation and found.origin <= place.origin:
            low = middle
        else:
            high = middle - 1
    return low
