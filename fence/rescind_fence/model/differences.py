"""Compares two versions of an intent field by field. It does not interpret their words."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Conflict
from rescind_fence.model.intents import Intent, Relation, Version

FIELDS = ("objective", "parameters", "constraints", "ceiling", "deadline", "needs", "done_when")
PARAMETER = "parameters."
CONSTRAINT = "constraints."


class Guidance(StrEnum):
    """What to do with an existing plan after a change. It is advice, and permits nothing."""

    KEEP_PLAN = "keep_plan"
    REVIEW_PLAN = "review_plan"
    REPLAN_REQUIRED = "replan_required"
    # The change is only someone's words, which a person has to interpret.
    HUMAN_REQUIRED = "human_required"
    STOP = "stop"


GUIDANCE = {
    Relation.IDENTICAL: Guidance.KEEP_PLAN,
    Relation.NARROWER: Guidance.REVIEW_PLAN,
    Relation.BROADER: Guidance.REVIEW_PLAN,
    Relation.MODIFIED: Guidance.REPLAN_REQUIRED,
    Relation.CONFLICTING: Guidance.REPLAN_REQUIRED,
    Relation.CANCELLED: Guidance.STOP,
}


class PartChange(Struct, frozen=True):
    # A field, "parameters.NAME", or for each constraint that came or went, "constraints".
    part: str
    # None where it is absent.
    before: Any
    after: Any


class Difference(Struct, frozen=True):
    """How two versions of an intent differ, part by part, and what that means for a plan."""

    old_version: int
    new_version: int
    relation: Relation
    guidance: Guidance
    changes: list[PartChange]
    # The part of the intent that the newer version's change applied to.
    scope: str


def parts(version: Version) -> dict[str, Any]:
    """Each thing that a change can set on its own, where it has a value."""
    plain = {name: getattr(version, name) for name in FIELDS if name not in ("parameters", "constraints")}
    return {
        **{name: value for name, value in plain.items() if value},
        **{PARAMETER + name: value for name, value in version.parameters.items()},
        **{CONSTRAINT + text: text for text in version.constraints},
    }


def changed(before: Version, after: Version) -> list[str]:
    old, new = parts(before), parts(after)
    # As JSON, in which true is not 1.
    return [
        part
        for part in old | new
        if part not in old
        or part not in new
        or (old[part] is not new[part] and limits.digest(old[part]) != limits.digest(new[part]))
    ]


def provenance(before: Version, after: Version) -> dict[str, int]:
    moved = set(changed(before, after))
    return {p: after.version if p in moved else before.set_by.get(p, after.version) for p in parts(after)}


def between(before: Version, after: Version) -> Difference:
    if isinstance(after, Intent) and after.erased_at:
        # They would look alike. How each differed from the one before it was noted at the time.
        if after.version != before.version + 1 or after.relation is None:
            raise Conflict(f"intent {after.id!r} was erased, so only a version and the next can be compared")
        return Difference(
            before.version, after.version, after.relation, GUIDANCE[after.relation], [], after.scope
        )
    old, new = parts(before), parts(after)
    changes = [
        PartChange("constraints" if part.startswith(CONSTRAINT) else part, old.get(part), new.get(part))
        for part in changed(before, after)
    ]
    found = {_relation(change) for change in changes} or {Relation.IDENTICAL}
    if after.relation is Relation.CANCELLED and after.version > before.version:
        relation = Relation.CANCELLED
    elif len(found) == 1:
        [relation] = found
    else:
        relation = Relation.CONFLICTING if Relation.CONFLICTING in found else Relation.MODIFIED
    return Difference(before.version, after.version, relation, GUIDANCE[relation], changes, after.scope)


def _relation(change: PartChange) -> Relation:
    part, before, after = change.part, change.before, change.after
    if part == "constraints":
        narrower = before is None
    elif part == "ceiling":
        narrower = before.exceeds(after)
    elif part == "deadline":
        narrower = before is None or (after is not None and after < before)
    else:
        # A shorter list may allow less or forbid less, so only a plain value is known to exclude another.
        replaced = all(isinstance(value, str | int | float) for value in (before, after))
        return Relation.CONFLICTING if replaced and part.startswith(PARAMETER) else Relation.MODIFIED
    return Relation.NARROWER if narrower else Relation.BROADER
