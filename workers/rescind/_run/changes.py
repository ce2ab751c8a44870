"""From the arguments that describe a change to the requests that carry it."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

from rescind import _values
from rescind._values import choice, sequence
from rescind._values.options import require_known
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.history import Source
from rescind_fence.model.intents import Blocker, Change, Level, Remainder, StopKind, Wanted
from rescind_fence.model.patches import Patch


class Changes(TypedDict, total=False):
    objective: str
    # Merged into the parameters that there are. None removes one.
    parameters: Mapping[str, Any]
    add_constraints: Sequence[str]
    remove_constraints: Sequence[str]
    ceiling: Level | str
    # None removes it.
    deadline: datetime | None
    needs: Sequence[str]
    done_when: Sequence[str]


def change(id: str, scope: str, reason: str, expected_version: int | None, source: str | None) -> Change:
    chosen = None if source is None else choice(Source, "source", source)
    return Change(id, scope, reason, expected_version, chosen)


def wanted(
    objective: str | None,
    parameters: Mapping[str, Any] | None = None,
    constraints: Sequence[str] | None = None,
    ceiling: str | None = None,
    deadline: datetime | None = None,
    needs: Sequence[str] | None = None,
    done_when: Sequence[str] | None = None,
) -> Wanted:
    limits.moment("the deadline", deadline)
    plain = _values.plain("the parameters", parameters)
    if not isinstance(parameters, Mapping | None) and not isinstance(plain, dict):
        raise Invalid('the parameters must be an object, such as {"city": "Porto"}')
    return Wanted(
        objective,
        plain,
        None if constraints is None else sequence("constraints", constraints),
        None if ceiling is None else choice(Level, "ceiling", ceiling),
        deadline,
        None if needs is None else sequence("needs", needs),
        None if done_when is None else sequence("done_when", done_when),
    )


def patch_of(changes: Changes) -> Patch:
    require_known(changes, Changes)
    get = dict[str, Any](changes).get
    given = wanted(
        get("objective"),
        get("parameters"),
        None,
        get("ceiling"),
        get("deadline"),
        get("needs"),
        get("done_when"),
    )
    return Patch(
        objective=given.objective,
        parameters={} if given.parameters is None else given.parameters,
        add_constraints=sequence("add_constraints", get("add_constraints", ())),
        remove_constraints=sequence("remove_constraints", get("remove_constraints", ())),
        ceiling=given.ceiling,
        deadline=given.deadline,
        no_deadline="deadline" in changes and given.deadline is None,
        needs=given.needs,
        done_when=given.done_when,
    )


def completion(needs: str | None, owner: str | None) -> tuple[StopKind, Remainder | None]:
    if needs is None and owner is None:
        return StopKind.COMPLETED, None
    return StopKind.CONDITIONALLY_COMPLETE, Remainder(needs=needs or "", owner=owner or "")


def ending(how: str, tried: Sequence[str]) -> tuple[StopKind, Remainder | None]:
    if how not in (StopKind.ALREADY_SATISFIED, StopKind.UNACHIEVABLE):
        raise Invalid(
            f"work ends as already_satisfied or unachievable, not {how!r}; see complete, block and cancel"
        )
    return StopKind(how), Remainder(tried=sequence("tried", tried)) if tried else None


def block(blocker: str, needs: str, tried: Sequence[str]) -> tuple[StopKind, Remainder]:
    return StopKind.BLOCKED, Remainder(choice(Blocker, "blocker", blocker), sequence("tried", tried), needs)
