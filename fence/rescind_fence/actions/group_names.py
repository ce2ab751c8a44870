"""Listing a tenant's groups, and checking the spelling of a group, an effect or a label.

Groups have no index of their own. Their names are read from the index of members, skipping from one group to
the next, so the cost follows the number of names and not the size of the groups.
"""

import asyncio
import difflib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import chain

from rescind_fence import limits
from rescind_fence.actions import groups as actions
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Invalid
from rescind_fence.model.groups import (
    CheckName,
    GroupEntry,
    GroupFence,
    Kind,
    ListGroups,
    NameCheck,
    Selector,
)
from rescind_fence.model.operations import State
from rescind_fence.records import groups as records
from rescind_fence.records import labels, operations
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, Query, RequestContext, each, index, queries, together
from rescind_fence.wire import Page

# A step reads this many members from each partition, and finds at least one name.
_STEP = 16
_STEPS = _PAGE = 100
# A name is compared with about this many from each place where a similar one is likely.
_COMPARED = 32
_SUGGESTED = 3
_UNUSED = {
    Kind.GROUP: "No intent is in",
    Kind.EFFECT: "None of the latest operations has",
    Kind.LABEL: "No run of the last day is on record with",
}


@serves(ListGroups)
async def page(store: Store, ctx: RequestContext, request: ListGroups) -> Page[GroupEntry]:
    prefix, words = request.prefix or "", (request.text or "").casefold().split()
    after = "" if request.cursor is None else index.from_cursor(request.cursor)
    if request.cursor is not None and not (after and after.startswith(prefix)):
        raise Invalid("the cursor does not belong to this listing")
    limit = min(request.limit, _PAGE)
    names, last = await _names(store, ctx.tenant, prefix, limit, after, words)
    taken = limits.fit(await _entries(store, ctx.tenant, names))
    last = names[len(taken) - 1] if len(taken) < len(names) else last
    return page_of(taken, last and index.cursor(last))


async def _names(
    store: Store, tenant: str, prefix: str, limit: int, after: str = "", words: Iterable[str] = ()
) -> tuple[list[str], str | None]:
    """Up to `limit` names, and the name to go on after if there may be more."""
    names: list[str] = []
    for _ in range(_STEPS + 1):
        start = f"{after}\1" if after else prefix
        found = await store.read_all(partial(records.named_members, tenant=tenant, start=start, limit=_STEP))
        # Past this name, some partition has more than was read.
        horizon = min((some[-1] for some in found if len(some) == _STEP), default=None)
        seen = sorted({name for name in chain(*found) if horizon is None or name <= horizon})
        names += (n for n in seen if n.startswith(prefix) and all(word in n.casefold() for word in words))
        if len(names) > limit:
            return names[:limit], names[limit - 1]
        if horizon is None or not horizon.startswith(prefix):
            return names, None
        after = horizon
    return names, after


async def _entries(store: Store, tenant: str, names: list[str]) -> list[GroupEntry | Damaged]:
    def sizes_and_copies(partition: PartitionKeys) -> Query[tuple[list[int], list[int]]]:
        sizes = each([records.count(partition, tenant, records.members(name)) for name in names])
        return together(sizes, each([records.copied(partition, tenant, name) for name in names]))

    async def entry(position: int, name: str) -> GroupEntry:
        fence = await store.read(store.home, records.original(tenant, name))
        if fence and any(copies[position] < fence.generation for _, copies in found):
            await actions.enforce(store, tenant, fence)
        size = sum(sizes[position] for sizes, _ in found)
        return GroupEntry(name, size, fence or GroupFence(Selector(Kind.GROUP, name)))

    found = await store.read_all(sizes_and_copies) if names else []
    return await asyncio.gather(*(unless_damaged(name, entry(n, name)) for n, name in enumerate(names)))


@serves(CheckName)
async def check_name(store: Store, ctx: RequestContext, request: CheckName) -> NameCheck:
    selector = request.selector
    name, known = selector.name, await _KNOWN[selector.kind](store, ctx.tenant, selector.name)
    if name in known:
        return NameCheck(True, [], "")
    plain = {other.strip().casefold(): other for other in sorted(known)}
    close = difflib.get_close_matches(name.strip().casefold(), plain, _SUGGESTED, 0.7)
    similar = [plain[each] for each in close]
    sentences = [f"{_UNUSED[selector.kind]} {selector}."]
    if name != name.strip():
        sentences.append("That name starts or ends with a space.")
    sentences.append(f"Did you mean {' or '.join(map(repr, similar))}?" if similar else "Check its spelling.")
    return NameCheck(False, similar, " ".join(sentences))


async def _groups_near(store: Store, tenant: str, name: str) -> set[str]:
    if any(await store.read_all(partial(records.count, tenant=tenant, span=records.members(name)))):
        return {name}
    bare = name.strip()
    prefixes = {bare, bare.lower(), bare[:-2], bare[: len(bare) // 2], ""}
    found = await asyncio.gather(*(_names(store, tenant, prefix, _COMPARED) for prefix in prefixes))
    return {other for names, _ in found for other in names}


async def _effects_near(store: Store, tenant: str, _: str) -> set[str]:
    spans = [index.starting(operations.listing_prefix(state)) for state in State]
    found = await store.read_all(
        lambda p: each([queries.members(p.intents(tenant), [span], _COMPARED) for span in spans])
    )
    return {entry.split("\0")[2] for states in found for entry in chain(*states)}


async def _labels_near(store: Store, tenant: str, name: str) -> set[str]:
    if any(await store.read_all(partial(labels.seen, tenant=tenant, label=name, now=store.now()))):
        return {name}
    return set(chain(*await store.read_all(partial(labels.latest, tenant=tenant, limit=_COMPARED))))


_KNOWN: dict[Kind, Callable[[Store, str, str], Awaitable[set[str]]]] = {
    Kind.GROUP: _groups_near,
    Kind.EFFECT: _effects_near,
    Kind.LABEL: _labels_near,
}
