"""What can be undone. A compensation is a clean-up job, so no earlier fence stops it."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import EffectSpec, Evidence, Reversibility, State
from rescind_fence.model.runs import Authority, Mandate
from rescind_fence.model.tokens import UNDO
from rescind_fence.model.undo import Remedy, Undo, UndoEntry
from rescind_fence.records import artifacts, cleanups, history, ledger, operations, ownership
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.values import Boxed


class UndoCandidate(NamedTuple):
    """An operation, with whatever has been done about undoing it."""

    # Where its admission is in the history.
    sequence: int
    stored: Stored[ledger.Record]
    cleanup: Stored[CleanupJob] | None
    compensation: Stored[ledger.Record] | None
    arguments: Boxed
    # A connected process has its compensation.
    performable: bool

    @property
    def asked(self) -> CleanupJob | None:
        """A job for an attempt that never landed says nothing of a later one."""
        return self.cleanup.record if self.cleanup and self.stored.record.undoing else None


def key_for(key: str) -> str:
    return f"undo:{key[:150]}:{limits.digest(key)}"


def assess(candidate: UndoCandidate, request: Undo) -> UndoEntry:
    record = candidate.stored.record
    remedy, detail = _remedy(candidate, request)
    effect, by = record.deciding.effect, candidate.asked.key if candidate.asked else None
    return UndoEntry(record.key, effect.name, effect.target, remedy, by, detail, record.deciding.failed)


def undo(
    keys: IntentKeys, ctx: RequestContext, request: Undo, candidates: list[UndoCandidate], now: int
) -> tuple[list[UndoEntry], Txn]:
    entries, txn = [], Txn()
    for candidate in candidates:
        entry, record = assess(candidate, request), candidate.stored.record
        unknown = candidate.compensation is not None and bool(candidate.compensation.record.unresolved())
        # One that may yet land keeps its place in the queue, or what came before it would be undone first.
        might = (
            entry.remedy is Remedy.UNSETTLED and not candidate.asked and _obstacle(candidate, request) is None
        )
        again = entry.remedy is Remedy.FAILED and not (unknown or record.deciding.erased)
        if not request.dry_run and (entry.remedy is Remedy.OFFERED or might or again):
            cleanup = _cleanup_job(keys, ctx, candidate)
            txn.include(cleanups.save(keys, candidate.cleanup, cleanup))
            txn.include(operations.save(keys, candidate.stored, replace(record, undoing=True)))
            event = partial(history.append, keys, ctx, now, EventKind.UNDO_REQUESTED, record.deciding)
            txn.write(event(request.reason, key=record.key, by=cleanup.key))
            entry = replace(
                entry, remedy=entry.remedy if might else Remedy.PENDING, by=cleanup.key, detail=""
            )
        entries.append(entry)
    if txn.writes:
        txn.write(*artifacts.undoing(keys))
        txn.write(ownership.review(keys, ownership.UNDO, now))
    return entries, txn


def undone(
    keys: IntentKeys, ctx: RequestContext, by: ledger.Record, snapshot: OperationSnapshot, now: int
) -> Plan[None]:
    """Its compensation has committed."""
    if snapshot.stored is None:
        return Plan(None)
    update = AttemptUpdate(keys, ctx, snapshot, snapshot.stored.record.deciding, now)
    if not update.compensate(by.deciding.evidence, f"by {by.key}"):
        return Plan(None)
    return update.plan(None, EventKind.UNDONE, by=by.key)


def verdict(original: Stored[ledger.Record] | None) -> Progress | None:
    """Whether an undo whose turn has come is to be performed, is needless, or has to wait."""
    if original is None or not original.record.undoing:
        return Progress.DONE
    if original.record.to_be_undone:
        return Progress.FAILED if original.record.duplicated else Progress.DUE
    return None if original.record.unresolved() else Progress.DONE


def _remedy(candidate: UndoCandidate, request: Undo) -> tuple[Remedy, str]:
    attempt = candidate.stored.record.deciding
    if attempt.state is State.COMPENSATED:
        reversible = attempt.effect.reversibility is Reversibility.REVERSIBLE
        how = "on a person's word" if attempt.evidence is Evidence.ATTESTED else ""
        return Remedy.REVERSED if reversible else Remedy.COMPENSATED, how
    if attempt.failed:
        return Remedy.BY_HAND, "it failed, and whether it changed anything first is not known"
    if attempt.state not in (State.COMMITTED, State.PARTIAL):
        then = (
            "; it is undone if it turns out to have landed, and earlier ones wait" if candidate.asked else ""
        )
        return Remedy.UNSETTLED, f"it is {attempt.state}{then}"
    if candidate.stored.record.duplicated:
        return Remedy.BY_HAND, "it committed more than once"
    if candidate.asked and (found := _progress(candidate, candidate.asked)):
        return found
    return _obstacle(candidate, request) or (Remedy.OFFERED, "")


def _obstacle(candidate: UndoCandidate, request: Undo) -> tuple[Remedy, str] | None:
    record, effect = candidate.stored.record, candidate.stored.record.deciding.effect
    if effect.reversibility is Reversibility.IRREVERSIBLE:
        return Remedy.BEYOND_RECALL, "its effect is irreversible"
    if record.deciding.erased:
        return Remedy.BY_HAND, "its arguments were erased"
    if not (effect.compensable or candidate.performable) or candidate.arguments is None:
        return Remedy.BY_HAND, "its effect has no `compensate`"
    if record.deciding.chosen_idempotency_key and record.key not in (request.keys or ()):
        return Remedy.BY_HAND, "its idempotency key may be another intent's too; name its key to undo it"
    return None


def _progress(candidate: UndoCandidate, cleanup: CleanupJob) -> tuple[Remedy, str] | None:
    """None if it was given up as needless, and the operation has landed since."""
    last = candidate.compensation.record.deciding if candidate.compensation else None
    if last and last.state is State.COMMITTED:
        return Remedy.PENDING, f"{cleanup.key!r} has committed"
    said = f": {limits.clip(last.detail)}" if last and last.detail else ""
    latest = cleanup.refusal or (f"{cleanup.key!r} is {last.state}{said}" if last else "")
    if cleanup.progress in (Progress.FAILED, Progress.DONE):
        return (Remedy.FAILED, latest) if cleanup.progress is Progress.FAILED else None
    if cleanup.progress is Progress.REGISTERED:
        return Remedy.PENDING, "waiting for its turn"
    effect = candidate.stored.record.deciding.effect.name
    return (
        Remedy.PENDING,
        latest or f"waiting for a connected process that has the compensation of {effect!r}",
    )


def _cleanup_job(keys: IntentKeys, ctx: RequestContext, candidate: UndoCandidate) -> CleanupJob:
    record, arguments = candidate.stored.record, candidate.arguments[0] if candidate.arguments else {}
    attempt, nobody = record.deciding, limits.digest(record.key, ctx.request)
    effect = EffectSpec(attempt.effect.name + UNDO, attempt.effect.target)
    where = attempt.version, attempt.epoch, attempt.scope
    mandate = Mandate(cleanup=True, undoes=record.key)
    authority = Authority(keys.id, nobody, *where, Level.PRIVILEGED, nobody, nobody, mandate=mandate)
    fingerprint = ledger.call_fingerprint(effect, arguments)
    forgiven = len(candidate.compensation.record.attempts) if candidate.compensation else 0
    return CleanupJob(
        key_for(record.key), authority, effect, fingerprint, candidate.sequence, forgiven=forgiven
    )
