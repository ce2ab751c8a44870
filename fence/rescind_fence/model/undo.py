"""The request to undo operations, and the report of what became of each."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits, scopes
from rescind_fence.requests import OWNERS, Request

_NAMED = 3


class Remedy(StrEnum):
    """What an undo has done, or can do, about one operation."""

    # Its effect is reversible, and the target is as it was.
    REVERSED = "reversed"
    # It happened, and so has something that offsets it.
    COMPENSATED = "compensated"
    # It could be undone, and nobody has asked.
    OFFERED = "offered"
    PENDING = "pending"
    FAILED = "failed"
    # A person has to undo it; `detail` says why.
    BY_HAND = "by_hand"
    # Its effect is irreversible.
    BEYOND_RECALL = "beyond_recall"
    # Nobody knows yet whether it happened.
    UNSETTLED = "unsettled"


class UndoEntry(Struct, frozen=True):
    key: str
    effect: str
    target: str
    remedy: Remedy
    # The key of the operation that undoes it.
    by: str | None = None
    detail: str = ""
    # Refines `by_hand`: it is a tool call that failed, and nothing is known to need undoing.
    call_failed: bool = False


class UndoReport(Struct, frozen=True):
    """What an undo did about each operation. A stop does not keep an undo from being performed."""

    intent: str
    summary: str
    # Nothing is pending or unsettled. What failed, or is beyond recall, still stands.
    finished: bool
    # Latest first, which is the order in which they are undone.
    operations: list[UndoEntry]
    # The length of the history that it covers. An undo with this `as_of` covers no later operation.
    as_of: int = 0


class UndoPage(Struct, frozen=True):
    entries: list[UndoEntry]
    # Its runs may go on, and do more.
    active: bool
    # The place in the history to go on from, backwards.
    before: int | None
    incomplete: bool = False
    # The work had abilities outside the gate.
    unfenced: bool = False
    # The place in the history that this stretch began at.
    as_of: int = 0


class Undo(Request[UndoPage], frozen=True):
    """Works backwards through the history, a stretch at a time. Safe to repeat."""

    method = "intent.undo"
    changes = True
    roles = OWNERS
    intent: str
    scope: str = scopes.ROOT
    keys: tuple[str, ...] | None = None
    effect: str | None = None
    reason: str = ""
    dry_run: bool = False
    before: int | None = None

    def check(self) -> None:
        super().check()
        limits.names("key", self.keys or (), limits.NAMED_KEYS)
        limits.name("effect name", "any" if self.effect is None else self.effect)
        limits.between("before", self.before, 1, 2**48)


_SENTENCES = {
    Remedy.BEYOND_RECALL: "Beyond recall",
    Remedy.FAILED: "The undo failed, or its outcome is unknown",
    Remedy.BY_HAND: "For a person to undo",
    Remedy.UNSETTLED: "Not settled, so not yet undone",
    Remedy.PENDING: "Still to be undone",
    Remedy.OFFERED: "Can be undone",
    Remedy.COMPENSATED: "Took effect, and offset since",
    Remedy.REVERSED: "Reversed",
}
_CALL_FAILED = "Failed with an error, so not undone, and may have taken effect in part"


def report(intent: str, entries: Sequence[UndoEntry], last: UndoPage, as_of: int = 0) -> UndoReport:
    """It leads with what still stands."""
    sentences = []
    kinds = [
        (words, [e for e in entries if e.remedy is remedy and not e.call_failed])
        for remedy, words in _SENTENCES.items()
    ]
    for words, alike in (*kinds, (_CALL_FAILED, [entry for entry in entries if entry.call_failed])):
        if names := [f"{entry.effect} {entry.key!r}" for entry in alike]:
            rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            sentences.append(f"{words}: {', '.join(names[:_NAMED])}{rest}.")
    sentences = sentences or ["No operation that took effect fits, so there is nothing to undo."]
    if last.incomplete:
        sentences.append("The store lost data, so more may have taken effect than is known here.")
    if last.unfenced:
        sentences.append("What was done outside the gate is not known, and is not undone.")
    if last.active:
        sentences.append("The work has not been stopped, and may do more.")
    finished = not any(entry.remedy in (Remedy.PENDING, Remedy.UNSETTLED) for entry in entries)
    return UndoReport(intent, " ".join(sentences), finished, list(entries), as_of)
