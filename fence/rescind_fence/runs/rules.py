"""Whether a run may start, whether it may still act, and how its end is recorded."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import moments, scopes
from rescind_fence.errors import Conflict, Forbidden
from rescind_fence.groups import records as groups
from rescind_fence.history import records as history
from rescind_fence.history.model import EventKind
from rescind_fence.intents import fences
from rescind_fence.intents import records as intents
from rescind_fence.intents.fences import Fence
from rescind_fence.intents.model import Revocation, StopKind, Version
from rescind_fence.refusals import Decision, ReasonCode, refuse
from rescind_fence.runs import records
from rescind_fence.runs.model import Authority, CloseRun, Learned, NoteLearned, Opened, OpenRun
from rescind_fence.runs.records import Run, RunState, Standing
from rescind_fence.store.codec import Stored
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Append, Equals, Keep, Plan, Txn

_CODES = {
    StopKind.CANCELLED: ReasonCode.INTENT_CANCELLED,
    StopKind.SUPERSEDED: ReasonCode.STALE_VERSION,
    StopKind.PAUSED: ReasonCode.INTENT_PAUSED,
    StopKind.COMPLETED: ReasonCode.INTENT_COMPLETED,
}


class Situation(Struct, frozen=True):
    """A run, the intent's epoch, and the first revocation to have fenced the run."""

    stored: Stored[Run] | None
    epoch: int = 0
    revoked_by: Revocation | None = None


def judge(actor: str, authority: Authority, standing: Standing) -> Decision | None:
    """Why a run may not act in the scope whose path `standing` was read along; None if it may."""
    if standing.epoch is None:
        return refuse(ReasonCode.INTENT_MISSING, f"the store has no intent {authority.intent!r}")
    if standing.binding not in (None, records.binding(actor, authority)):
        raise Forbidden(f"run {authority.run} was not issued to {actor!r} with this authority")
    own = next((r for r in standing.revocations if scopes.covers(r.scope, authority.scope)), None)
    if own:
        return _revoked(authority.version, authority.epoch, own, standing.fences)
    if standing.lease != authority.lease:
        return refuse(ReasonCode.LEASE_LOST, "the run's lease has expired", authority.lease, standing.lease)
    if standing.binding is None:
        return refuse(ReasonCode.RUN_ENDED, f"run {authority.run} has ended")
    if closed := _closed(authority.version, authority.epoch, standing.fences):
        return closed
    if standing.revocations:
        return _revoked(authority.version, authority.epoch, standing.revocations[0], standing.fences)
    return None


def open_run(
    keys: IntentKeys,
    origin: Origin,
    request: OpenRun,
    found: tuple[intents.State, Version | None, str | None, Stored[Run] | None],
    now: int,
) -> Plan[Opened]:
    state, past, lease, existing = found
    if (head := state.head) is None:
        raise intents.missing(keys)
    if request.version > (latest := head.current.version):
        raise Conflict(f"intent {keys.id!r} has no version {request.version}; the latest is {latest}", latest)
    actor, version = origin.principal.actor, past or head.current
    intent = intents.view(keys, head, state.holds, version)
    path = state.fences + groups.as_fences(state.groups)
    if existing:
        # A resend. Like a resent admission, it is answered by the fences as they are now.
        issued = _held_by(origin, existing.record).authority
        refusal = _closed(request.version, issued.epoch, path)
        return Plan(Opened(issued, intent, refusal))
    lease_key = keys.partition.lease(keys.tenant, actor, request.session)
    # Derived rather than chosen by the caller, who could otherwise name another process's lease.
    lease_id = lease or hashlib.sha256(f"{lease_key}\0{origin.request}".encode()).hexdigest()[:24]
    authority = Authority(
        keys.id,
        origin.request,
        request.version,
        head.epoch,
        request.scope,
        version.ceiling,
        request.session,
        lease_id,
        groups.generations(state.groups),
        request.labels,
    )
    if refusal := _closed(request.version, head.epoch, path):
        event = history.append(keys, origin, now, EventKind.RUN_REFUSED, authority, **refusal.details())
        return Plan(Opened(refusal=refusal), Txn([intents.unchanged(keys, head)], [event]), remember=True)

    lifetime = moments.from_seconds(request.lease_seconds)
    txn = records.save(keys, None, Run(authority, actor))
    txn.require(intents.unchanged(keys, head), Equals(lease_key, None, lease))
    txn.require(*groups.not_stopped_since(keys, authority.groups))
    txn.write(Keep(lease_key, lease_id, lifetime), *fences.use(keys, request.scope))
    if lease is None:
        expiry = records.lease_expiry(keys.tenant, actor, request.session, lease_id)
        txn.write(expiry.schedule(keys.partition.chores, now + lifetime))
    txn.write(history.append(keys, origin, now, EventKind.RUN_OPENED, authority, run=authority.run))
    return Plan(Opened(authority, intent), txn)


def note_learned(
    keys: IntentKeys, origin: Origin, request: NoteLearned, found: Situation, now: int
) -> Plan[None]:
    if found.stored is None:
        return Plan(None)
    run = _held_by(origin, found.stored.record)
    event = _learned(keys, origin, now, run, request.learned, found.revoked_by)
    if not found.revoked_by or request.window_seconds is None:
        return Plan(None, Txn(writes=[event]), remember=True)
    if run.knows_revoked:
        return Plan(None)
    txn = records.save(keys, found.stored, replace(run, knows_revoked=True))
    txn.write(event)
    if run.live:
        overdue = now + moments.from_seconds(request.window_seconds)
        txn.write(records.stop_window(keys, run.authority.run).schedule(keys.partition.chores, overdue))
    return Plan(None, txn)


def close(
    keys: IntentKeys, origin: Origin, request: CloseRun, found: Situation, now: int
) -> Plan[Revocation | None]:
    if found.stored is None:
        # Its opener gave up waiting, and the open may yet arrive.
        given_up = Opened(refusal=refuse(ReasonCode.RUN_ENDED, "the run was closed before it opened"))
        forestalled = origin.forestall(keys.partition, request.name.run, given_up)
        return Plan(None, Txn([records.unchanged(keys, request.name.run, None)], [forestalled]))
    run = _held_by(origin, found.stored.record)
    if run.state is RunState.ENDED:
        return Plan(found.revoked_by if run.ended_at_epoch else None)
    txn = _end(keys, found, found.stored, RunState.ENDED)
    if request.learned and not run.knows_revoked:
        txn.write(_learned(keys, origin, now, run, request.learned, found.revoked_by))
    ending = "stopped" if found.revoked_by and found.revoked_by.run != run.authority.run else "finished"
    txn.write(
        history.append(keys, origin, now, EventKind.RUN_ENDED, run.authority, ending, run=request.name.run)
    )
    return Plan(found.revoked_by, txn)


def lose(keys: IntentKeys, origin: Origin, found: Situation, now: int) -> Plan[None]:
    """Record that a run's lease has expired."""
    if found.stored is None or not found.stored.record.live:
        return Plan(None)
    authority = found.stored.record.authority
    txn = _end(keys, found, found.stored, RunState.LOST)
    txn.write(
        history.append(keys, origin, now, EventKind.RUN_ENDED, authority, "lease_lost", run=authority.run)
    )
    return Plan(None, txn)


def block(keys: IntentKeys, origin: Origin, found: Situation, now: int) -> Plan[None]:
    """Record that a run's stop window has passed."""
    if found.stored is None or (run := found.stored.record).state is not RunState.RUNNING:
        return Plan(None)
    txn = records.save(keys, found.stored, replace(run, state=RunState.BLOCKED))
    txn.write(history.append(keys, origin, now, EventKind.RUN_BLOCKED, run.authority, run=run.authority.run))
    return Plan(None, txn)


def _closed(version: int, epoch: int, path: Sequence[Fence]) -> Decision | None:
    """Why even a run that began just now could not act here. What lasts longest is said first."""
    holds = [fence.hold for fence in path if fence.hold]
    ended = [hold for hold in holds if hold.kind is not StopKind.PAUSED]
    stale = [fence.replaced_by for fence in path if fence.replaced_by and version < fence.min_version]
    return next((_revoked(version, epoch, cause, path) for cause in ended + stale + holds), None)


def _revoked(version: int, epoch: int, cause: Revocation, path: Sequence[Fence]) -> Decision:
    in_force = any(fence.hold and fence.hold.kind is cause.kind for fence in path)
    valid = fences.min_version(path)
    if version < valid and not in_force:
        message = f"version {version} is stale: it was {cause.describe()}. Plan again against {valid}"
        return refuse(ReasonCode.STALE_VERSION, message, version, valid, revocation=cause)
    current = fences.min_epoch(path)
    if not in_force:
        message = f"the work was {cause.describe()}; that has been lifted, for runs opened since"
        return refuse(ReasonCode.STALE_EPOCH, message, epoch, current, revocation=cause)
    return refuse(_CODES[cause.kind], f"the work was {cause.describe()}", epoch, current, revocation=cause)


def _end(keys: IntentKeys, found: Situation, stored: Stored[Run], state: RunState) -> Txn:
    run = stored.record
    # A lost run that turns up again left the intent when it was lost.
    left_at = run.ended_at_epoch if not run.live else found.epoch if found.revoked_by else 0
    txn = records.save(keys, stored, replace(run, state=state, ended_at_epoch=left_at))
    txn.require(intents.at_epoch(keys, found.epoch))
    return txn


def _learned(
    keys: IntentKeys, origin: Origin, now: int, run: Run, learned: Learned, cause: Revocation | None
) -> Append:
    return history.append(
        keys,
        origin,
        now,
        EventKind.RUN_LEARNED,
        run.authority,
        run=run.authority.run,
        revocation=learned.epoch or (cause.epoch if cause else 0),
        via=learned.via,
        learned_at=moments.to_date(learned.at),
    )


def _held_by(origin: Origin, run: Run) -> Run:
    if run.actor != origin.principal.actor:
        raise Forbidden(f"run {run.authority.run} belongs to {run.actor!r}")
    return run
