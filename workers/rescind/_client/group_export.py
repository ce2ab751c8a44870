"""A group's outcomes as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from rescind_fence.model.operations import State
from rescind_fence.model.receipts import MemberOutcome

_FACTS = "needs_person", "certain", "fenced", "stop", "actor", "at", "reopened_since", "resumed_since"
_COLUMNS = "intent", "outcome", *State, *_FACTS, "archived"
_FORMULA_STARTS = "=", "+", "-", "@"


def heading() -> str:
    # Without the mark, Excel reads UTF-8 in the local code page.
    return "\ufeff" + _line(_COLUMNS)


def row(member: MemberOutcome) -> str:
    facts = {name: getattr(member, name) for name in _FACTS} | {"at": member.at.isoformat()}
    counts = {state.value: member.counts[state] for state in State}
    return _row(intent=member.intent, outcome=member.outcome, **counts, **facts)


def damaged(id: str) -> str:
    return _row(intent=id, outcome="damaged", certain=False)


def archived(count: int) -> str:
    return _row(outcome="archived", certain=False, archived=count)


def _row(**cells: object) -> str:
    return _line(cells.get(column, "") for column in _COLUMNS)


def _line(cells: Iterable[object]) -> str:
    # Text is quoted, since some spreadsheets split at semicolons too.
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
    return out.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
