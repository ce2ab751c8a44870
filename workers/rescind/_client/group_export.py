"""A group's outcomes as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from rescind_fence.model.operations import State
from rescind_fence.model.receipts import MemberOutcome

_FACTS = "needs_person", "certain", "fenced", "stop", "actor", "at", "reopened_since"
_FORMULA_STARTS = "=", "+", "-", "@"


def heading() -> str:
    # Without the mark, Excel reads UTF-8 in the local code page.
    return "\ufeff" + _line(["intent", "outcome", *State, *_FACTS])


def row(member: MemberOutcome) -> str:
    facts = {name: getattr(member, name) for name in _FACTS} | {"at": member.at.isoformat()}
    return _line([member.intent, member.outcome, *(member.counts[state] for state in State), *facts.values()])


def damaged(id: str) -> str:
    return _line([id, "damaged", *[""] * (len(State) + len(_FACTS))])


def _line(cells: Iterable[object]) -> str:
    # Text is quoted, since some spreadsheets split at semicolons too.
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
    return out.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
