"""Listing and searching a tenant's intents. A call looks through a bounded number, and bounded bytes."""

import heapq
from functools import partial

from rescind_fence import limits
from rescind_fence.actions import intent_status, paging
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.model.intent_reads import ListIntents
from rescind_fence.model.intents import Intent, Status
from rescind_fence.records import intent_marks
from rescind_fence.records import intents as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext, index, queries, tombstones
from rescind_fence.wire import Page

# How many one call looks through. Text and groups are matched on one field, and a status takes several reads.
_SCAN = 1024
_SCAN_FOR_STATUS = 512
_STUCK = (Status.BLOCKED, Status.BLOCKED_BY_POLICY)


@serves(ListIntents)
async def page(store: Store, ctx: RequestContext, request: ListIntents) -> Page[Intent]:
    """Newest first, or by id for `needs_person`. A filtered page may be empty and still have a cursor."""
    tenant = ctx.tenant
    spans = index.resume([intent_marks.STUCK if request.needs_person else records.LISTED], request.cursor)
    reach = request.limit + 1
    if request.status or request.group or request.text:
        reach = max((_SCAN_FOR_STATUS if request.status else _SCAN) // len(store.partitions), 2)
    listed = await store.read_all(lambda p: queries.members(p.intents(tenant), spans, reach))
    # Past this entry, some partition has more than was read.
    horizon = min((entries[-1] for entries in listed if len(entries) == reach), default=None)
    candidates = [entry for entry in heapq.merge(*listed) if horizon is None or entry <= horizon]
    if request.group or request.text:
        heads = await paging.leading(candidates, partial(_head, store, tenant))
        horizon = candidates[len(heads) - 1] if len(heads) < len(candidates) else horizon
        sifted = zip(candidates, heads, strict=False)
        candidates = [entry for entry, head in sifted if head and _head_fits(_id(entry), head, request)]

    wanted = candidates if request.status else candidates[: request.limit]
    found = await paging.leading(wanted, partial(_intent, store, tenant))
    looked = wanted[: len(found)]
    matching = [
        (entry, intent)
        for entry, intent in zip(looked, found, strict=True)
        if intent and _status_fits(intent, request)
    ]
    items = limits.fit(intent for _, intent in matching[: request.limit])
    last = looked[-1] if len(looked) < len(candidates) else horizon
    return page_of(items, index.cursor_after(matching, len(items)) or (last and index.cursor(last)))


async def _head(store: Store, tenant: str, entry: str) -> records.Head | Damaged | None:
    keys = store.intent(tenant, _id(entry))
    return await unless_damaged(keys.id, store.read(keys.partition, records.head(keys)))


async def _intent(store: Store, tenant: str, entry: str) -> Intent | Damaged | None:
    keys = store.intent(tenant, _id(entry))
    return await unless_damaged(keys.id, tombstones.unless_archived(keys, intent_status.intent(store, keys)))


def _status_fits(intent: Intent | Damaged, request: ListIntents) -> bool:
    if isinstance(intent, Damaged):
        return True
    return request.status in (None, intent.status) and (intent.status in _STUCK or not request.needs_person)


def _head_fits(id: str, head: records.Head | Damaged, request: ListIntents) -> bool:
    if isinstance(head, Damaged):
        return True
    version, words = head.current, (request.text or "").casefold().split()
    text = "\n".join((id, version.objective, *version.groups)).casefold()
    return request.group in (None, *version.groups) and all(word in text for word in words)


def _id(entry: str) -> str:
    return entry.rpartition("\0")[2]
