"""Asking for an undo. The history gives the order, since no two clocks have to agree on it."""

from typing import Any

from rescind_fence import encoding, scopes
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound
from rescind_fence.model.effect_checks import About
from rescind_fence.model.history import Event, EventKind
from rescind_fence.model.operations import Original, State
from rescind_fence.model.tokens import UNDO
from rescind_fence.model.undo import Undo, UndoPage
from rescind_fence.records import cleanups, history, intents, ledger, operations, recovery, unfenced
from rescind_fence.rules import undo as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, each, index, one, together, values
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.steps import CountUnexpired

_EVENTS = 1000
_OPERATIONS = 64


@serves(Undo)
async def undo(store: Store, ctx: RequestContext, request: Undo) -> UndoPage:
    keys = store.intent(ctx.tenant, request.intent)
    named = request.keys or ()
    query = together(
        intents.existing_head(keys),
        intents.state(keys, request.scope),
        history.length(keys),
        each([operations.operation(keys, key) for key in named]),
    )
    _, state, length, found = await current_state.read(store, keys, query)
    if missing := [key for key, stored in zip(named, found, strict=True) if stored is None]:
        raise NotFound(f"intent {keys.id!r} has no operation {missing[0]!r}")
    end = min(length, (request.before or length + 1) - 1)
    start = max(end - _EVENTS, 0)
    events = await store.read(keys.partition, history.events(keys, start, end - start)) if end else []
    admissions = [event for event in reversed(events) if _meant(request, event)]
    if len(admissions) > _OPERATIONS:
        start, admissions = admissions[_OPERATIONS].sequence, admissions[:_OPERATIONS]
    incomplete = await store.read(keys.partition, recovery.doubt(keys)) is not None
    outside = await store.read(keys.partition, unfenced.names(keys, request.scope, index.EVER))
    active = not any(scopes.covers(hold.scope, request.scope) for hold in state.holds)

    def decide(candidates: list[rules.UndoCandidate], now: int) -> Plan[UndoPage]:
        entries, txn = rules.undo(keys, ctx, request, candidates, now)
        page = UndoPage(entries, active, start + 1 if start else None, incomplete, bool(outside), end)
        # Remembered even if it found nothing, or its resend would undo what was done since.
        return Plan(page) if request.dry_run else Plan(page, txn, remember=True)

    once = None if request.dry_run else UndoPage
    return await store.transact(
        keys.partition, lambda: _candidates(store, keys, admissions), decide, ctx, once=once
    )


async def original(store: Store, keys: IntentKeys, key: str) -> tuple[Original, dict[str, Any], About]:
    """What a compensation is told of the operation that it undoes, its arguments, and who may undo it."""
    stored = await store.read(keys.partition, operations.operation(keys, key))
    assert stored is not None  # An intent with an undo pending is not archived.
    attempt = stored.record.deciding
    arguments, result = await store.read(keys.partition, operations.call_values(keys, key, attempt))
    entry = ledger.entry(key, attempt)
    idempotency_key = ledger.idempotency_key(keys.tenant, keys.id, key, attempt)
    value, exact = encoding.split(result[0] if result else None)
    shown = Original(key, idempotency_key, attempt.state, value, entry.state_before, entry.state_after, exact)
    return shown, arguments[0] if arguments else {}, About(keys.id, key, attempt.effect.made_for)


def _meant(request: Undo, event: Event) -> bool:
    return (
        event.kind == EventKind.ADMITTED
        and scopes.covers(request.scope, event.scope)
        and request.effect in (None, event.details["effect"])
        and (request.keys is None or event.details["key"] in request.keys)
    )


async def _candidates(store: Store, keys: IntentKeys, admissions: list[Event]) -> list[rules.UndoCandidate]:
    found = await store.read(
        keys.partition, each([operations.operation(keys, e.details["key"]) for e in admissions])
    )
    wanted = [
        (event, stored, attempt)
        for event, stored in zip(admissions, found, strict=True)
        if stored and (attempt := stored.record.deciding).number == event.details["attempt"]
        if not attempt.cleanup and attempt.state is not State.NOT_COMMITTED
    ]
    about = [
        together(
            cleanups.cleanup(keys, rules.key_for(stored.record.key)),
            operations.operation(keys, rules.key_for(stored.record.key)),
            values.read(keys, operations.arguments_field(stored.record.key, attempt)),
        )
        for _, stored, attempt in wanted
    ]
    offers = [
        one(CountUnexpired(key_names.performers(keys.tenant, a.effect.name + UNDO, a.effect.target)), bool)
        for _, _, a in wanted
    ]
    details = await store.read(keys.partition, each(about))
    performable = await store.read(store.home, each(offers))
    return [
        rules.UndoCandidate(event.sequence, stored, *more, offered)
        for (event, stored, _), more, offered in zip(wanted, details, performable, strict=True)
    ]
