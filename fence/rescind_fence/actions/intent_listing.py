"""Listing and searching a tenant's intents. A call looks through a bounded number, and bounded bytes."""

from bisect import bisect_right
from functools import partial
from itertools import chain

from msgspec.structs import asdict

from rescind_fence import limits
from rescind_fence.actions import intent_needs, intent_status, paging
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.intent_search import Search
from rescind_fence.actions.registry import serves
from rescind_fence.model.intent_reads import ListedIntent, ListIntents, NeedKind
from rescind_fence.records import intent_marks
from rescind_fence.records import intents as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext, index, queries, tombstones
from rescind_fence.wire import Page

# How many one call looks through. Text and groups are matched on one field, and a status takes several reads.
_SCAN = 2048
_SCAN_FOR_STATUS = 512
# One intent may have many entries in the listings of what waits.
_FEWEST = 32
# What comes before the id in the cursor of a listing by id.
_BY_ID = intent_marks.STUCK.low[1:]


@serves(ListIntents)
async def page(store: Store, ctx: RequestContext, request: ListIntents) -> Page[ListedIntent]:
    """Newest first, or by id for `needs_person`. A filtered page may be empty and still have a cursor."""
    tenant = ctx.tenant
    kinds = {request.need} if request.need else set(NeedKind) if request.needs_person else set()
    reach = request.limit + 1
    search = Search(store, tenant, request) if request.group or request.text else None
    if request.status or search:
        reach = max((_SCAN_FOR_STATUS if request.status else _SCAN) // len(store.partitions), 2)
    doubts: dict[str, list[str]] = {}
    if kinds:
        index.resume([intent_marks.STUCK], request.cursor)
        after = index.name_in(index.from_cursor(request.cursor or ""))
        doubts, last_id = await intent_needs.candidates(store, tenant, kinds, after, max(reach, _FEWEST))
        candidates, horizon = [_BY_ID + id for id in doubts], None if last_id is None else _BY_ID + last_id
    else:
        spans = index.resume([records.LISTED], request.cursor)
        listed = await store.read_all(lambda p: queries.members(p.intents(tenant), spans, reach))
        # Past this entry, some partition has more than was read.
        horizon = min((entries[-1] for entries in listed if len(entries) == reach), default=None)
        if horizon is not None:
            listed = [entries[: bisect_right(entries, horizon)] for entries in listed]
        candidates = sorted(await search.without_misfits(listed) if search else chain(*listed))
    if search:
        candidates, stopped_at = await search.fitting(candidates)
        horizon = stopped_at or horizon

    wanted = candidates if request.status else candidates[: request.limit]
    found = await paging.leading(wanted, partial(_intent, store, tenant, kinds, doubts))
    looked = wanted[: len(found)]
    matching = [
        (entry, intent)
        for entry, intent in zip(looked, found, strict=True)
        if intent and (isinstance(intent, Damaged) or request.status in (None, intent.status))
    ]
    items = limits.fit(intent for _, intent in matching[: request.limit])
    last = looked[-1] if len(looked) < len(candidates) else horizon
    return page_of(items, index.cursor_after(matching, len(items)) or (last and index.cursor(last)))


async def _intent(
    store: Store, tenant: str, kinds: set[NeedKind], doubts: dict[str, list[str]], entry: str
) -> ListedIntent | Damaged | None:
    keys = store.intent(tenant, index.name_in(entry))

    async def read() -> ListedIntent | None:
        intent = await intent_status.intent(store, keys)
        if not kinds:
            return ListedIntent(**asdict(intent))
        needs = await intent_needs.needs(store, keys, intent, kinds, doubts[keys.id])
        return ListedIntent(**asdict(intent), needs_person=needs) if needs else None

    return await unless_damaged(keys.id, tombstones.unless_archived(keys, read()))
