"""What keeps effects out of a scope without stopping its runs: a request's hold, or a withheld effect."""

from collections.abc import Sequence
from typing import Any

from rescind_fence import scopes
from rescind_fence.model.inbox import Approval
from rescind_fence.model.notes import Constraint
from rescind_fence.transactions import IntentKeys, Query, codec, index, queries
from rescind_fence.transactions.steps import Empty, Guard, Join, Span

# How many one decision looks at. With that many, it refuses.
VIEW = 256
_HOLD = "bar"
ALL = index.beneath(_HOLD, scopes.ROOT)
_EITHER: Any = Approval | Constraint

EffectHolds = Sequence[tuple[str, Approval | Constraint]]


def entry(scope: str, field: str) -> str:
    """`field` is where the approval or the constraint is stored among the intent's values."""
    return index.member(_HOLD, scope, 0, field)


def above(keys: IntentKeys, scope: str) -> Query[list[tuple[str, Approval | Constraint]]]:
    return queries.rows(Join(keys.index, _spans(scope), VIEW, keys.values), codec.parser(_EITHER))


def none_but(keys: IntentKeys, scope: str, seen: EffectHolds) -> list[Guard]:
    return [Empty(keys.index, span, [member for member, _ in seen]) for span in _spans(scope)]


def _spans(scope: str) -> list[Span]:
    return [index.at(_HOLD, each) for each in scopes.path(scope)]
