"""Amendments: a patch on the version that is current. Whatever it does not mention is kept."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import Change, Intent, Level, Version, Wanted
from rescind_fence.requests import STEERERS, Priority, Request


class Patch(Struct, frozen=True, omit_defaults=True):
    """The changes that an amendment makes. Whatever it does not mention is kept."""

    objective: str | None = None
    # A JSON merge patch (RFC 7386): objects are merged, and null removes.
    parameters: dict[str, Any] = field(default_factory=dict)
    add_constraints: tuple[str, ...] = ()
    remove_constraints: tuple[str, ...] = ()
    ceiling: Level | None = None
    deadline: datetime | None = None
    # Removes the deadline.
    no_deadline: bool = False
    # The labels that workers must have. `done_when` names the checks that complete the intent.
    needs: tuple[str, ...] | None = None
    done_when: tuple[str, ...] | None = None

    def check(self) -> None:
        """Raise `Invalid` if the patch is empty, contradicts itself, or is past a limit."""
        if self == Patch():
            raise Invalid("the amendment names nothing to change")
        if self.deadline and self.no_deadline:
            raise Invalid("the amendment both sets the deadline and removes it")
        if both := set(self.add_constraints) & set(self.remove_constraints):
            raise Invalid(f"the constraint {limits.clip(min(both))!r} is both added and removed")
        if not all(constraint.strip() for constraint in self.add_constraints):
            raise Invalid("a constraint is empty")
        self._wanted(self.parameters, self.add_constraints + self.remove_constraints).check()

    def on(self, version: Version) -> Wanted:
        """The fields that a version would have after this patch. Nothing is stored."""
        # Or a misspelling would leave in force what its author believes to be gone.
        if missing := [text for text in self.remove_constraints if text not in version.constraints]:
            raise Invalid(
                f"version {version.version} has no constraint {limits.clip(missing[0])!r} to remove"
            )
        constraints = dict.fromkeys((*version.constraints, *self.add_constraints))
        kept = tuple(text for text in constraints if text not in self.remove_constraints)
        wanted = self._wanted(_merged(version.parameters, self.parameters), kept)
        wanted.check()
        return wanted

    def _wanted(self, parameters: dict[str, Any], constraints: tuple[str, ...]) -> Wanted:
        rest = self.ceiling, self.deadline, self.needs, self.done_when, self.no_deadline
        return Wanted(self.objective, parameters, constraints, *rest)


class Amend(Request[Intent], frozen=True):
    method = "intent.amend"
    changes = True
    roles = STEERERS
    priority = Priority.STOP
    change: Change
    patch: Patch

    def check(self) -> None:
        self.change.check_versioned()
        self.patch.check()


def _merged(value: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = dict(value) if isinstance(value, dict) else {}
    for name, inner in patch.items():
        if inner is None:
            merged.pop(name, None)
        else:
            merged[name] = _merged(merged.get(name), inner)
    return merged
