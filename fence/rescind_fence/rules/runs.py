"""Whether a run may start, and whether it may still act."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.errors import Conflict, Forbidden
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import ENDINGS, Level, Revocation, StopKind, Uptake, Version
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.model.runs import Authority, Mandate, Opened, OpenRun
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.records import (
    fences,
    group_summaries,
    groups,
    history,
    intent_marks,
    intents,
    unfenced_placeholders,
)
from rescind_fence.records import labels as label_records
from rescind_fence.records import runs as records
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Equals, Keep

_UNLIMITED = Mandate()
_CODES = {
    StopKind.CANCELLED: ReasonCode.INTENT_CANCELLED,
    StopKind.SUPERSEDED: ReasonCode.STALE_VERSION,
    StopKind.PAUSED: ReasonCode.INTENT_PAUSED,
    StopKind.DEFERRED: ReasonCode.INTENT_DEFERRED,
    StopKind.COMPLETED: ReasonCode.INTENT_COMPLETED,
    StopKind.CONDITIONALLY_COMPLETE: ReasonCode.INTENT_ENDED,
    StopKind.ALREADY_SATISFIED: ReasonCode.INTENT_ENDED,
    StopKind.UNACHIEVABLE: ReasonCode.INTENT_ENDED,
    StopKind.BLOCKED: ReasonCode.INTENT_BLOCKED,
}


class OpenSnapshot(NamedTuple):
    state: intents.State
    # The version asked for, unless that is the latest.
    past: Version | None
    lease: str | None
    existing: Stored[records.Run] | None
    uptake: Uptake | None
    # In a conversation each turn chooses its mode, so a run is observe-only just if it asks to be.
    must_ask_to_observe: bool = False


def judge(actor: str, authority: Authority, authorization: records.RunAuthorization) -> Decision | None:
    """Why a run may not act in the scope whose path `authorization` was read along; None if it may."""
    if authority.mandate.observed:
        authorization = replace(authorization, fences=[], revocations=[])
    return judge_by_fences(actor, authority, authorization)


def judge_by_fences(
    actor: str, authority: Authority, authorization: records.RunAuthorization
) -> Decision | None:
    """The same, as it would be for a run that is not observe-only."""
    if authorization.epoch is None:
        message = authorization.archived or f"the store has no intent {authority.intent!r}"
        return refuse(ReasonCode.INTENT_MISSING, message)
    if authorization.binding not in (None, records.binding(actor, authority)):
        raise _not_issued(actor, authority)
    own = next((r for r in authorization.revocations if scopes.covers(r.scope, authority.scope)), None)
    if own:
        return _revoked(authority.version, authority.epoch, own, authorization.fences)
    if authorization.lease != authority.lease:
        return refuse(
            ReasonCode.LEASE_LOST, "the run's lease has expired", authority.lease, authorization.lease
        )
    if authorization.binding is None:
        return refuse(ReasonCode.RUN_ENDED, f"run {authority.run} has ended")
    if refusal := closed(authority.version, authority.epoch, authorization.fences):
        return refusal
    if authorization.revocations:
        return _revoked(
            authority.version, authority.epoch, authorization.revocations[0], authorization.fences
        )
    return None


def open_run(
    keys: IntentKeys,
    ctx: RequestContext,
    request: OpenRun,
    found: OpenSnapshot,
    now: int,
    mandate: Mandate = _UNLIMITED,
    ceiling: Level | None = None,
) -> Plan[Opened]:
    state, past, lease, existing, uptake, must_ask = found
    if (head := state.head) is None:
        raise intents.missing(keys)
    require_made(keys, head, request.version)
    actor, version = ctx.actor, past or head.current
    intent = intents.view(keys, head, state.holds, version)
    observed = version.observe_only and head.current.observe_only and not (mandate.task or must_ask)
    path = [] if observed else state.fences + groups.as_fences(state.groups)
    if existing:
        # A resend. Like a resent admission, it is answered by the fences as they are now.
        issued = held_by(ctx, existing.record).authority
        refusal = closed(request.version, issued.epoch, path)
        return Plan(Opened(issued, intent, refusal))
    lease_key = keys.partition.lease(keys.tenant, actor, request.session)
    # Derived rather than chosen by the caller, who could otherwise name another process's lease.
    lease_id = lease or hashlib.sha256(f"{lease_key}\0{ctx.request}".encode()).hexdigest()[:24]
    authority = Authority(
        keys.id,
        ctx.request,
        request.version,
        head.epoch,
        request.scope,
        version.ceiling.lesser(ceiling),
        request.session,
        lease_id,
        groups.generations(state.groups),
        request.labels,
        replace(mandate, observed=True) if observed else mandate,
        ctx.principal.worker_class,
    )
    if refusal := closed(request.version, head.epoch, path) or (
        None if observed else _misplaced(version, request.labels)
    ):
        event = history.append(keys, ctx, now, EventKind.RUN_REFUSED, authority, **refusal.details())
        return Plan(Opened(refusal=refusal), Txn([intents.unchanged(keys, head)], [event]), remember=True)

    lifetime = timestamps.from_seconds(request.lease_seconds)
    txn = records.save(keys, None, records.Run(authority, actor))
    txn.require(intents.unchanged(keys, head), intents.in_time(keys), Equals(lease_key, None, lease))
    txn.require(*groups.not_stopped_since(keys, authority.groups))
    txn.include(group_summaries.remove(keys, state.summaries))
    txn.write(Keep(lease_key, lease_id, lifetime), *fences.use(keys, request.scope))
    txn.write(*label_records.note(keys.partition, keys.tenant, request.labels, now))
    if lease is None:
        expiry = records.lease_expiry(keys.tenant, actor, request.session, lease_id)
        txn.write(expiry.schedule(keys.partition.jobs, now + lifetime))
    txn.write(history.append(keys, ctx, now, EventKind.RUN_OPENED, authority, **named(authority)))
    if observed:
        txn.write(*unfenced_placeholders.save(keys, authority, actor, request.scope, OBSERVE_ONLY, now))
    if request.version > 1 and (request.continues or not uptake):
        made = Uptake(authority.run, actor, timestamps.to_date(now), request.continues)
        details: dict[str, Any] = named(authority) | ({"continues": made.continues} if made.continues else {})
        txn.write(
            intent_marks.take_up(keys, request.version, made),
            history.append(keys, ctx, now, EventKind.TAKEN_UP, authority, **details),
        )
    return Plan(Opened(authority, intent), txn)


def _misplaced(version: Version, labels: Sequence[str]) -> Decision | None:
    """A run's version and labels never change, and the gate checks both, so this holds at each commit."""
    if lacking := [label for label in version.needs if label not in labels]:
        message = f"version {version.version} needs a worker with the label {lacking[0]!r}"
        needed, offered = ", ".join(version.needs), ", ".join(labels)
        return refuse(ReasonCode.REPLACEMENT_REQUIRES_NEW_PLACEMENT, message, needed, offered)
    return None


def require_made(keys: IntentKeys, head: intents.Head, version: int) -> None:
    if version > (latest := head.current.version):
        raise Conflict(f"intent {keys.id!r} has no version {version}; the latest is {latest}", latest)


def named(authority: Authority) -> dict[str, Any]:
    """How an event says which run it is about."""
    return {"run": authority.run} | ({"task": task} if (task := authority.mandate.task) else {})


def closed(version: int, epoch: int, path: Sequence[fences.Fence]) -> Decision | None:
    """Why even a run that began just now could not act here. What lasts longest is said first."""
    holds = [fence.hold for fence in path if fence.hold]
    ended = [hold for hold in holds if hold.kind in ENDINGS]
    stale = [fence.replaced_by for fence in path if fence.replaced_by and version < fence.min_version]
    return next((_revoked(version, epoch, cause, path) for cause in ended + stale + holds), None)


def _revoked(version: int, epoch: int, cause: Revocation, path: Sequence[fences.Fence]) -> Decision:
    in_force = any(fence.hold and fence.hold.kind is cause.kind for fence in path)
    # A stopped turn leaves no hold, and there is nothing to plan again.
    in_force |= cause.stops_turn
    valid = fences.min_version(path)
    if version < valid and not in_force:
        message = f"version {version} is stale: it was {cause.describe()}. Plan again against {valid}"
        return refuse(ReasonCode.STALE_VERSION, message, version, valid, revocation=cause)
    current = fences.min_epoch(path)
    if not in_force:
        message = f"the work was {cause.describe()}; that has been lifted, for runs opened since"
        return refuse(ReasonCode.STALE_EPOCH, message, epoch, current, revocation=cause)
    return refuse(_CODES[cause.kind], f"the work was {cause.describe()}", epoch, current, revocation=cause)


def require_issued(actor: str, authority: Authority, stored: Stored[records.Run] | None) -> None:
    """Unlike `judge`, this lets a run that has been stopped or has ended pass."""
    if stored is None or (stored.record.actor, stored.record.authority) != (actor, authority):
        raise _not_issued(actor, authority)


def _not_issued(actor: str, authority: Authority) -> Forbidden:
    return Forbidden(f"run {authority.run} was not issued to {actor!r} with this authority")


def held_by(ctx: RequestContext, run: records.Run) -> records.Run:
    if run.actor != ctx.actor:
        raise Forbidden(f"run {run.authority.run} belongs to {run.actor!r}")
    return run
