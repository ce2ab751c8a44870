"""Finding operations across a tenant's intents, newest first."""

import asyncio
import heapq
import itertools
from functools import partial

from rescind_fence import limits, timestamps
from rescind_fence.actions import paging
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Invalid
from rescind_fence.model.operation_search import SearchOperations
from rescind_fence.model.operations import FoundOperation, State
from rescind_fence.records import ledger
from rescind_fence.records import operations as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, RequestContext, each, index, queries
from rescind_fence.transactions.steps import Span
from rescind_fence.wire import Page

# How many entries one call looks through before it hands back a cursor.
_SCAN = 1000


@serves(SearchOperations)
async def search(store: Store, ctx: RequestContext, request: SearchOperations) -> Page[FoundOperation]:
    """With an effect to match, a page may be short or empty and still have a cursor."""
    tenant, reach = ctx.tenant, _SCAN if request.effect else request.limit
    states = [request.state] if request.state else list(State)
    narrower = [records.FOR_A_PERSON] * request.needs_person or [records.FAILED] * request.failed
    prefixes = narrower or list(map(records.listing_prefix, states))

    async def newest(partition: PartitionKeys) -> list[str]:
        reads = [queries.members(partition.intents(tenant), [_span(request, p)], reach + 1) for p in prefixes]
        # Without its state, an entry sorts by time alone.
        found = await store.read(partition, each(reads))
        return sorted(entry.partition("\0")[2] for entries in found for entry in entries)

    merged = heapq.merge(*await asyncio.gather(*map(newest, store.partitions)))
    seen = list(itertools.islice(merged, reach + 1))
    matching = [entry for entry in seen[:reach] if request.effect in (None, entry.split("\0")[1])]
    loaded = await paging.leading(matching[: request.limit], lambda entry: _load(store, tenant, entry))
    taken = limits.fit(loaded)
    cursor = index.cursor(seen[reach - 1]) if len(seen) > reach else None
    if len(taken) < len(matching):
        cursor = index.cursor(matching[len(taken) - 1])
    return page_of(taken, cursor, partial(_fits, request))


def _fits(request: SearchOperations, found: FoundOperation) -> bool:
    return (
        request.state in (None, found.state)
        and (found.failed or not request.failed)
        and (found.needs_person or not request.needs_person)
    )


def _span(request: SearchOperations, prefix: str) -> Span:
    newest = index.age(timestamps.from_date(request.until) - 1) if request.until else index.age(index.EVER)
    oldest = index.age(timestamps.from_date(request.since) - 1) if request.since else "A"
    if request.cursor is None:
        return Span(f"[{prefix}{newest}", f"({prefix}{oldest}")
    if not (last := index.from_cursor(request.cursor))[:16].isdecimal():
        raise Invalid("the cursor does not belong to this listing")
    return Span(f"({prefix}{max(last, newest)}", f"({prefix}{oldest}")


async def _load(store: Store, tenant: str, entry: str) -> FoundOperation | Damaged | None:
    _, _, key, intent = entry.split("\0")
    keys = store.intent(tenant, intent)
    stored = await unless_damaged(intent, store.read(keys.partition, records.operation(keys, key)))
    if isinstance(stored, Damaged):
        return stored
    return (
        FoundOperation(**ledger.entry_fields(key, stored.record.deciding), intent=intent) if stored else None
    )
