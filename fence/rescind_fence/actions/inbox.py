"""Raising, deciding and reading approvals, questions and proposals."""

import asyncio
import heapq
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits, scopes, timestamps
from rescind_fence.actions import artifact_validity, current_state, endings, paging
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound
from rescind_fence.model import inbox as model
from rescind_fence.model.history import EventKind, Source
from rescind_fence.model.intents import Change, StopKind
from rescind_fence.records import artifacts, cleanups, groups, intents, ledger, operations, turns
from rescind_fence.records import inbox as records
from rescind_fence.rules import authors
from rescind_fence.rules import endings as ending_rules
from rescind_fence.rules import inbox as rules
from rescind_fence.rules import intents as intent_rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    Plan,
    Query,
    RequestContext,
    Stored,
    Txn,
    constant,
    index,
    queries,
    together,
)
from rescind_fence.wire import Page

_PAGE = 100


class _Case(NamedTuple):
    stored: Stored[model.InboxRequest]
    snapshot: records.InboxSnapshot
    # From the scope that the decision may change.
    state: intents.State
    unsettled: int
    # For a report of completion: what has become of its postcondition since.
    unverified: str
    in_conversation: bool
    # For an approval: the operation with its key.
    operation: Stored[ledger.Record] | None


@serves(model.Ask)
async def ask(store: Store, ctx: RequestContext, request: model.Ask) -> model.Raised:
    keys = store.intent(ctx.tenant, request.authority.intent)

    def decide(
        found: tuple[authors.Author, Stored[model.InboxRequest] | None, records.InboxSnapshot], now: int
    ) -> Plan[model.Raised]:
        asker, stored, snapshot = found
        if asker.refusal:
            return Plan(model.Raised(refusal=asker.refusal))
        if stored:
            return Plan(model.Raised(rules.as_it_stands(stored.record, snapshot, now)))
        made = rules.question(ctx, request, now)
        return Plan(model.Raised(made), asker.guarded(rules.file(keys, ctx, made, asker.where.epoch, now)))

    query = together(
        authors.of(keys, ctx, request.authority, request.scope),
        records.item(keys, rules.question_id(request)),
        records.snapshot(keys, request.scope),
    )
    return await current_state.transact(store, keys, query, decide, ctx, essential=False)


@serves(model.Propose)
async def propose(store: Store, ctx: RequestContext, request: model.Propose) -> model.Raised:
    keys = store.intent(ctx.tenant, request.intent)

    def decide(found: tuple[authors.Author, intents.State], now: int) -> Plan[model.Raised]:
        proposer, state = found
        if proposer.refusal:
            return Plan(model.Raised(refusal=proposer.refusal))
        edit = Edit(keys, ctx, Change(keys.id, request.scope, "", request.expected_version), state, now)
        edit.require_version()
        edit.require_not_ended()
        fields: dict[str, Any] = {"id": rules.new_id(ctx.request), "intent": keys.id, "scope": request.scope}
        fields |= {"asked_by": ctx.actor, "at": timestamps.to_date(now), "text": request.text}
        fields["task"] = (request.authority and request.authority.mandate.task) or None
        made = rules.proposal(fields, edit.head.current, request.patch, request.stop)
        txn = proposer.guarded(rules.file(keys, ctx, made, edit.head.epoch, now))
        txn.require(intents.unchanged(keys, state.head))
        return Plan(model.Raised(made), txn, remember=True)

    query = together(
        authors.of(keys, ctx, request.authority, request.scope), intents.state(keys, request.scope)
    )
    return await current_state.transact(store, keys, query, decide, ctx, once=model.Raised, essential=False)


@serves(model.DecideApproval, model.DecideProposal, model.AnswerQuestion)
async def decide(store: Store, ctx: RequestContext, request: rules.Decide) -> model.InboxRequest:
    """A decision that comes too late is filed in the history, and changes nothing."""
    keys = store.intent(ctx.tenant, request.intent)

    async def load() -> _Case:
        seen = await _stored(store, keys, request.id)
        item = seen.record
        scope = item.hold if isinstance(item, model.Approval) and item.hold is not None else item.scope
        query = together(
            _operation(keys, item),
            records.snapshot(keys, item.scope),
            intents.state(keys, scope),
            together(endings.unsettled(keys), turns.conversation(keys)),
        )
        operation, snapshot, state, (unsettled, conversation) = await current_state.read(store, keys, query)
        unverified = ""
        if isinstance(item, model.Proposal) and item.stop is StopKind.COMPLETED:
            view = await store.read(keys.partition, artifacts.view(keys, item.version))
            unverified = await artifact_validity.unverified(store, keys, view, "", view.version.done_when)
        return _Case(seen, snapshot, state, unsettled, unverified, conversation is not None, operation)

    def judge(case: _Case, now: int) -> Plan[model.InboxRequest]:
        item, epoch = rules.as_it_stands(case.stored.record, case.snapshot, now), case.snapshot.head.epoch
        made = rules.decided(ctx, item, request, now)
        found = rules.with_operation(item, case.operation)
        if not rules.decidable(found, request):
            late = rules.event(keys, ctx, now, EventKind.DECIDED_LATE, made, epoch, was=item.state)
            txn = Txn([records.unchanged(keys, item.id, case.stored)], [late])
            return Plan(replace(found, too_late=True), txn, remember=True)
        txn = rules.close(keys, ctx, case.stored, made, EventKind.DECIDED, epoch, now)
        txn.require(*records.as_seen(keys, case.snapshot))
        txn.require(*groups.not_stopped_since(keys, groups.generations(case.state.groups)))
        if isinstance(item, model.Approval) and item.decided_by:
            # Or a yes could be taken back as unused just after it was used.
            txn.require(operations.unchanged(keys, item.key, case.operation))
        txn.include(_consequence(keys, ctx, case, made, now) or Txn())
        return Plan(rules.with_operation(made, case.operation), txn, remember=True)

    return await store.transact(keys.partition, load, judge, ctx, once=model.InboxRequest)


@serves(model.GetInboxRequest)
async def get(store: Store, ctx: RequestContext, request: model.GetInboxRequest) -> model.InboxRequest:
    return await _in_context(store, store.intent(ctx.tenant, request.intent), request.id)


@serves(model.ListInbox)
async def listing(store: Store, ctx: RequestContext, request: model.ListInbox) -> Page[model.InboxRequest]:
    return await _page(store, ctx, request, _in_context)


async def page(store: Store, ctx: RequestContext, request: model.ListInbox) -> Page[model.InboxRequest]:
    """Without their context, for an answer that describes the intent itself."""
    return await _page(store, ctx, request, _current)


async def _page(
    store: Store,
    ctx: RequestContext,
    request: model.ListInbox,
    read: Callable[[Store, IntentKeys, str], Awaitable[model.InboxRequest]],
) -> Page[model.InboxRequest]:
    tenant, reach = ctx.tenant, min(request.limit, _PAGE)
    if request.intent is None:
        spans, places = [records.OPEN], [(p, p.intents(tenant)) for p in store.partitions]
    else:
        keys = store.intent(tenant, request.intent)
        await store.read(keys.partition, intents.existing_head(keys))
        spans = [records.OPEN if request.states == [model.RequestState.OPEN] else records.EVERY]
        places = [(keys.partition, keys.index)]
    spans = index.resume(spans, request.cursor)
    found = await asyncio.gather(
        *(store.read(p, queries.members(key, spans, reach + 1)) for p, key in places)
    )
    rows = [(entry, *entry.split("\0")[2:]) for entry in itertools.islice(heapq.merge(*found), reach + 1)]

    async def load(row: tuple[str, ...]) -> model.InboxRequest | Damaged:
        reading = read(store, store.intent(tenant, row[2]), row[1])
        # Whoever asks about one intent acts on the answer as a whole, as a forecast does.
        return await (reading if request.intent else unless_damaged(row[2], reading))

    taken = limits.fit(await paging.leading(rows[:reach], load))
    return page_of(taken, index.cursor_after(rows, len(taken)), lambda m: m.state in request.states)


def _consequence(
    keys: IntentKeys, ctx: RequestContext, case: _Case, made: model.InboxRequest, now: int
) -> Txn | None:
    """The change to the intent that a decision brings, in the same transaction."""
    if isinstance(made, model.Approval) and made.aftermath:
        # Or a yes could expire during the clean-up's backoff.
        return Txn(writes=cleanups.schedule(keys, made.key, made.effect, made.target, now))
    if isinstance(made, model.Approval) and made.hold is not None:
        if (
            made.state is not model.RequestState.REJECTED
            or case.stored.record.state is not model.RequestState.OPEN
        ):
            return None
        if case.in_conversation and (made.task is None or made.hold == scopes.ROOT):
            # Later turns work in this scope too. The model is told, and so are the calls that were held.
            return None
        reason = f"the approval of {made.key!r} was rejected" + (f": {made.note}" if made.note else "")
        return intent_rules.cancel(
            Edit(keys, ctx, Change(keys.id, made.hold, reason), case.state, now), False
        ).txn
    if not isinstance(made, model.Proposal) or made.state is not model.RequestState.ACCEPTED:
        return None
    edit = Edit(keys, ctx, Change(keys.id, made.scope, made.text, made.version), case.state, now)
    edit.source = Source.PROPOSAL
    if made.patch:
        return intent_rules.amend(edit, made.patch).txn
    if made.stop is StopKind.CANCELLED:
        return intent_rules.cancel(edit, leave_fence=False).txn
    if made.stop is StopKind.PAUSED:
        return intent_rules.pause(edit).txn
    assert made.stop is not None
    if case.unverified:
        raise edit.conflict(
            f"is not shown to be complete: {case.unverified}. Decline, or complete it yourself"
        )
    return ending_rules.end(edit, made.stop, made.remainder, None, case.unsettled).txn


async def _stored(store: Store, keys: IntentKeys, id: str) -> Stored[model.InboxRequest]:
    _, stored = await store.read(
        keys.partition, together(intents.existing_head(keys), records.item(keys, id))
    )
    if stored is None:
        raise NotFound(f"intent {keys.id!r} has no request {id!r}")
    return stored


async def _current(store: Store, keys: IntentKeys, id: str) -> model.InboxRequest:
    item = (await _stored(store, keys, id)).record
    snapshot = await current_state.read(store, keys, records.snapshot(keys, item.scope))
    return rules.as_it_stands(item, snapshot, store.now())


async def _in_context(store: Store, keys: IntentKeys, id: str) -> model.InboxRequest:
    """The context comes from the same read as the state, so it is never the older of the two."""
    item = (await _stored(store, keys, id)).record
    query = together(
        intents.state(keys, item.scope, holds=False),
        intents.numbered(keys, item.version),
        _operation(keys, item),
        groups.copies(keys.partition, keys.tenant, rules.holdable(item)),
    )
    state, (head, version), operation, held = await current_state.read(store, keys, query)
    item = rules.as_it_stands(item, records.InboxSnapshot(head, state.fences, state.policy), store.now())
    return rules.with_context(keys, rules.with_operation(item, operation), state, version, held)


def _operation(keys: IntentKeys, item: model.InboxRequest) -> Query[Stored[ledger.Record] | None]:
    """Nothing is admitted under an approval that has not been decided."""
    if isinstance(item, model.Approval) and item.decided_by:
        return operations.operation(keys, item.key)
    return constant(None)
