"""Accounts of many intents, counted a page at a time: what a stop would touch, and what a group's did."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from rescind_fence import limits, scopes
from rescind_fence.actions import current_state
from rescind_fence.actions import groups as actions
from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, Invalid, NotFound
from rescind_fence.model import receipts as model
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.groups import TENANT, Selector, latest_stop
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.records import fences, groups, intents, tasks
from rescind_fence.records import receipts as records
from rescind_fence.records.ledger import CLEANUP_EPOCH, UNSETTLED, Bucket
from rescind_fence.records.runs import RunState
from rescind_fence.rules import receipts as rules
from rescind_fence.rules.groups import Account
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, each, index, queries, together
from rescind_fence.transactions.tombstones import unless_archived
from rescind_fence.wire import Page

T = TypeVar("T")

_PAGE = 200
_TRIES = 3


class _Stops(NamedTuple):
    """A group's own latest stop, and the latest to cover it, which may be the tenant's."""

    own: Revocation | None
    latest: Revocation
    # The latter is a pause that has been lifted.
    resumed: bool

    @property
    def name(self) -> str:
        return f"{'g' if self.latest.group else 't'}{self.latest.generation}"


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
    return await _under_one_stop(store, ctx.tenant, request, partial(_part, store, ctx.tenant, request))


async def _part(
    store: Store, tenant: str, request: model.ReadGroupReceipt, stops: _Stops
) -> model.GroupReceiptPart:
    group, stop = request.selector.key, stops.latest
    members, cursor = await _members(store, tenant, group, request.cursor)
    found, damaged = await _read_each(members, lambda keys: _account(store, keys, stop))
    # Last of all, so that a member that is archived between two pages is not missed.
    archived = await _archived(store, tenant, group, stops) if cursor is None else 0
    covered = [account for account in found if isinstance(account, Account)]
    ours = group, stop.group
    accounts = [account for account in covered if account.cause.group in ours or account.eventful]
    lines = [account.line(resumed=stops.resumed) for account in accounts]
    tallies = [account.tally for account in accounts]
    buckets = sum((Counter(tally.operations) for tally in tallies), Counter[Bucket]())
    runs = sum((Counter(account.runs(stop)) for account in accounts), Counter[RunState]())
    lost = any(tally.incomplete for tally in tallies)
    unfenced = sorted({name for tally in tallies for name in tally.unfenced})[: limits.LISTED]
    return model.GroupReceiptPart(
        cause=stop,
        already_ended=len(covered) - len(accounts),
        outcomes=dict(Counter(line.outcome for line in lines)),
        counts={state: sum(line.counts[state] for line in lines) for state in State},
        unsettled=sum(buckets[bucket] for bucket in (*UNSETTLED, Bucket.FAILED)) + len(damaged),
        needs_person=sum(line.needs_person for line in lines) + len(damaged),
        runs=rules.run_counts(runs),
        dropped_tasks=sum(one.tally.dropped_tasks for one in accounts if not one.ended_before(stop)),
        cleanups=sum((tally.cleanups for tally in tallies), CleanupCounts()),
        notable=[(line.intent, line.outcome) for line in lines if line.notable],
        cursor=cursor,
        incomplete=lost or bool(unfenced or damaged),
        archived=archived,
        failed=buckets[Bucket.FAILED],
        unfenced=tuple(unfenced),
        nothing_lost=not lost,
        damaged=tuple(damaged[: limits.LISTED]),
        observed=sum(tally.observed for tally in tallies),
        ended_earlier=sum(account.ended_before(stop) for account in accounts),
        created_since=len(found) - len(covered),
        reopened_since=sum(account.reopened for account in covered),
        resumed_since=stops.resumed,
    )


@serves(model.ListOutcomes)
async def outcomes(store: Store, ctx: RequestContext, request: model.ListOutcomes) -> model.OutcomePage:
    return await _under_one_stop(store, ctx.tenant, request, partial(_lines, store, ctx.tenant, request))


async def _lines(store: Store, tenant: str, request: model.ListOutcomes, stops: _Stops) -> model.OutcomePage:
    group = request.selector.key
    any_covered, cursor = _resume(request.cursor, stops) if request.cursor is not None else (False, None)
    items: list[model.MemberOutcome] = []
    damaged: list[str] = []
    left = _PAGE
    while room := min(request.limit - len(items), left):
        members, cursor = await _members(store, tenant, group, cursor, room)
        found, unread = await _read_each(members, lambda keys: _account(store, keys, stops.latest))
        lines = [account.line(resumed=stops.resumed) for account in found if isinstance(account, Account)]
        items += (
            n for n in lines if request.outcome in (None, n.outcome) and (n.notable or not request.notable)
        )
        damaged += unread
        any_covered |= bool(lines or unread)
        left = left - room if cursor else 0
    archived = await _archived(store, tenant, group, stops)
    # An empty list would read as "no intent acted".
    if not (cursor or any_covered or archived):
        if stops.own is None:
            raise model.no_receipt(request.selector, stops.latest, resumed=stops.resumed)
        raise NotFound(f"the latest stop found no intent in {request.selector}, so there are no outcomes")
    cursor = cursor and f"{stops.name}.{int(any_covered)}.{cursor}"
    return model.OutcomePage(items, cursor, tuple(damaged), archived)


def _resume(cursor: str, stops: _Stops) -> tuple[bool, str]:
    """Whether the earlier pages had a member that the stop covered, and where the members go on."""
    if not (parts := re.fullmatch(r"([gt][0-9]+)\.([01])\.(.+)", cursor)):
        raise Invalid("the cursor does not belong to this listing")
    if parts[1] != stops.name:
        raise Conflict("the group was stopped again since the first page of its outcomes; start again")
    return parts[2] == "1", parts[3]


async def _under_one_stop(
    store: Store,
    tenant: str,
    request: model.ReadGroupReceipt | model.ListOutcomes,
    read: Callable[[_Stops], Awaitable[T]],
) -> T:
    """A member answers for the newest stop that has reached it, so a page that a stop cut into is redone."""
    stops = await _stops(store, tenant, request.selector, enforce=request.cursor is None)
    for _ in range(_TRIES):
        page = await read(stops)
        if (await _stops(store, tenant, request.selector, enforce=False)).name == stops.name:
            return page
        stops = await _stops(store, tenant, request.selector, enforce=True)
    raise Conflict("the group was stopped again while its receipt was being counted; ask again")


async def _stops(store: Store, tenant: str, selector: Selector, *, enforce: bool) -> _Stops:
    own, above = await store.read(
        store.home, each([groups.original(tenant, key) for key in (selector.key, TENANT)])
    )
    if (stop := latest_stop(own, above)) is None:
        raise model.no_receipt(selector)
    if enforce:
        await asyncio.gather(*(actions.enforce(store, tenant, fence) for fence in (own, above) if fence))
    stopped = own if stop.group else above
    return _Stops(latest_stop(own), stop, stop.kind is StopKind.PAUSED and not (stopped and stopped.paused))


async def _archived(store: Store, tenant: str, group: str, stops: _Stops) -> int:
    return sum(await store.read_all(lambda p: groups.archived(p, tenant, group, stops.own, stops.latest)))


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


async def _account(store: Store, keys: IntentKeys, stop: Revocation) -> Account | str:
    """Its id alone, for an intent that was created after the stop."""
    joined, root = await current_state.read_with_groups(store, keys, fences.along(keys, scopes.ROOT))
    epoch = next((membership.epoch for membership in joined if membership.group == stop.group), 0)
    if (cause := await store.read(keys.partition, intents.revocation(keys, epoch))) is None:
        return keys.id
    return Account(keys.id, cause, await store.read(keys.partition, records.tally(keys, cause)), root)


async def _members(
    store: Store, tenant: str, group: str, cursor: str | None, limit: int = _PAGE
) -> tuple[list[IntentKeys], str | None]:
    """A page of members, partition after partition."""
    start, _, after = (cursor or "0.").partition(".")
    if not (start.isascii() and start.isdecimal() and len(start) < 5):
        raise Invalid("the cursor does not belong to this listing")
    members: list[IntentKeys] = []
    for partition in store.partitions[int(start) :]:
        spans, room = index.resume([groups.members(group)], after or None), limit - len(members)
        entries = await store.read(partition, queries.members(partition.intents(tenant), spans, room))
        members += (store.intent(tenant, entry.rpartition("\0")[2]) for entry in entries)
        if len(entries) == room:
            return members, f"{partition.number}.{index.cursor(entries[-1])}"
        after = ""
    return members, None
