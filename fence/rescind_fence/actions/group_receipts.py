"""Accounts of many intents, counted a page at a time: what a stop would touch, and what a group's did."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from rescind_fence import limits, scopes
from rescind_fence.actions import current_state
from rescind_fence.actions import groups as actions
from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Invalid, NotFound
from rescind_fence.model import receipts as model
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import State
from rescind_fence.records import fences, groups, intents, tasks
from rescind_fence.records import receipts as records
from rescind_fence.records.ledger import CLEANUP_EPOCH, FOR_A_PERSON, UNSETTLED, Bucket
from rescind_fence.records.receipts import Tally
from rescind_fence.records.runs import RunState
from rescind_fence.rules import receipts as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, each, index, queries, together
from rescind_fence.transactions.tombstones import unless_archived
from rescind_fence.wire import Page

T = TypeVar("T")

_PAGE = 200
_CLEAN = (model.Outcome.CANCELLED_BEFORE_EXECUTION, model.Outcome.SUPERSEDED)


@serves(model.PreviewIntent)
async def preview_intent(store: Store, ctx: RequestContext, request: model.PreviewIntent) -> model.Impact:
    return await _impact(store, store.intent(ctx.tenant, request.intent), request.scope)


@serves(model.PreviewGroup)
async def preview_group(store: Store, ctx: RequestContext, request: model.PreviewGroup) -> Page[model.Impact]:
    members, cursor = await _members(store, ctx.tenant, request.selector.key, request.cursor)
    impacts, damaged = await _read_each(members, lambda keys: _impact(store, keys, scopes.ROOT))
    return Page([sum(impacts, model.Impact(damaged=len(damaged)))], cursor)


@serves(model.ListMembers)
async def member_ids(store: Store, ctx: RequestContext, request: model.ListMembers) -> Page[str]:
    members, cursor = await _members(store, ctx.tenant, request.selector.key, request.cursor)
    return Page([keys.id for keys in members], cursor)


@serves(model.ReadGroupReceipt)
async def group_receipt(
    store: Store, ctx: RequestContext, request: model.ReadGroupReceipt
) -> model.GroupReceiptPart:
    tenant, group = ctx.tenant, request.selector.key
    fence = await store.read(store.home, groups.original(tenant, group))
    if fence is None or fence.last_stop is None:
        raise NotFound(f"{request.selector} has never been cancelled or paused, so it has no receipt")
    if request.cursor is None:
        await actions.enforce(store, tenant, fence)
    members, cursor = await _members(store, tenant, group, request.cursor)
    found, damaged = await _read_each(members, lambda keys: _account(store, keys, group))
    # Last of all, so that a member that is archived between two pages is not missed.
    gone = partial(groups.archived, tenant=tenant, group=group, generation=fence.last_stop.generation)
    archived = await store.read_all(gone) if cursor is None else []
    # What had already ended for its own reasons is not this stop's doing, unless it is still in doubt.
    accounts = [
        (id, cause, t)
        for id, cause, t in found
        if cause.group == group or t.count(*UNSETTLED, Bucket.NOT_FOUND) or t.incomplete or t.observed
    ]
    outcomes = {id: rules.outcome(cause, tally) for id, cause, tally in accounts}
    buckets = sum((Counter(tally.operations) for _, _, tally in accounts), Counter[Bucket]())
    runs = sum((Counter(tally.runs) for _, _, tally in accounts), Counter[RunState]())
    lost = any(tally.incomplete for _, _, tally in accounts)
    unfenced = sorted({name for _, _, tally in accounts for name in tally.unfenced})[: limits.LISTED]
    return model.GroupReceiptPart(
        cause=fence.last_stop,
        already_ended=len(found) - len(accounts),
        outcomes=dict(Counter(outcomes.values())),
        counts={state: sum(n for bucket, n in buckets.items() if bucket.state is state) for state in State},
        unsettled=sum(buckets[bucket] for bucket in (*UNSETTLED, Bucket.FAILED)) + len(damaged),
        needs_person=sum(buckets[bucket] for bucket in FOR_A_PERSON) + len(damaged),
        runs=rules.run_counts(runs),
        dropped_tasks=sum(tally.dropped_tasks for _, _, tally in accounts),
        cleanups=sum((tally.cleanups for _, _, tally in accounts), CleanupCounts()),
        notable=[(id, outcome) for id, outcome in outcomes.items() if outcome not in _CLEAN],
        cursor=cursor,
        incomplete=lost or bool(unfenced or damaged),
        archived=sum(archived),
        failed=buckets[Bucket.FAILED],
        unfenced=tuple(unfenced),
        nothing_lost=not lost,
        damaged=tuple(damaged[: limits.LISTED]),
        observed=sum(tally.observed for _, _, tally in accounts),
    )


async def _read_each(
    members: list[IntentKeys], read: Callable[[IntentKeys], Awaitable[T | None]]
) -> tuple[list[T], list[str]]:
    """What was found, and the ids of the members that are damaged."""
    results = await asyncio.gather(*(unless_damaged(k.id, unless_archived(k, read(k))) for k in members))
    found = [result for result in results if result is not None and not isinstance(result, Damaged)]
    return found, [result.name for result in results if isinstance(result, Damaged)]


async def _impact(store: Store, keys: IntentKeys, scope: str) -> model.Impact:
    query = together(intents.state(keys, scope), records.tally_at(keys, scope, CLEANUP_EPOCH))
    state, tally = await current_state.read(store, keys, query)
    if state.head is None:
        raise intents.missing(keys)
    # A stop of an idle conversation keeps later messages out.
    ended = fences.ended([f for f in state.fences if not (f.hold and f.hold.idle)])
    queued = await store.read(keys.partition, tasks.count(keys, tasks.still_wanted(state.fences, scope)))
    return model.Impact(
        intents=int(not ended),
        already_ended=int(ended),
        runs=0 if ended else tally.runs[RunState.RUNNING] + tally.runs[RunState.BLOCKED],
        queued_tasks=queued,
        observed=int(
            state.head.current.observe_only or (tally.observed and tally.runs[RunState.RUNNING] > 0)
        ),
        unsettled_operations=tally.count(*UNSETTLED),
        committed_operations=tally.count(*(bucket for bucket in Bucket if bucket.state is State.COMMITTED)),
    )


async def _account(store: Store, keys: IntentKeys, group: str) -> tuple[str, Revocation, Tally] | None:
    """None for an intent that was created after the stop."""
    joined, _ = await current_state.read_with_groups(store, keys, each([]))
    epoch = next((membership.epoch for membership in joined if membership.group == group), 0)
    if (cause := await store.read(keys.partition, intents.revocation(keys, epoch))) is None:
        return None
    return keys.id, cause, await store.read(keys.partition, records.tally(keys, cause))


async def _members(
    store: Store, tenant: str, group: str, cursor: str | None
) -> tuple[list[IntentKeys], str | None]:
    """A page of members, partition after partition."""
    start, _, after = (cursor or "0.").partition(".")
    if not (start.isascii() and start.isdecimal() and len(start) < 5):
        raise Invalid("the cursor does not belong to this listing")
    members: list[IntentKeys] = []
    for partition in store.partitions[int(start) :]:
        spans, room = index.resume([groups.members(group)], after or None), _PAGE - len(members)
        entries = await store.read(partition, queries.members(partition.intents(tenant), spans, room))
        members += (store.intent(tenant, entry.rpartition("\0")[2]) for entry in entries)
        if len(entries) == room:
            return members, f"{partition.number}.{index.cursor(entries[-1])}"
        after = ""
    return members, None
