"""Checks one operation: asks a process that has the effect, and records what the answer proves."""

from collections.abc import Awaitable, Callable
from functools import partial

from rescind_fence import tracing, wire
from rescind_fence.actions import operations as actions
from rescind_fence.actions import undo
from rescind_fence.model.effect_checks import About, Case, Question, Reply
from rescind_fence.model.findings import Unknown
from rescind_fence.records import intents, ledger
from rescind_fence.records import operations as records
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, system, together, values
from rescind_reconciler.checks import classify
from rescind_reconciler.claims import Claim
from rescind_reconciler.pacing import Pacing

# Puts a question to a process that may answer it within a tenant. None if none did in time.
Ask = Callable[[str, Question], Awaitable[Reply | None]]


async def check_operation(store: Store, ask: Ask, pacing: Pacing, claim: Claim) -> bool | None:
    """Says whether the target gave an answer; None if it was not asked."""
    keys, key = store.intent(claim.job.tenant, claim.job.owner), claim.job.name
    snapshot = await actions.read_snapshot(store, keys, key, records.next_look)
    attempt = records.next_look(snapshot.stored.record) if snapshot.stored else None
    if attempt is None or records.lane(keys, attempt).queue(keys.partition) != claim.queue:
        await store.commit(keys.partition, claim.done())
        return None
    if (attempt.look_at or 0) > store.now():
        # It changed after it was claimed, and whoever changed it queued it again.
        return None

    query = together(
        values.read(keys, records.arguments_field(key, attempt)),
        values.read(keys, records.handle_field(key, attempt)),
        intents.revocation(keys, attempt.revoked_by),
    )
    arguments, handle, cause = await store.read(keys.partition, query)
    unwanted = classify.unwanted(attempt, snapshot)
    original, about = None, About(keys.id, key, attempt.effect.made_for)
    if attempt.undoes:
        original, _, about = await undo.original(store, keys, attempt.undoes)
    case = Case(
        intent=keys.id,
        key=key,
        attempt=attempt.number,
        version=attempt.version,
        epoch=attempt.epoch,
        scope=attempt.scope,
        idempotency_key=ledger.idempotency_key(keys.tenant, keys.id, key, attempt),
        arguments=arguments[0] if arguments else {},
        handle=handle[0] if handle else None,
        abort=attempt.pending and unwanted and not attempt.aborted,
        spare=attempt.pending and not unwanted,
        seconds=pacing.answer_within / 1000,
        state=attempt.reference,
        undoes=original,
    )
    asked_at = store.now()
    effect, parent = attempt.effect, (cause and cause.traceparent) or ""
    with tracing.continuing("examine", parent, intent=keys.id, key=key, effect=effect.name) as span:
        trace = tracing.current() or parent
        question = Question(wire.FORMAT, effect.name, effect.target, case, traceparent=trace, about=about)
        # Asked about other arguments than it had, a target would say that it had not happened.
        reply = None if attempt.erased else await ask(keys.tenant, question)
        span.set_attribute(
            "rescind.finding", type(reply.finding).__name__.lower() if reply and reply.finding else "none"
        )
    look, ctx = classify.Look(asked_at, reply), system(keys.tenant, cause.trace_id if cause else None)

    # The answer is about the attempt that was asked about, whatever has been admitted since.
    def decide(fresh: OperationSnapshot, now: int) -> Plan[None]:
        if fresh.stored is None:
            return Plan(None)
        same = fresh.stored.record.attempts[case.attempt - 1]
        return classify.conclude(AttemptUpdate(keys, ctx, fresh, same, now), look, pacing)

    load = partial(
        actions.read_snapshot, store, keys, key, lambda r: r.attempts[case.attempt - 1], attempt.scope
    )
    await store.transact(keys.partition, load, decide, ctx)
    return None if reply is None or reply.finding is None else not isinstance(reply.finding, Unknown)
