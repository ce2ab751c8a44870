"""The latest operations that gave each name as what they replace.

The members are not among a record's own, so a replica that does not know of them leaves them alone.
"""

from collections.abc import Sequence

from rescind_fence import limits
from rescind_fence.model.operations import SHARED_NAMES, Admit, State
from rescind_fence.records import operations
from rescind_fence.records.ledger import Record
from rescind_fence.transactions import IntentKeys, Query, Stored, constant, index
from rescind_fence.transactions.steps import Add, Empty, Guard, Remove, Span, Write

# For each name. Whatever is dropped was settled, and a later call had faced it.
KEPT = 8
# With room for admissions that were put back after a loss, which drop nothing.
_VIEW = 4 * KEPT * SHARED_NAMES

Rows = Sequence[tuple[str, Stored[Record]]]


def read(keys: IntentKeys, request: Admit) -> Query[list[tuple[str, Stored[Record]]]]:
    return operations.indexed(keys, spans, _VIEW) if (spans := _spans(request)) else constant([])


def none_but(keys: IntentKeys, request: Admit, seen: Rows) -> list[Guard]:
    members = [member for member, _ in seen]
    return [
        *(Empty(keys.index, span, members) for span in _spans(request)),
        *(operations.unchanged(keys, stored.record.key, stored) for _, stored in seen),
    ]


def add(keys: IntentKeys, request: Admit, seen: Rows = ()) -> list[Write]:
    writes: list[Write] = []
    for prefix in _prefixes(request):
        own = prefix + request.key
        others = sorted((row for row in seen if row[0].startswith(prefix) and row[0] != own), key=_worth)
        writes += [Add(keys.index, own), *(Remove(keys.index, member) for member, _ in others[: 1 - KEPT])]
    return writes


def _worth(row: tuple[str, Stored[Record]]) -> tuple[bool, bool, int]:
    """No number of calls that did nothing pushes out one that did something."""
    attempt = row[1].record.deciding
    return attempt.state is State.COMMITTED, attempt.failed, attempt.admitted_at


def _prefixes(request: Admit) -> list[str]:
    names = dict.fromkeys(request.replaces) if request.shares_names else ()
    return [index.join("replaces", limits.digest(name)[:24], "") for name in names]


def _spans(request: Admit) -> list[Span]:
    return [index.starting(prefix) for prefix in _prefixes(request)]
