"""Saying what a step, an artifact or a cached value depends on."""

from collections.abc import Iterable, Sequence

from rescind import _values
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import ARGUMENTS, POLICY, VERSION, Artifact, Dependencies, StateRef
from rescind_fence.model.differences import FIELDS, PARAMETER
from rescind_fence.model.intents import Version

Dependency = str | StateRef | Artifact
_WHOLE = (*FIELDS, VERSION, POLICY, ARGUMENTS)


class Step:
    """A step's name with its dependencies, for `Run.step`, so that its result can outlive a version.

    The step runs again when its arguments change, or anything in `depends_on` does: a part of the intent such
    as `"parameters.city"`, a `StateRef`, an `Artifact` or an earlier `Step`.
    """

    def __init__(self, name: str, depends_on: "Sequence[Dependency | Step]") -> None:
        self.name, self.depends_on = name, _values.sequence("depends_on", depends_on)


def declared(version: Version, given: Iterable[object]) -> Dependencies:
    found, listed = Dependencies(), _values.sequence("depends_on", given)
    limits.count("dependencies", len(listed), limits.DEPENDENCIES)
    for each in listed:
        if isinstance(each, str):
            found |= Dependencies(parts=(_part(version, each),))
        elif isinstance(each, StateRef):
            found |= Dependencies(states=(each,))
        elif isinstance(each, Artifact):
            found |= Dependencies(artifacts=(each.id,))
        else:
            hint = "parts of the intent by name, StateRefs and Artifacts (and in a Step, earlier Steps)"
            raise Invalid(f"depends_on takes {hint}, not {type(each).__name__}")
    return found


def state_ref(resource: str, reference: object) -> StateRef:
    if isinstance(reference, bool) or not isinstance(reference, str | int):
        raise Invalid(f"a state reference is text or a whole number, not {type(reference).__name__}")
    (made := StateRef(resource, str(reference))).check()
    return made


def _part(version: Version, name: str) -> str:
    """A misspelt part would never change, and so would keep for ever what should be done again."""
    parameter = name.removeprefix(PARAMETER)
    if name in _WHOLE or (name.startswith(PARAMETER) and parameter in version.parameters):
        return name
    if not name.startswith(PARAMETER):
        raise Invalid(
            f"{name!r} is not a part of an intent; those are {', '.join(_WHOLE)} and parameters.NAME"
        )
    if name.endswith("?"):
        return name[:-1]
    known = ", ".join(map(repr, list(version.parameters)[:10])) or "none"
    raise Invalid(
        f"version {version.version} has no parameter {parameter!r} (it has {known}); "
        f"to depend on one that may be absent, write {name + '?'!r}"
    )
