"""What can be undone. A compensation is an errand, as a clean-up is, so no earlier fence stops it."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.cleanups import owners
from rescind_fence.cleanups import records as errands
from rescind_fence.cleanups.records import Errand, Progress
from rescind_fence.history import records as history
from rescind_fence.history.model import EventKind
from rescind_fence.intents.model import Level
from rescind_fence.operations import ledger
from rescind_fence.operations import records as operations
from rescind_fence.operations.evidence import Amendment, Exhibit
from rescind_fence.operations.ledger import Record
from rescind_fence.operations.model import EffectSpec, Evidence, Reversibility, State
from rescind_fence.runs.model import Authority, Mandate
from rescind_fence.store.codec import Stored
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Plan, Txn
from rescind_fence.store.values import Boxed
from rescind_fence.tokens.model import UNDO
from rescind_fence.undo.model import Remedy, Undo, UndoEntry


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


def key_for(key: str) -> str:
    return f"undo:{key[:150]}:{limits.digest(key)[:6]}"


def assess(deed: Deed, request: Undo) -> UndoEntry:
    record = deed.stored.record
    remedy, detail = _remedy(deed, named=record.key in (request.keys or ()))
    effect, by = record.deciding.effect, deed.errand.record.key if deed.errand else None
    return UndoEntry(record.key, effect.name, effect.target, remedy, by, detail)


def undo(
    keys: IntentKeys, origin: Origin, request: Undo, deeds: list[Deed], now: int
) -> tuple[list[UndoEntry], Txn]:
    entries, txn = [], Txn()
    for deed in deeds:
        entry, record = assess(deed, request), deed.stored.record
        unknown = deed.compensation is not None and bool(deed.compensation.record.unresolved())
        if not request.dry_run and (
            entry.remedy is Remedy.OFFERED or (entry.remedy is Remedy.FAILED and not unknown)
        ):
            errand = _errand(keys, deed)
            txn.include(errands.save(keys, deed.errand, errand))
            txn.include(operations.save(keys, deed.stored, replace(record, undoing=True)))
            asked: dict[str, Any] = {"key": record.key, "by": errand.key}
            txn.write(
                history.append(
                    keys, origin, now, EventKind.UNDO_REQUESTED, record.deciding, request.reason, **asked
                )
            )
            entry = replace(entry, remedy=Remedy.PENDING, by=errand.key, detail="")
        entries.append(entry)
    if txn.writes:
        txn.write(owners.review(keys, owners.UNDO, now))
    return entries, txn


def undone(keys: IntentKeys, origin: Origin, by: Record, exhibit: Exhibit, now: int) -> Plan[None]:
    """Its compensation has committed."""
    if exhibit.stored is None:
        return Plan(None)
    case = Amendment(keys, origin, exhibit, exhibit.stored.record.deciding, now)
    if not case.advance(State.COMPENSATED, by.deciding.evidence, f"by {by.key}"):
        return Plan(None)
    return case.plan(None, EventKind.UNDONE, by=by.key)


def _remedy(deed: Deed, *, named: bool) -> tuple[Remedy, str]:
    attempt = deed.stored.record.deciding
    effect = attempt.effect
    if attempt.state is State.COMPENSATED:
        reversible = effect.reversibility is Reversibility.REVERSIBLE
        how = "on a person's word" if attempt.evidence is Evidence.ATTESTED else ""
        return Remedy.REVERSED if reversible else Remedy.COMPENSATED, how
    if attempt.state not in (State.COMMITTED, State.PARTIAL):
        return Remedy.UNSETTLED, f"it is {attempt.state}"
    if deed.errand:
        return _progress(deed, deed.errand.record)
    if effect.reversibility is Reversibility.IRREVERSIBLE:
        return Remedy.BEYOND_RECALL, "its effect is irreversible"
    if attempt.needs_person:
        return Remedy.BY_HAND, "it committed more than once"
    if not (effect.compensable or deed.performable) or deed.arguments is None:
        return Remedy.BY_HAND, "its effect has no `compensate`"
    if attempt.chosen_idempotency_key and not named:
        return Remedy.BY_HAND, "its idempotency key may be another intent's too; name its key to undo it"
    return Remedy.OFFERED, ""


def _progress(deed: Deed, errand: Errand) -> tuple[Remedy, str]:
    last = deed.compensation.record.deciding if deed.compensation else None
    if errand.progress is Progress.FAILED and not (last and last.state is State.COMMITTED):
        return Remedy.FAILED, f"{errand.key!r} is {last.state}" if last else ""
    if not deed.performable:
        return (
            Remedy.PENDING,
            f"waiting for a process that has the compensation of {deed.stored.record.deciding.effect.name!r}",
        )
    if errand.progress is Progress.REGISTERED:
        return Remedy.PENDING, "waiting for its turn"
    return (
        Remedy.PENDING,
        f"{errand.key!r} is {last.state}" if last else "not yet admitted; the history has any refusal",
    )


def _errand(keys: IntentKeys, deed: Deed) -> Errand:
    record, arguments = deed.stored.record, deed.arguments[0] if deed.arguments else {}
    attempt, nobody = record.deciding, limits.digest(record.key)
    effect = EffectSpec(attempt.effect.name + UNDO, attempt.effect.target)
    where = attempt.version, attempt.epoch, attempt.scope
    mandate = Mandate(cleanup=True, undoes=record.key)
    authority = Authority(keys.id, nobody, *where, Level.PRIVILEGED, nobody, nobody, mandate=mandate)
    canonical = limits.document("the arguments", arguments, limits.ARGUMENTS_BYTES)
    fingerprint = ledger.fingerprint(effect.name, effect.target, canonical, "")
    forgiven = len(deed.compensation.record.attempts) if deed.compensation else 0
    return Errand(key_for(record.key), authority, effect, fingerprint, deed.sequence, forgiven=forgiven)
