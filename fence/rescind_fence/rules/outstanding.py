"""Which undos and clean-ups have gone wrong, and how to say so."""

from collections.abc import Sequence

from rescind_fence import limits
from rescind_fence.model.operations import State
from rescind_fence.model.outstanding import Setback
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.records.ledger import Record


def setback(job: CleanupJob, tried: Record | None, original: Record | None) -> Setback | None:
    """`tried` is the job's own operation, and `original` is what an undo is to take back."""
    last = tried.deciding if tried else None
    # A person may have settled either since the job was given up.
    if (last and last.state is State.COMMITTED and not last.needs_person) or (
        original and not original.to_be_undone
    ):
        return None
    in_doubt = bool(last and last.unresolved and last.state is not State.IN_FLIGHT)
    if not (in_doubt or job.progress is Progress.FAILED):
        return None
    key, effect = (original.key, original.deciding.effect) if original else (job.key, job.effect)
    detail = limits.clip(job.refusal or (last.detail if last else ""))
    return Setback(key, effect.name, original is not None, in_doubt, tried.key if tried else None, detail)


def describe(setbacks: Sequence[Setback]) -> list[str]:
    return [
        (f"the undo of {each.effect} {each.key!r}" if each.undo else f"the clean-up {each.effect}")
        + (" has an unknown outcome" if each.in_doubt else " failed")
        for each in setbacks
    ]
