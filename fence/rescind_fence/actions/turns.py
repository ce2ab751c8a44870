"""Starting, stopping and listing a conversation's turns, and ending one that has gone idle."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from rescind_fence import limits, scopes, timestamps
from rescind_fence.actions import briefings, current_state, receipts, successors
from rescind_fence.actions import intents as intent_actions
from rescind_fence.actions import runs as run_actions
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Archived
from rescind_fence.model import turns as model
from rescind_fence.model.intents import ENDINGS
from rescind_fence.model.receipts import Receipt
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.records import groups, history, intents, operations, retention, runs
from rescind_fence.records import turns as records
from rescind_fence.records.ledger import UNSETTLED
from rescind_fence.records.turns import Conversation
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules import turns as rules
from rescind_fence.store.contention import Contender
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    Plan,
    Query,
    RequestContext,
    Stored,
    build,
    constant,
    each,
    index,
    queries,
    together,
    tombstones,
)
from rescind_fence.transactions.steps import Sized
from rescind_fence.wire import Page

T = TypeVar("T")


class _Inherited(NamedTuple):
    """From the intents that had the conversation before: the last one's groups, and the erased ones' ids."""

    groups: tuple[str, ...] = ()
    erased: tuple[str, ...] = ()


@serves(model.StartTurn)
async def start(store: Store, ctx: RequestContext, request: model.StartTurn) -> model.Started:
    rules.require_right(ctx)

    async def serve(keys: IntentKeys, inherited: _Inherited) -> model.Started:
        names = tuple(dict.fromkeys(inherited.groups + request.groups))[: limits.GROUPS]
        id, joining = request.turn or request.run, replace(request, groups=names)

        async def load() -> rules.TurnSnapshot:
            found = await _snapshot(store, keys, id, names)
            return await successors.inherit(store, keys, inherited.erased, id, found)

        decide, contender = partial(rules.start, keys, ctx, joining), Contender(tombstones.place(keys))
        return await store.transact(
            keys.partition, load, decide, ctx, once=model.Started, essential=False, contender=contender
        )

    return await _following(store, ctx, request.conversation, serve)


@serves(model.OpenTurn)
async def open_turn(store: Store, ctx: RequestContext, request: model.OpenTurn) -> model.TurnOpened:
    keys = store.intent(ctx.tenant, request.opening.intent)
    if request.observe_only:
        ctx.principal.require_observe_only()

    def decide(
        found: tuple[run_rules.OpenSnapshot, Stored[Conversation] | None, bool], now: int
    ) -> Plan[model.TurnOpened]:
        snapshot, stored, news = found
        snapshot = snapshot._replace(must_ask_to_observe=not request.observe_only)
        plan = run_rules.open_run(keys, ctx, request.opening, snapshot, now)
        opened, conversation = plan.answer, stored.record if stored else Conversation()
        if not (opened.refusal or (conversation.current and conversation.current.run == ctx.request)):
            refusal = refuse(
                ReasonCode.LEASE_LOST, "the turn took too long to open, and has passed to another run"
            )
            return Plan(model.TurnOpened(opened.authority if snapshot.existing else None, refusal=refusal))
        if plan.txn:
            plan.txn.require(records.unchanged(keys, stored))
        # A briefing would change what an observe-only agent does.
        observed = opened.authority is not None and opened.authority.mandate.observed
        answer = model.TurnOpened(opened.authority, opened.intent, opened.refusal, news and not observed)
        if plan.txn and not (answer.brief or answer.refusal):
            plan.txn.include(rules.hand_over(keys, stored, ctx.request))
        return Plan(answer, plan.txn, plan.remember)

    opening = run_actions.opening(store, keys, ctx, request.opening)
    query = together(opening, records.conversation(keys), briefings.signs(keys))

    async def load() -> tuple[run_rules.OpenSnapshot, Stored[Conversation] | None, bool]:
        snapshot, stored, signs = await current_state.read(store, keys, query)
        return snapshot, stored, bool(stored and await briefings.any_news(store, keys, stored.record, signs))

    opened = await store.transact(keys.partition, load, decide, ctx, once=model.TurnOpened, essential=False)
    if held := opened.authority:
        store.cache(_latest_run(keys), (held.run, keys.partition.lease(keys.tenant, ctx.actor, held.session)))
    return opened


@serves(model.StopTurn)
async def stop(store: Store, ctx: RequestContext, request: model.StopTurn) -> Receipt | None:
    rules.require_right(ctx)

    async def serve(keys: IntentKeys, inherited: _Inherited) -> Receipt | None:
        named: Query[records.Turn | None] = (
            records.turn(keys, request.turn) if request.turn else constant(None)
        )
        query = build(
            rules.TurnSnapshot,
            intents.state(keys, scopes.ROOT, holds=False),
            records.conversation(keys),
            named,
        )
        decide = partial(rules.stop, keys, ctx, request)
        epoch = await current_state.transact(store, keys, query, decide, ctx, once=int)
        if not epoch:
            return None
        cause, stored, turn = await store.read(
            keys.partition, together(intents.revocation(keys, epoch), records.conversation(keys), named)
        )
        assert cause is not None
        # An ending of the whole conversation has fenced it, and the receipt is still of this turn alone.
        if not cause.turn and (turn := turn or (stored.record.current if stored else None)):
            cause = replace(cause, turn=turn.ref)
        return await receipts.of(store, keys, cause)

    return await _following(store, ctx, request.conversation, serve)


@serves(model.ListTurns)
async def list_turns(store: Store, ctx: RequestContext, request: model.ListTurns) -> Page[model.TurnEntry]:
    limit = min(request.limit, 100)

    async def serve(keys: IntentKeys, inherited: _Inherited) -> Page[model.TurnEntry]:
        # An archived conversation's successor does not exist until the next message.
        known = (intents.existing_head if keys.id == request.conversation else intents.head)(keys).map(bool)
        query = together(known, records.newest(keys, request.cursor, limit + 1))
        _, rows = await current_state.read(store, keys, query)
        turns = [turn for _, turn in rows[:limit]]
        stored = await store.read(keys.partition, each([runs.run(keys, turn.run) for turn in turns]))
        held = [found.record if found else None for found in stored]
        epochs = (run.authority.epoch if run else turn.epoch for turn, run in zip(turns, held, strict=True))
        later = await store.read(
            keys.partition, each([intents.revocations_after(keys, scopes.ROOT, epoch) for epoch in epochs])
        )
        entries = [
            model.TurnEntry(
                turn.id,
                turn.number,
                turn.text,
                rules.state_of(turn, run, causes[0] if causes else None, store.now()),
                timestamps.to_date(turn.at),
                keys.id,
                turn.version or None,
                turn.epoch or None,
                turn.run if run else None,
                turn.closed_by or None,
            )
            for turn, run, causes in zip(turns, held, later, strict=True)
        ]
        return Page(entries, index.cursor_after(rows, len(entries)))

    if page := await _following(store, ctx, request.conversation, serve):
        return page
    # An erased conversation shows its turns until it goes on in another intent.
    first = store.intent(ctx.tenant, request.conversation)
    return await tombstones.unless_archived(first, serve(first, _Inherited())) or page


async def end_if_idle(store: Store, keys: IntentKeys) -> int | None:
    """Returns when to look again, or None once the conversation has ended."""
    working = queries.count(keys.index, *retention.at_work())
    query = together(
        together(intents.state(keys, scopes.ROOT), records.conversation(keys)),
        together(working, operations.tally(keys, scopes.ROOT, index.EVER), history.length(keys)),
    )
    (state, stored), (at_work, counts, events) = await current_state.read(store, keys, query)
    hold = state.fences[0].hold if state.fences else None
    if stored is None or (hold and hold.kind in ENDINGS):
        return None
    [last] = await store.read(keys.partition, history.events(keys, events - 1, 1))
    now, idle = store.now(), stored.record.idle
    if hold or at_work or any(counts[bucket] for bucket in UNSETTLED):
        return now + idle
    if now < (due := timestamps.from_date(last.at) + idle):
        return due
    txn = rules.end_idle(keys, rules.TurnSnapshot(state, stored), now)
    # Whatever could make it busy again is an event, or a change to its queue, which the rule guards.
    txn.require(Sized(keys.history, events))
    return None if await store.commit(keys.partition, txn) else now


async def _snapshot(store: Store, keys: IntentKeys, id: str, joining: Sequence[str]) -> rules.TurnSnapshot:
    query = together(
        intent_actions.state_to_change(keys, scopes.ROOT, joining, holds=False),
        records.conversation(keys),
        records.turn(keys, id),
        records.early_stop(keys, id),
    )
    # The current turn's run has probably opened here, and is then read in the same round trip.
    likely, key = store.take_cached(_latest_run(keys)) or ("", "")
    ahead: Query[tuple[Stored[runs.Run] | None, str | None]] = (
        together(runs.run(keys, likely), runs.lease(key)) if likely else constant((None, None))
    )
    parts, (run, lease) = await current_state.read(store, keys, together(query, ahead))
    found = rules.TurnSnapshot(*parts)
    if new := [name for name in joining if name not in (joined.group for joined in found.state.groups)]:
        found = found._replace(joining=await store.read(keys.partition, groups.joining(keys, new)))
    if not (found.conversation and (current := found.conversation.record.current)):
        return found
    if current.run != likely:
        run, lease = await store.read(keys.partition, runs.run(keys, current.run)), None
        if run and run.record.live:
            key = keys.partition.lease(keys.tenant, run.record.actor, run.record.authority.session)
            lease = await store.read(keys.partition, runs.lease(key))
    return found._replace(run=run, lease=lease)


def _latest_run(keys: IntentKeys) -> Hashable:
    """Names, in the store's cache, the id and the lease's key of the last turn's run that opened here."""
    return "latest run", keys.state


async def _following(
    store: Store,
    ctx: RequestContext,
    conversation: str,
    serve: Callable[[IntentKeys, _Inherited], Awaitable[T]],
) -> T:
    """Serve a request on the intent that has the conversation now. Those that went idle may be archived."""
    name = "conversation", ctx.tenant, conversation
    while True:
        id, inherited = store.cached(name) or (conversation, _Inherited())
        keys = store.intent(ctx.tenant, id)
        try:
            with tombstones.checking(keys, "follow"):
                return await serve(keys, inherited)
        except Archived:
            gone = await store.read(keys.partition, retention.tombstone(keys))
            if not (gone and await successors.goes_on(store, keys, gone)):
                raise
        erased = (*inherited.erased, keys.id) if gone.kept else inherited.erased
        store.cache(name, (model.successor(keys.id), _Inherited(gone.groups, erased)))
