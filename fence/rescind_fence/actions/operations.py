"""Admitting, reporting, resolving and reading operations."""

from collections.abc import Callable, Hashable
from functools import partial

from msgspec.structs import replace

from rescind_fence import encoding, scopes, timestamps
from rescind_fence.actions import current_state, gate_conditions, guesses, prepared_operations, successors
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, NotFound
from rescind_fence.model import operations as model
from rescind_fence.model.budgets import pot_for
from rescind_fence.model.effect_checks import OfferEffects
from rescind_fence.model.refusals import Decision
from rescind_fence.records import (
    budgets,
    call_links,
    cleanups,
    fences,
    groups,
    intents,
    ledger,
    notes,
    plain_receipts,
    runs,
    shared_names,
)
from rescind_fence.records import operations as records
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.requests import Role
from rescind_fence.rules import evidence, undo
from rescind_fence.rules.cleanup_gate import CleanupGate
from rescind_fence.rules.first_call_gate import FirstCallGate
from rescind_fence.rules.gate import ALL_UNSWEPT, VIEW, Gate, GateSnapshot, unflagged_spans
from rescind_fence.rules.observing_gate import ObservingGate
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    Query,
    RequestContext,
    Stored,
    constant,
    index,
    queries,
    values,
)
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.steps import Add, Prune
from rescind_fence.transactions.txn import Plan, Txn, build, each, together


@serves(model.Admit)
async def admit(store: Store, ctx: RequestContext, request: model.Admit) -> model.Admission:
    for effect in request.effect.names:
        ctx.principal.require_grant(effect, request.effect.target)
    keys = store.intent(ctx.tenant, request.authority.intent)
    gate, guess = _gate(keys, ctx, request), None
    # What is left under this name lets a report that comes to this replica do without a read too.
    name = _name(keys, request.key, ctx.request)
    if type(gate) in (Gate, FirstCallGate) and (assumed := gate_conditions.assumed(store, keys, request)):
        if (call := prepared_operations.find(gate, assumed, now := store.now())) is None:
            guess = guesses.admission(gate, assumed, now)
        elif await store.commit_prepared(
            keys.partition, call.prepared.admission, call.values, ctx.deadline, essential=False
        ):
            store.cache(name, call.admitted())
            return call.answer(gate)
    load = partial(_gate_snapshot, store, gate)
    admission = await store.transact(
        keys.partition, load, gate.decide, ctx, once=model.Admission, guess=guess, essential=False
    )
    if gate.admitted and admission.attempt and not admission.refusal:
        store.cache(name, guesses.after_admission(gate))
    return admission


@serves(model.Enquire)
async def enquire(store: Store, ctx: RequestContext, request: model.Enquire) -> Decision | None:
    asked = request.admit
    ctx.principal.require_grant(asked.effect.name, asked.effect.target)
    keys = store.intent(ctx.tenant, asked.authority.intent)
    gate = _gate(keys, ctx, asked)
    snapshot = await _gate_snapshot(store, gate)
    return gate.refusal(snapshot, gate.clearance(snapshot, store.now()))


@serves(model.Report)
async def report(store: Store, ctx: RequestContext, request: model.Report) -> model.State | None:
    keys = store.intent(ctx.tenant, request.intent)
    expected = store.take_cached(_name(keys, request.key, request.ticket))
    if type(expected) is prepared_operations.PreparedCall:
        prepared, filling = expected.prepared, expected.report_values(ctx, request, store.now())
        if filling and await store.commit_prepared(keys.partition, prepared.report, filling, ctx.deadline):
            return prepared.state
        expected = None
    pick = partial(Record.ticketed, ticket=request.ticket)
    load = partial(read_snapshot, store, keys, request.key, pick, request.scope)
    decide = partial(evidence.report, keys, ctx, request)
    guess = decide(expected, store.now()) if expected else None
    return await store.transact(keys.partition, load, decide, ctx, guess=guess)


@serves(model.Extend)
async def extend(store: Store, ctx: RequestContext, request: model.Extend) -> bool:
    keys = store.intent(ctx.tenant, request.intent)
    load = partial(read_snapshot, store, keys, request.key, partial(Record.ticketed, ticket=request.ticket))
    return await store.transact(keys.partition, load, partial(evidence.extend, keys, ctx, request), ctx)


@serves(model.ReportState)
async def report_state(store: Store, ctx: RequestContext, request: model.ReportState) -> None:
    keys = store.intent(ctx.tenant, request.intent)
    query = together(records.operation(keys, request.key), notes.resource(keys, request.state.resource))
    await store.transact(keys.partition, query, partial(evidence.report_state, keys, ctx, request), ctx)


@serves(model.Resolve)
async def resolve(store: Store, ctx: RequestContext, request: model.Resolve) -> model.OperationEntry:
    keys = store.intent(ctx.tenant, request.intent)
    undo_key = undo.key_for(request.key)

    async def load() -> tuple[evidence.OperationSnapshot, Stored[Record] | None, values.Boxed]:
        found = await read_snapshot(store, keys, request.key, lambda record: record.deciding)
        result: Query[values.Boxed] = constant(None)
        if found.stored and request.result is not None:
            result = values.read(
                keys, records.result_field(request.key, found.stored.record.deciding.fingerprint)
            )
        return found, *await store.read(keys.partition, together(records.operation(keys, undo_key), result))

    def decide(
        found: tuple[evidence.OperationSnapshot, Stored[Record] | None, values.Boxed], now: int
    ) -> Plan[model.OperationEntry]:
        snapshot, compensation, result = found
        plan = evidence.resolve(keys, ctx, request, snapshot, now)
        if snapshot.stored:
            evidence.require_same_result(request, snapshot.stored.record.deciding, result)
        if plan.txn and plan.txn.writes and request.state is model.State.COMPENSATED:
            if compensation and compensation.record.unresolved():
                raise Conflict(f"its compensation {undo_key!r} may have taken effect too; settle that first")
            plan.txn.require(records.unchanged(keys, undo_key, compensation))
        return plan

    return await store.transact(keys.partition, load, decide, ctx, once=model.OperationEntry)


async def read_snapshot(
    store: Store,
    keys: IntentKeys,
    key: str,
    pick: Callable[[Record], Attempt | None],
    scope: str = scopes.ROOT,
) -> evidence.OperationSnapshot:
    """Read an operation and the fences above one attempt: in one trip, if `scope` guesses right."""
    while True:
        query = together(records.operation(keys, key), fences.along(keys, scope))
        joined, (stored, path) = await current_state.read_with_groups(store, keys, query)
        attempt = pick(stored.record) if stored else None
        if attempt is None or attempt.scope == scope:
            return evidence.OperationSnapshot(stored, path, groups.generations(joined))
        scope = attempt.scope


@serves(model.GetOperation)
async def get(store: Store, ctx: RequestContext, request: model.GetOperation) -> model.OperationDetail:
    keys, key = store.intent(ctx.tenant, request.intent), request.key
    _, stored = await store.read(
        keys.partition, together(intents.existing_head(keys), records.operation(keys, key))
    )
    if stored is None:
        raise NotFound(f"intent {keys.id!r} has no operation {key!r}")
    attempt = stored.record.deciding
    if not ctx.principal.may_read(attempt.effect.name, attempt.effect.target):
        ctx.principal.require_use(attempt.effect.name, attempt.effect.target)
    said = plain_receipts.sentence(keys, key, attempt.fingerprint)
    (arguments, result), sentence = await store.read(
        keys.partition, together(records.call_values(keys, key, attempt), said)
    )
    return model.OperationDetail(
        **ledger.entry_fields(key, attempt),
        idempotency_key=ledger.idempotency_key(keys.tenant, keys.id, key, attempt),
        arguments=encoding.visible_arguments(arguments[0]) if arguments else None,
        result=encoding.visible(result[0]) if result else None,
        attempts=[model.AttemptEntry(a.number, a.state, a.evidence) for a in stored.record.attempts],
        sentence=sentence,
    )


@serves(OfferEffects)
async def offer(store: Store, ctx: RequestContext, request: OfferEffects) -> None:
    until = store.now() + timestamps.from_seconds(request.seconds)
    txn = Txn(unlogged=True)
    served = request.performs if ctx.principal.role is Role.GATEWAY else []
    offers = (
        (key_names.answerers, request.effects),
        (key_names.performers, request.performs),
        (key_names.gateways, served),
    )
    for listing, pairs in offers:
        for effect, target in pairs:
            ctx.principal.require_grant(effect, target)
            key = listing(ctx.tenant, effect, target)
            txn.write(Prune(key), Add(key, request.address, until))
    await store.commit(store.home, txn, deadline=ctx.deadline)


def _name(keys: IntentKeys, key: str, ticket: str) -> Hashable:
    """What `admit` leaves for `report`."""
    return "admitted", keys.operations, key, ticket


def _gate(keys: IntentKeys, ctx: RequestContext, request: model.Admit) -> Gate:
    if request.first:
        return FirstCallGate(keys, ctx, request)
    mandate = request.authority.mandate
    return (CleanupGate if mandate.cleanup else ObservingGate if mandate.observed else Gate)(
        keys, ctx, request
    )


async def _gate_snapshot(store: Store, gate: Gate) -> GateSnapshot:
    keys, actor, request = gate.keys, gate.actor, gate.request
    mandate = request.authority.mandate
    query = build(
        GateSnapshot,
        runs.authorization(keys, actor, request.authority, request.scope),
        records.operation(keys, request.key),
        values.read(keys, records.result_field(request.key, gate.fingerprint)),
        each([records.operation(keys, key) for key in request.replaces]),
        queries.members(keys.index, [ALL_UNSWEPT], VIEW),
        groups.copies(keys.partition, keys.tenant, gate.holdable),
        budgets.balances(keys, mandate.accounts, pot_for(mandate.speculative)),
    )
    if isinstance(gate, CleanupGate):
        about = together(query, cleanups.cleanup(keys, request.key), records.operation(keys, mandate.undoes))
        snapshot, gate.cleanup, gate.original = await store.read(keys.partition, about)
        if gate.cleanup and gate.recognise(gate.cleanup.record.fingerprint, gate.cleanup.record.effect):
            return await _gate_snapshot(store, gate)
        if gate.unauthorized(snapshot):
            return snapshot
        return replace(snapshot, conditions=await gate_conditions.read(store, keys, gate.ctx, request))
    if isinstance(gate, FirstCallGate):
        guards = Txn(gate.assumptions(), unlogged=True)
        gate.is_first = await store.commit(keys.partition, guards, essential=False)
    if request.link:
        links = call_links.links(keys, request.link.call)
        query = together(query, links).map(lambda found: replace(found[0], links=found[1]))
    snapshot = await current_state.read(store, keys, query)
    if (stored := snapshot.operation) and gate.recognise(
        stored.record.deciding.fingerprint, stored.record.deciding.effect
    ):
        return await _gate_snapshot(store, gate)
    if gate.unauthorized(snapshot):
        # After a mass stop there may be thousands of these, and no predecessor would change the answer.
        return snapshot
    if not stored or stored.record.deciding.state is model.State.NOT_COMMITTED:
        if erased := await successors.used_before(store, keys, request.key):
            gate.recognise(erased.deciding.fingerprint, erased.deciding.effect)
        snapshot = replace(snapshot, erased=erased)
    spans = (
        index.overlapping(records.PREDECESSOR, request.scope),
        unflagged_spans(request.scope, snapshot.unswept),
    )
    flagged, unflagged, same_name = await store.read(
        keys.partition,
        each([*(records.indexed(keys, s, VIEW) for s in spans), shared_names.read(keys, request)]),
    )
    found = await gate_conditions.read(store, keys, gate.ctx, request)
    return replace(snapshot, predecessors=flagged, unflagged=unflagged, conditions=found, same_name=same_name)
