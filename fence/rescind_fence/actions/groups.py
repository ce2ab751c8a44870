"""Changing and showing fences above the intent."""

import asyncio
from functools import partial

from rescind_fence import limits
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.model.groups import (
    ChangeGroup,
    GetGroup,
    GroupFence,
    GroupStatus,
    Kind,
    ListPaused,
    Selector,
)
from rescind_fence.records import groups as records
from rescind_fence.records import recovery
from rescind_fence.rules import groups as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, RequestContext, Txn, codec, index, together
from rescind_fence.transactions.steps import Announce, Span
from rescind_fence.wire import Page

_PAGE = 100


@serves(ChangeGroup)
async def change(store: Store, ctx: RequestContext, request: ChangeGroup) -> GroupFence:
    """Returns once every partition has it. The cost does not depend on how many intents that fences."""
    fence = await decide(store, ctx, request)
    await spread(store, ctx.tenant, fence)
    return fence


async def decide(store: Store, ctx: RequestContext, request: ChangeGroup) -> GroupFence:
    """The home partition's part. The reconciler spreads it, if the caller does not."""
    home = store.home
    query = together(records.original(ctx.tenant, request.selector.key), recovery.floor(home))
    return await store.transact(home, query, partial(rules.change, home, ctx, request), ctx, once=GroupFence)


async def spread(store: Store, tenant: str, fence: GroupFence) -> None:
    """Put a change in force everywhere, and then say so."""
    key, home = fence.selector.key, store.home
    await enforce(store, tenant, fence)
    # A newer change has a job of its own under the same name, which must stay.
    done = Txn(
        [records.at_generation(tenant, key, fence.generation)],
        [records.copying(tenant, key).finish(home.jobs)],
    )
    stop = fence.last_stop if fence.selector.has_members else None
    news = Txn(writes=[Announce(home.outbox, tenant, codec.dump(stop))] if stop else [])
    await asyncio.gather(store.commit(home, news), store.commit(home, done))


async def enforce(store: Store, tenant: str, fence: GroupFence) -> None:
    """Make any copies that are missing. Readers do too, so that none shows a fence that is not in force."""
    if fence.generation:
        await asyncio.gather(
            *(store.commit(p, records.copy(p, tenant, fence, store.now())) for p in store.partitions)
        )


async def in_force(store: Store, tenant: str, selector: Selector) -> GroupFence:
    fence = await store.read(store.home, records.original(tenant, selector.key)) or GroupFence(selector)
    await enforce(store, tenant, fence)
    return fence


@serves(GetGroup)
async def get(store: Store, ctx: RequestContext, request: GetGroup) -> GroupStatus:
    tenant, selector = ctx.tenant, request.selector
    fence = await in_force(store, tenant, selector)
    above = await in_force(store, tenant, Selector(Kind.TENANT)) if selector.kind is Kind.GROUP else None
    history = await store.read(store.home, records.history(tenant, selector.key))
    counts = await asyncio.gather(
        *(_progress(store, partition, tenant, fence) for partition in store.partitions)
    )
    return GroupStatus(
        fence, sum(total for total, _ in counts), sum(reached for _, reached in counts), history, above
    )


@serves(ListPaused)
async def paused(store: Store, ctx: RequestContext, request: ListPaused) -> Page[GroupFence]:
    tenant = ctx.tenant
    rows = await store.read(store.home, records.paused(tenant, request.cursor, _PAGE + 1))

    async def load(key: str) -> GroupFence | Damaged | None:
        name = key.replace("\1", " ").strip()
        return await unless_damaged(name, store.read(store.home, records.original(tenant, key)))

    taken = limits.fit(await asyncio.gather(*(load(key) for _, key in rows[:_PAGE])))
    page: Page[GroupFence] = page_of(taken, index.cursor_after(rows, len(taken)), lambda fence: fence.paused)
    await asyncio.gather(*(enforce(store, tenant, fence) for fence in page))
    return page


async def _progress(
    store: Store, partition: PartitionKeys, tenant: str, fence: GroupFence
) -> tuple[int, int]:
    group, stop = fence.selector.key, fence.last_stop
    everyone = records.members(group)
    query = together(records.count(partition, tenant, everyone), records.walked(partition, tenant, group))
    total, (generation, entry) = await store.read(partition, query)
    if stop is None or generation < stop.generation:
        return total, 0
    if not entry:
        return total, total
    return total, await store.read(
        partition, records.count(partition, tenant, Span(everyone.low, f"[{entry}"))
    )
