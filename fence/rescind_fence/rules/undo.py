"""What can be undone. A compensation is an errand, as a clean-up is, so no earlier fence stops it."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import EffectSpec, Evidence, Reversibility, State
from rescind_fence.model.runs import Authority, Mandate
from rescind_fence.model.tokens import UNDO
from rescind_fence.model.undo import Remedy, Undo, UndoEntry
from rescind_fence.records import artifacts, history, ledger, operations, ownership
from rescind_fence.records import cleanups as errands
from rescind_fence.records.cleanups import Errand, Progress
from rescind_fence.records.ledger import Record
from rescind_fence.rules.evidence import Amendment, Exhibit
from rescind_fence.transactions.codec import Stored
from rescind_fence.transactions.context import RequestContext
from rescind_fence.transactions.keys import IntentKeys
from rescind_fence.transactions.txn import Plan, Txn
from rescind_fence.transactions.values import Boxed


class Deed(NamedTuple):
    """An operation, with whatever has been done about undoing it."""

    # Where its admission is in the history.
    sequence: int
    stored: Stored[Record]
    errand: Stored[Errand] | None
    compensation: Stored[Record] | None
    arguments: Boxed
    # A connected process has its compensation.
    performable: bool

    @property
    def asked(self) -> Errand | None:
        """An errand for an attempt that never landed says nothing of a later one."""
        return self.errand.record if self.errand and self.stored.record.undoing else None


def key_for(key: str) -> str:
    return f"undo:{key[:150]}:{limits.digest(key)}"


def assess(deed: Deed, request: Undo) -> UndoEntry:
    record = deed.stored.record
    remedy, detail = _remedy(deed, request)
    effect, by = record.deciding.effect, deed.asked.key if deed.asked else None
    return UndoEntry(record.key, effect.name, effect.target, remedy, by, detail, record.deciding.failed)


def undo(
    keys: IntentKeys, ctx: RequestContext, request: Undo, deeds: list[Deed], now: int
) -> tuple[list[UndoEntry], Txn]:
    entries, txn = [], Txn()
    for deed in deeds:
        entry, record = assess(deed, request), deed.stored.record
        unknown = deed.compensation is not None and bool(deed.compensation.record.unresolved())
        # One that may yet land keeps its place in the line, or what came before it would be undone first.
        might = entry.remedy is Remedy.UNSETTLED and not deed.asked and _bar(deed, request) is None
        again = entry.remedy is Remedy.FAILED and not unknown
        if not request.dry_run and (entry.remedy is Remedy.OFFERED or might or again):
            errand = _errand(keys, ctx, deed)
            txn.include(errands.save(keys, deed.errand, errand))
            txn.include(operations.save(keys, deed.stored, replace(record, undoing=True)))
            asked: dict[str, Any] = {"key": record.key, "by": errand.key}
            txn.write(
                history.append(
                    keys, ctx, now, EventKind.UNDO_REQUESTED, record.deciding, request.reason, **asked
                )
            )
            entry = replace(entry, remedy=entry.remedy if might else Remedy.PENDING, by=errand.key, detail="")
        entries.append(entry)
    if txn.writes:
        txn.write(*artifacts.undoing(keys))
        txn.write(ownership.review(keys, ownership.UNDO, now))
    return entries, txn


def undone(keys: IntentKeys, ctx: RequestContext, by: Record, exhibit: Exhibit, now: int) -> Plan[None]:
    """Its compensation has committed."""
    if exhibit.stored is None:
        return Plan(None)
    case = Amendment(keys, ctx, exhibit, exhibit.stored.record.deciding, now)
    if not case.compensate(by.deciding.evidence, f"by {by.key}"):
        return Plan(None)
    return case.plan(None, EventKind.UNDONE, by=by.key)


def verdict(original: Stored[Record] | None) -> Progress | None:
    """Whether an undo whose turn has come is to be performed, is needless, or has to wait."""
    if original is None or not original.record.undoing:
        return Progress.DONE
    if original.record.to_be_undone:
        return Progress.FAILED if original.record.duplicated else Progress.DUE
    return None if original.record.unresolved() else Progress.DONE


def _remedy(deed: Deed, request: Undo) -> tuple[Remedy, str]:
    attempt = deed.stored.record.deciding
    if attempt.state is State.COMPENSATED:
        reversible = attempt.effect.reversibility is Reversibility.REVERSIBLE
        how = "on a person's word" if attempt.evidence is Evidence.ATTESTED else ""
        return Remedy.REVERSED if reversible else Remedy.COMPENSATED, how
    if attempt.failed:
        return Remedy.BY_HAND, "it failed, and whether it changed anything first is not known"
    if attempt.state not in (State.COMMITTED, State.PARTIAL):
        then = "; it is undone if it turns out to have landed, and earlier ones wait" if deed.asked else ""
        return Remedy.UNSETTLED, f"it is {attempt.state}{then}"
    if deed.stored.record.duplicated:
        return Remedy.BY_HAND, "it committed more than once"
    if deed.asked and (found := _progress(deed, deed.asked)):
        return found
    return _bar(deed, request) or (Remedy.OFFERED, "")


def _bar(deed: Deed, request: Undo) -> tuple[Remedy, str] | None:
    record, effect = deed.stored.record, deed.stored.record.deciding.effect
    if effect.reversibility is Reversibility.IRREVERSIBLE:
        return Remedy.BEYOND_RECALL, "its effect is irreversible"
    if not (effect.compensable or deed.performable) or deed.arguments is None:
        return Remedy.BY_HAND, "its effect has no `compensate`"
    if record.deciding.chosen_idempotency_key and record.key not in (request.keys or ()):
        return Remedy.BY_HAND, "its idempotency key may be another intent's too; name its key to undo it"
    return None


def _progress(deed: Deed, errand: Errand) -> tuple[Remedy, str] | None:
    """None if it was given up as needless, and the operation has landed since."""
    last = deed.compensation.record.deciding if deed.compensation else None
    if last and last.state is State.COMMITTED:
        return Remedy.PENDING, f"{errand.key!r} has committed"
    latest = errand.refusal or (f"{errand.key!r} is {last.state}" if last else "")
    if errand.progress in (Progress.FAILED, Progress.DONE):
        return (Remedy.FAILED, latest) if errand.progress is Progress.FAILED else None
    if errand.progress is Progress.REGISTERED:
        return Remedy.PENDING, "waiting for its turn"
    effect = deed.stored.record.deciding.effect.name
    return (
        Remedy.PENDING,
        latest or f"waiting for a connected process that has the compensation of {effect!r}",
    )


def _errand(keys: IntentKeys, ctx: RequestContext, deed: Deed) -> Errand:
    record, arguments = deed.stored.record, deed.arguments[0] if deed.arguments else {}
    attempt, nobody = record.deciding, limits.digest(record.key, ctx.request)
    effect = EffectSpec(attempt.effect.name + UNDO, attempt.effect.target)
    where = attempt.version, attempt.epoch, attempt.scope
    mandate = Mandate(cleanup=True, undoes=record.key)
    authority = Authority(keys.id, nobody, *where, Level.PRIVILEGED, nobody, nobody, mandate=mandate)
    fingerprint = ledger.call_fingerprint(effect, arguments)
    forgiven = len(deed.compensation.record.attempts) if deed.compensation else 0
    return Errand(key_for(record.key), authority, effect, fingerprint, deed.sequence, forgiven=forgiven)
