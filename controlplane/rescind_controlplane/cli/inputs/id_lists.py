"""Reading intents or operations from a file as people save them: a plain list, or a spreadsheet's CSV."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from rescind import connect
from rescind._client import bulk
from rescind_controlplane.cli.inputs import list_rows, list_tables
from rescind_controlplane.cli.inputs.list_tables import ID_HEADINGS, Columns, SkippedRow, plain
from rescind_fence import wire
from rescind_fence.errors import Forbidden, Invalid, NotFound, Unavailable
from rescind_fence.model.operations import ATTESTABLE, FoundOperation

T = TypeVar("T")

AT_ONCE = 32

_OPERATIONS = Columns(
    [("intentid", "intent"), ("key", "operationkey")],
    missing="each row needs a value under the headings intent and key, and no line has both headings",
)
_BULLET = re.compile(r"^([-*+•]|\d+[.)])\s+(\[[ xX]\]\s+)?")
# Markdown's code and bold, and the formula that keeps a spreadsheet from making a number of an id.
_WRAPPED = re.compile(r'`([^`]+)`|\*\*([^*]+)\*\*|="([^"]+)"')


class PassedOver(Struct, frozen=True):
    line: int
    text: str
    taken_for: str

    def __str__(self) -> str:
        return f"line {self.line}, {self.text!r}, as {self.taken_for}"


class Listing(NamedTuple, Generic[T]):
    items: list[T]
    skipped: Sequence[SkippedRow] = ()

    @property
    def passed_over(self) -> list[PassedOver]:
        return [PassedOver(a.row.line, a.row.text[:200], a.taken_for) for a in self.skipped if not a.expected]


def read_ids(data: bytes, column: str | None = None) -> Listing[str]:
    """Read ids in order, without repeats. `column` is a heading, a number from 1, or 0 for whole lines."""
    text = list_rows.decode(data)
    if column == "0":
        ids, skipped = list_rows.whole_lines(text), []
    else:
        table = _table(text, _columns(column))
        ids, skipped = [id for _, (id,) in table.entries], table.skipped
        # Most, not all, since a greeting may stand above a bulleted list.
        if 2 * sum(bool(_BULLET.match(id)) for id in ids) > len(ids):
            ids = [_BULLET.sub("", id) for id in ids]
        ids = [_unwrapped(id) for id in ids]
    if not ids:
        others = [f"; {each.row} reads as {each.taken_for}" for each in skipped[:3]]
        raise Invalid("the list has no ids" + "".join(others))
    return Listing(list(dict.fromkeys(ids)), skipped)


def read_operations(data: bytes, state: str) -> Listing[FoundOperation | tuple[str, str]]:
    """What `rescind search --json` printed, or a sheet with columns headed intent and key."""
    text = list_rows.decode(data)
    if (bare := list_rows.FENCE.sub("", text).strip()).startswith("{"):
        found = wire.decode("search result", bare.encode(), wire.Page[FoundOperation])
        if found.cursor:
            raise Invalid(
                "that search was cut short, so the list is not whole; search again with a higher --limit"
            )
        return Listing(list(found))
    table = _table(text, _OPERATIONS)
    if not table.entries:
        raise Invalid("the list has no operations")
    # An attestation cannot be taken back, so a sheet that gives another answer must not be overruled.
    others = {plain(other): other for other in ATTESTABLE if other != state}
    for row, pair in table.entries:
        for cell in row.cells:
            if cell not in pair and (other := others.get(plain(cell))):
                raise Invalid(f"{row} is a row that says {other}; make one list for each state")
    return Listing([(_unwrapped(id), _unwrapped(key)) for _, (id, key) in table.entries], table.skipped)


def check_skipped(listing: Listing[T]) -> list[str]:
    """Refuse the list if a skipped row, such as a title or a total, names an intent that exists.

    Returns the names that could not be looked up, since a stop must go ahead even while reads fail.
    """
    listed = set(listing.items)
    doubtful = {_unwrapped(name): each for each in listing.skipped for name in each.names}
    names = [name for name in doubtful if name not in listed]
    answers = asyncio.run(_look_up(names)) if names else {}
    unchecked = []
    for name in names:
        each, answer = doubtful[name], answers.get(name)
        if answer is None or isinstance(answer, Unavailable | Forbidden):
            unchecked += [] if each.expected and each.taken_for == "a heading" else [name]
        # Any other answer, even that its record is damaged, means that the intent exists.
        elif not isinstance(answer, NotFound | Invalid):
            raise Invalid(
                f"{each.row} reads as {each.taken_for}, but {name!r} is the id of an intent. Nothing was "
                f"changed. Remove the line, or make an entry of it; {list_rows.WHOLE_LINES}"
            )
    return unchecked


async def _look_up(names: list[str]) -> Mapping[str, object]:
    async with connect() as client:
        return await bulk.each(client, names, client.get, AT_ONCE)


def _table(text: str, wanted: Columns) -> list_tables.Table:
    table = list_tables.read(list_rows.rows(text), wanted)
    table.skipped += (SkippedRow(row, "a Markdown fence", row.cells, True) for row in list_rows.fences(text))
    return table


def _columns(column: str | None) -> Columns:
    if not column:
        return Columns([ID_HEADINGS])
    if re.fullmatch("0*[1-9][0-9]{0,5}", column):
        return Columns([ID_HEADINGS], position=int(column) - 1)
    return Columns([[plain(column) or column]], missing=f"no column is headed {column!r}")


def _unwrapped(cell: str) -> str:
    return "".join(found.groups("")) if (found := _WRAPPED.fullmatch(cell)) else cell
