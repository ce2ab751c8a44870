"""Who may register clean-up, when it comes due, and what its operation says of it."""

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import encoding, limits
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.history import EventKind
from rescind_fence.model.operations import Admit, State
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.model.runs import Mandate
from rescind_fence.records import cleanups as records
from rescind_fence.records import fences, history, ledger, ownership, runs
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.rules import gate
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules.gate_conditions import Clearance, Conditions
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Put

_ATTEMPTS = 5


class Registration(NamedTuple):
    authorization: runs.RunAuthorization
    existing: bool
    # How many its owner has registered under this version.
    earlier: int
    conditions: Conditions


def job_for(request: RegisterCleanup, *, by_identity: bool = True) -> CleanupJob:
    """The same for each attempt of a task under one version, so that a retry registers nothing twice."""
    held, effect = request.authority, request.effect
    fingerprint = ledger.call_fingerprint(effect, request.arguments)
    call = (encoding.identity(request.arguments) if by_identity else None) or fingerprint
    mandate = Mandate(held.mandate.task, cleanup=True)
    authority = replace(held, scope=request.scope, groups=(), labels=(), mandate=mandate)
    unique = ledger.fingerprint(ownership.of(mandate.task, held.run), str(held.version), call)
    return CleanupJob(f"cleanup:{effect.name[:100]}:{unique[:20]}", authority, effect, fingerprint, 0)


def admission_for(request: RegisterCleanup) -> Admit:
    """As the run would ask for it now: what it may not do, it may not leave to be done."""
    return Admit(request.authority, request.scope, "cleanup", request.effect, request.arguments)


def register(
    keys: IntentKeys,
    ctx: RequestContext,
    request: RegisterCleanup,
    cleanup: CleanupJob,
    found: Registration,
    now: int,
) -> Plan[Decision | None]:
    actor, held = gate.holder_of(ctx, request.holder), request.authority
    refusal = run_rules.judge(actor, held, found.authorization) or gate.beyond_authority(held, request.effect)
    if refusal or found.existing:
        return Plan(refusal)
    clearance = Clearance(keys, ctx, admission_for(request), found.conditions, now)
    if refusal := clearance.prohibition():
        return Plan(refusal)
    if clearance.needs_approval:
        message = f"{clearance.ruling.approval}, and a clean-up cannot wait for one"
        return Plan(refuse(ReasonCode.ABOVE_CEILING, message))
    if refusal := clearance.suspension(found.authorization.fences):
        return Plan(refusal)
    limits.count("clean-ups", found.earlier + 1, limits.CLEANUPS)
    made = replace(cleanup, number=found.earlier)
    named: dict[str, Any] = _named(made) | ({"holder": request.holder} if request.holder else {})
    txn = records.save(keys, None, made)
    txn.require(*runs.still_authorized(keys, actor, held, request.scope))
    txn.write(
        Put(keys.values, records.arguments_field(made.key), _arguments(request)),
        *fences.use(keys, request.scope),
        ownership.review(keys, made.owner, now),
        history.append(keys, ctx, now, EventKind.CLEANUP_REGISTERED, made.authority, **named),
    )
    return Plan(None, txn)


def bring_due(keys: IntentKeys, stored: Stored[CleanupJob], now: int) -> Txn:
    due = replace(stored.record, progress=Progress.DUE, due_since=now)
    txn = records.save(keys, stored, due)
    txn.write(*records.schedule(keys, due.key, due.effect.name, due.effect.target, now))
    return txn


def verdict(cleanup: CleanupJob, operation: ledger.Record | None) -> Progress | None:
    """`DUE` if it should be performed, for the first time or again. None while an attempt is looked into."""
    if operation is None:
        return Progress.DUE
    attempt = operation.deciding
    if attempt.fingerprint != cleanup.fingerprint:
        return Progress.FAILED
    if attempt.state in (State.COMMITTED, State.COMPENSATED):
        return Progress.DONE
    if attempt.being_checked:
        return None
    repeatable = (
        not (attempt.open or attempt.blocks_retry) and len(operation.attempts) - cleanup.forgiven < _ATTEMPTS
    )
    return Progress.DUE if repeatable else Progress.FAILED


def end(
    keys: IntentKeys, ctx: RequestContext, stored: Stored[CleanupJob], progress: Progress, now: int
) -> Txn:
    ended = replace(stored.record, progress=progress)
    txn = records.save(keys, stored, ended)
    txn.write(ownership.review(keys, ended.owner, now))
    event = partial(history.append, keys, ctx, now)
    if not (undoes := ended.authority.mandate.undoes):
        txn.write(event(EventKind.CLEANUP_ENDED, ended.authority, progress, **_named(ended)))
    elif progress is Progress.FAILED:
        txn.write(event(EventKind.UNDO_FAILED, ended.authority, key=undoes, by=ended.key))
    return txn


def _arguments(request: RegisterCleanup) -> str:
    return limits.document("the arguments", request.arguments, limits.ARGUMENTS_BYTES)


def _named(cleanup: CleanupJob) -> dict[str, Any]:
    return run_rules.named(cleanup.authority) | {"key": cleanup.key, "effect": cleanup.effect.name}
