"""Accounts of many intents, counted a page at a time: what a stop would touch, and what a group's did."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from rescind_fence import limits, scopes
from rescind_fence.actions import current_state, group_summaries
from rescind_fence.actions import groups as actions
from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, Invalid, NotFound
from rescind_fence.model import receipts as model
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.groups import TENANT, GroupFence, Selector, latest_stop
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.records import fences, groups, intents, tasks
from rescind_fence.records import group_summaries as summary_records
from rescind_fence.records import receipts as records
from rescind_fence.records.ledger import CLEANUP_EPOCH, UNSETTLED, Bucket
from rescind_fence.records.runs import RunState
from rescind_fence.rules import group_summaries as summary_rules
from rescind_fence.rules import receipts as rules
from rescind_fence.rules.group_summaries import Reading, Standing, Summary
from rescind_fence.rules.groups import Account
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    PartitionKeys,
    RequestContext,
    Txn,
    each,
    index,
    queries,
    together,
)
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
    # The group's and the tenant's.
    fences: list[GroupFence | None]

    @property
    def name(self) -> str:
        return summary_rules.stop_name(self.latest)


class _Member(NamedTuple):
    keys: IntentKeys
    # Its id alone, for an intent that was created after the stop.
    account: Account | str
    # As they were before the account was read.
    revision: str | None
    summaries: list[str]


class _Page(NamedTuple):
    # The members that were read, and those that were counted by their summaries.
    found: list[Account | str]
    damaged: list[str]
    counted: Counter[Summary]
    cursor: str | None

    def standing(self, *wanted: Standing) -> int:
        return sum(n for summary, n in self.counted.items() if summary.standing in wanted)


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
    page = await _page(store, tenant, group, stops, request.cursor, _PAGE)
    found, damaged, counted, cursor = page
    # Last of all, so that a member that is archived between two pages is not missed.
    archived = await _archived(store, tenant, group, stops) if cursor is None else 0
    covered = [account for account in found if isinstance(account, Account)]
    ours = group, stop.group
    accounts = [account for account in covered if account.cause.group in ours or account.eventful]
    lines = [account.line(resumed=stops.resumed) for account in accounts]
    tallies = [account.tally for account in accounts]
    buckets = sum((Counter(tally.operations) for tally in tallies), Counter[Bucket]())
    runs = sum((Counter(account.runs(stop)) for account in accounts), Counter[RunState]())
    runs[RunState.ENDED] += sum(summary.stopped_runs * n for summary, n in counted.items())
    dropped = sum(summary.dropped_tasks * n for summary, n in counted.items())
    dropped += sum(one.tally.dropped_tasks for one in accounts if not one.ended_before(stop))
    clean = {
        model.Outcome.CANCELLED_BEFORE_EXECUTION: page.standing(Standing.STOPPED, Standing.STOPPED_EARLIER)
    }
    lost = any(tally.incomplete for tally in tallies)
    unfenced = sorted({name for tally in tallies for name in tally.unfenced})[: limits.LISTED]
    return model.GroupReceiptPart(
        cause=stop,
        already_ended=len(covered) - len(accounts) + page.standing(Standing.ALREADY_ENDED),
        outcomes=dict(Counter(line.outcome for line in lines) + Counter(clean)),
        counts={state: sum(line.counts[state] for line in lines) for state in State},
        unsettled=sum(buckets[bucket] for bucket in (*UNSETTLED, Bucket.FAILED)) + len(damaged),
        needs_person=sum(line.needs_person for line in lines) + len(damaged),
        runs=rules.run_counts(runs),
        dropped_tasks=dropped,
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
        ended_earlier=sum(one.ended_before(stop) for one in accounts)
        + page.standing(Standing.STOPPED_EARLIER),
        created_since=len(found) - len(covered) + page.standing(Standing.CREATED_SINCE),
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
    left, only_notable = _PAGE, request.notable or request.outcome not in (None, *model.CLEAN)
    while room := min(request.limit - len(items), left):
        page = await (_page if only_notable else _whole_page)(store, tenant, group, stops, cursor, room)
        found, unread, counted, cursor = page
        lines = [account.line(resumed=stops.resumed) for account in found if isinstance(account, Account)]
        items += (
            n for n in lines if request.outcome in (None, n.outcome) and (n.notable or not request.notable)
        )
        damaged += unread
        any_covered |= bool(lines or unread or counted.total() > page.standing(Standing.CREATED_SINCE))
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
    own, above = both = await store.read(
        store.home, each([groups.original(tenant, key) for key in (selector.key, TENANT)])
    )
    if (stop := latest_stop(own, above)) is None:
        raise model.no_receipt(selector)
    if enforce:
        await asyncio.gather(*(actions.enforce(store, tenant, fence) for fence in (own, above) if fence))
    stopped = own if stop.group else above
    resumed = stop.kind is StopKind.PAUSED and not (stopped and stopped.paused)
    return _Stops(latest_stop(own), stop, resumed, both)


async def _page(
    store: Store, tenant: str, group: str, stops: _Stops, cursor: str | None, limit: int
) -> _Page:
    """Reads up to `limit` members that have no summary, and gives one to each that may have it."""
    stop = stops.latest
    history = await unless_damaged(
        group, store.read(store.home, groups.history(tenant, stop.group or TENANT))
    )
    shown = [] if isinstance(history, Damaged) else history
    own, above = (summary_rules.uncancelled_since(fence, shown, stop) for fence in stops.fences)
    members = await group_summaries.page(store, tenant, Reading(group, stop, (own, above)), cursor, limit)
    found, damaged = await _read_each(members.to_read, lambda keys: _member(store, keys, stop))
    txns = defaultdict[PartitionKeys, Txn](Txn)
    for keys, account, revision, seen in found:
        era = members.eras[keys.partition]
        if era is not None and (made := summary_rules.summary_of(account, group, stop)):
            txns[keys.partition].require(intents.at_revision(keys, revision))
            txns[keys.partition].include(summary_rules.save(keys, seen, era, group, stop, made))
    await asyncio.gather(*(group_summaries.write(store, *each) for each in txns.items()))
    return _Page([member.account for member in found], damaged, members.counted, members.cursor)


async def _whole_page(
    store: Store, tenant: str, group: str, stops: _Stops, cursor: str | None, limit: int
) -> _Page:
    members, cursor = await _members(store, tenant, group, cursor, limit)
    found, damaged = await _read_each(members, lambda keys: _member(store, keys, stops.latest))
    return _Page([member.account for member in found], damaged, Counter(), cursor)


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


async def _member(store: Store, keys: IntentKeys, stop: Revocation) -> _Member:
    query = together(fences.along(keys, scopes.ROOT), intents.revision(keys), summary_records.of(keys))
    joined, (root, revision, seen) = await current_state.read_with_groups(store, keys, query)
    epoch = next((membership.epoch for membership in joined if membership.group == stop.group), 0)
    if (cause := await store.read(keys.partition, intents.revocation(keys, epoch))) is None:
        return _Member(keys, keys.id, revision, seen)
    tally = await store.read(keys.partition, records.tally(keys, cause))
    return _Member(keys, Account(keys.id, cause, tally, root), revision, seen)


async def _members(
    store: Store, tenant: str, group: str, cursor: str | None, limit: int = _PAGE
) -> tuple[list[IntentKeys], str | None]:
    """A page of members, partition after partition."""
    start, after = group_summaries.place(cursor, group)
    members: list[IntentKeys] = []
    for partition in store.partitions[start:]:
        spans, room = [index.past(groups.member_prefix(group), after)], limit - len(members)
        entries = await store.read(partition, queries.members(partition.intents(tenant), spans, room))
        members += (store.intent(tenant, index.name_in(entry)) for entry in entries)
        if len(entries) == room:
            return members, f"{partition.number}.{index.cursor(entries[-1])}"
        after = ""
    return members, None
