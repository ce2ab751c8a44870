"""The entries that a search of operations looks through, newest first.

An entry is an operation's age, effect, key and intent. It comes from the tenant's listing or, for a small
group, from the ledgers of its members. Both give the same entries, so a cursor is good for either.
"""

import asyncio
import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from rescind_fence import scopes, timestamps
from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged
from rescind_fence.errors import Invalid
from rescind_fence.model.operation_search import SearchOperations
from rescind_fence.model.operations import State
from rescind_fence.records import groups, unfenced_placeholders
from rescind_fence.records import operations as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, each, index, one, queries
from rescind_fence.transactions.steps import Score, Span

# A group is small while it is within all of these. A call then reads the whole of its ledgers.
_MEMBERS = 1000
_OPERATIONS = 4000
_BYTES = 4 * 2**20
# How many intents or records are read in one round trip, which is shared with stops.
STEP = 64
_LEDGER = [index.at(bucket, scopes.ROOT) for bucket in records.LISTED]


class Stretch(NamedTuple):
    """The part of a listing that one call covers."""

    # Those that may match.
    entries: list[str]
    # The entry after which the next stretch starts, if there is one.
    last: str | None
    damaged: Sequence[Damaged] = ()


async def of_tenant(store: Store, tenant: str, request: SearchOperations, reach: int) -> Stretch:
    after, before = _bounds(request)

    async def read(partition: PartitionKeys, after: str, limit: int) -> list[str]:
        spans = (Span(f"({prefix}{after}", f"({prefix}{before}") for prefix in _prefixes(request))
        reads = [queries.members(partition.intents(tenant), [span], limit) for span in spans]
        found = await store.read(partition, each(reads))
        # Without its state, an entry sorts by time alone.
        return sorted(entry.partition("\0")[2] for entries in found for entry in entries)[:limit]

    # Each partition gives its share, and then the one that is furthest behind gives more.
    share = reach // len(store.partitions) * 5 // 4 + 8
    listed = await asyncio.gather(*(read(partition, after, share) for partition in store.partitions))
    unfinished = {number for number, entries in enumerate(listed) if len(entries) == share}
    while unfinished:
        behind = min(unfinished, key=lambda number: listed[number][-1])
        horizon = listed[behind][-1]
        lacking = reach + 1 - sum(bisect.bisect_right(entries, horizon) for entries in listed)
        if lacking <= 0:
            break
        more = await read(store.partitions[behind], horizon, lacking)
        listed[behind] += more
        if len(more) < lacking:
            unfinished.remove(behind)
    merged = list(heapq.merge(*listed))
    return Stretch(merged[:reach], merged[reach - 1] if len(merged) > reach else None)


async def of_group(store: Store, tenant: str, request: SearchOperations, members: int, reach: int) -> Stretch:
    assert request.group is not None
    if members <= _MEMBERS and (small := await _of_small_group(store, tenant, request.group, request)):
        return small
    stretch = await of_tenant(store, tenant, request, reach)
    intents = [store.intent(tenant, id) for id in {intent_of(entry) for entry in stretch.entries}]
    found = await read_each(store, [(keys, _is_member(keys, request.group)) for keys in intents])
    inside = {keys.id for keys, is_member in zip(intents, found, strict=True) if is_member}
    return stretch._replace(entries=[entry for entry in stretch.entries if intent_of(entry) in inside])


def intent_of(entry: str) -> str:
    return index.name_in(entry)


async def _of_small_group(store: Store, tenant: str, group: str, request: SearchOperations) -> Stretch | None:
    """None if it turns out not to be small."""
    after, before = _bounds(request)
    if (operations := await _operations_of(store, tenant, group)) is None:
        return None
    entries, damaged, left, prefixes = [], [], _BYTES, _prefixes(request)
    for start in range(0, len(operations), STEP):
        batch = operations[start : start + STEP]
        found = await read_each(store, [(keys, records.operation(keys, key)) for keys, key in batch])
        for (keys, _), stored in zip(batch, found, strict=True):
            if isinstance(stored, Damaged):
                damaged.append(stored)
            elif stored and not unfenced_placeholders.is_one(stored.record):
                left -= len(stored.text)
                listed = records.listing_entries(keys, stored.record)
                entries += [entry.partition("\0")[2] for entry in listed if entry.startswith(prefixes)]
        if left < 0:
            return None
    wanted = sorted(entry for entry in entries if after < entry < before)
    return Stretch(wanted, None, damaged=() if request.cursor else damaged)


async def _operations_of(store: Store, tenant: str, group: str) -> list[tuple[IntentKeys, str]] | None:
    span = groups.members(group)
    listed = await store.read_all(lambda p: queries.members(p.intents(tenant), [span], _MEMBERS + 1))
    members = [store.intent(tenant, intent_of(entry)) for entries in listed for entry in entries]
    if len(members) > _MEMBERS:
        return None
    found: list[tuple[IntentKeys, str]] = []
    left = _OPERATIONS
    for start in range(0, len(members), STEP):
        batch = members[start : start + STEP]
        # Most have few operations. Those that have more are read one at a time, to bound what comes back.
        firsts = await read_each(store, [(k, queries.members(k.index, _LEDGER, STEP)) for k in batch])
        for keys, entries in zip(batch, firsts, strict=True):
            if isinstance(entries, Damaged):
                return None
            if len(entries) == STEP:
                entries = await store.read(keys.partition, queries.members(keys.index, _LEDGER, left + 1))
            if (left := left - len(entries)) < 0:
                return None
            found += [(keys, key) for key in {index.split(entry)[3] for entry in entries}]
    return found


def _is_member(keys: IntentKeys, group: str) -> Query[bool]:
    entry = groups.members(group).low[1:] + keys.id
    return one(Score(keys.partition.intents(keys.tenant), entry), lambda score: score is not False)


def _prefixes(request: SearchOperations) -> tuple[str, ...]:
    if request.needs_person or request.failed:
        return (records.FOR_A_PERSON if request.needs_person else records.FAILED,)
    return tuple(map(records.listing_prefix, [request.state] if request.state else State))


def _bounds(request: SearchOperations) -> tuple[str, str]:
    """The entries that are wanted sort between these two."""
    newest = index.age(timestamps.from_date(request.until) - 1) if request.until else index.age(index.EVER)
    oldest = index.age(timestamps.from_date(request.since) - 1) if request.since else "A"
    if request.cursor is None:
        return newest, oldest
    if not (last := index.from_cursor(request.cursor))[:16].isdecimal():
        raise Invalid("the cursor does not belong to this listing")
    return max(last, newest), oldest
