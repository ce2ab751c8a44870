"""Tells a list's entries from its headings, titles and totals. Each row is taken, skipped or refused."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rescind_controlplane.cli.inputs.list_rows import DELIMITERS, WHOLE_LINES, Row
from rescind_fence.errors import Invalid

# The most specific come first, for a sheet that also has an id column of its own.
ID_HEADINGS = ("intentid", "intentids", "intent", "intents", "id", "ids")

_TOTAL = re.compile(
    r"\W*(grand |sub-?)?(totals?|sum|count|summe|gesamt)\**( *:.*| \(?\d.*| (rows|intents|ids)\b.*)?"
    r"|\(\d+ rows?\)|\d+ rows? (in set|selected).*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[\d.,\s]*")
_COMMENT = re.compile(r"(#+|//)\s.*|(?=.*\s).*:")


class Columns(NamedTuple):
    """What is wanted: for each value, the headings that it may stand under, or else one column's position."""

    headings: Sequence[Sequence[str]]
    position: int | None = None
    # What to say of a list that has no such heading. Without this, it may be one bare column.
    missing: str = ""


class SkippedRow(NamedTuple):
    row: Row
    taken_for: str
    # The ids that the row would hold if it were an entry after all.
    names: Sequence[str]
    # A heading where one belongs, or a line of a quoted cell, needs no remark.
    expected: bool = False


@dataclass
class Table:
    entries: list[tuple[Row, tuple[str, ...]]] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)


class _Heading(NamedTuple):
    row: Row
    positions: tuple[int, ...]


def read(rows: list[Row], wanted: Columns) -> Table:
    """Exports that were pasted together are each read by their own heading."""
    table = Table()
    (_, top), *sections = _sections(rows, wanted)
    if sections:
        first = sections[0][0]
        assert first is not None
        _read_above(table, top, first, wanted)
    elif wanted.missing:
        raise Invalid(wanted.missing)
    else:
        _read_bare(table, top, wanted)
    for heading, body in sections:
        assert heading is not None
        row = heading.row
        others = [cell for at, cell in enumerate(row.cells) if cell and at not in heading.positions]
        expected = heading is sections[0][0] and not (table.entries or _has_digit(row.text))
        table.skipped += [SkippedRow(row, "a heading", others or row.filled, expected), *_enclosed(row, 0)]
        _read_body(table, body, heading.positions, row)
    table.skipped.sort(key=lambda skipped: skipped.row.line)
    return table


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _sections(rows: list[Row], wanted: Columns) -> Iterator[tuple[_Heading | None, list[Row]]]:
    heading: _Heading | None = None
    body: list[Row] = []
    for row in rows:
        found = _heading(row, wanted)
        if found and (heading is None or _replaces(found, heading)):
            _require_distinct(found, wanted)
            yield heading, body
            heading, body = found, []
        elif heading and plain(row.cell(heading.positions[0])) in ID_HEADINGS:
            raise Invalid(f"{row} begins another table, with other headings; make a list of each")
        else:
            body.append(row)
    yield heading, body


def _heading(row: Row, wanted: Columns) -> _Heading | None:
    cells = [plain(cell) for cell in row.cells]
    if wanted.position is not None:
        return _Heading(row, (wanted.position,)) if plain(row.cell(wanted.position)) in ID_HEADINGS else None
    found = [next((cells.index(name) for name in names if name in cells), -1) for names in wanted.headings]
    return None if -1 in found else _Heading(row, tuple(found))


def _replaces(new: _Heading, old: _Heading) -> bool:
    """Whether a row starts a new table. It may be an entry whose note reads "intent" or "id"."""
    under = new.row.cell(old.positions[0])
    if plain(under) in (*ID_HEADINGS, *map(plain, old.row.filled)):
        return True
    if _has_digit(under):
        return False
    if len(new.row.cells) != len(old.row.cells) or new.row.after_gap:
        return True
    raise Invalid(
        f"{new.row} could be an entry or a new heading; put a blank line above it if it is a heading, "
        "or else reword the cell that reads as one"
    )


def _require_distinct(heading: _Heading, wanted: Columns) -> None:
    cells = [plain(cell) for cell in heading.row.cells]
    for position in heading.positions:
        if wanted.position is None and cells.count(cells[position]) > 1:
            raise Invalid(f"{heading.row} has two columns headed {heading.row.cells[position]!r}; rename one")


def _read_above(table: Table, rows: list[Row], heading: _Heading, wanted: Columns) -> None:
    """What stands above the first heading is a title, or a list that has no heading of its own."""
    for row in rows:
        first, under = row.filled[0], row.cell(heading.positions[0])
        as_wide = len(row.filled) >= len(heading.row.filled)
        table.skipped += _enclosed(row, heading.positions[0])
        if _TOTAL.fullmatch(first):
            table.skipped.append(SkippedRow(row, "a total", row.filled))
        elif wanted.position is not None and _like_an_id(under):
            table.entries.append((row, (under,)))
        elif len(row.filled) == len(heading.positions) == 1 and _like_an_id(first):
            _require_undivided(row, first)
            table.entries.append((row, (first,)))
        elif (
            len(row.filled) > 1
            and not (first.endswith(":") or _COMMENT.fullmatch(first))
            and (_like_an_id(under) or (as_wide and any(map(_like_an_id, row.filled))))
        ):
            raise Invalid(
                f"{row} has several columns and stands above the heading on line {heading.row.line}; "
                "put a heading above it if it is an entry, or else remove it"
            )
        else:
            table.skipped.append(SkippedRow(row, "a title", row.filled))


def _read_bare(table: Table, rows: list[Row], wanted: Columns) -> None:
    position = wanted.position
    if position is None:
        entries = [row for row in rows if not _remark(row, 0)]
        position = entries[0].cells.index(entries[0].filled[0]) if entries else 0
        # An empty column is harmless if every row has it. On some rows alone, it may be part of an id.
        narrowest = min((len(row.cells) for row in entries), default=0)
        if wide := next((row for row in entries if row.filled[1:] or len(row.cells) > narrowest), None):
            raise Invalid(
                f"{wide} has several columns, and none is headed 'id'. "
                "Choose one with --column NAME or NUMBER, or take whole lines with --column 0"
            )
    _read_body(table, rows, (position,), None)


def _read_body(table: Table, rows: list[Row], positions: tuple[int, ...], heading: Row | None) -> None:
    end = _footnotes(rows, positions[0])
    width = len(heading.cells) if heading else statistics.mode([len(row.cells) for row in rows] or [0])
    for at, row in enumerate(rows):
        table.skipped += _enclosed(row, positions[0])
        values = tuple(row.cell(position) for position in positions)
        unplaced = len(row.filled) == 1 and not all(values) and _is_prose(row.filled[0])
        if taken_for := _remark(row, positions[0]) or ("a note" if at >= end or unplaced else ""):
            table.skipped.append(SkippedRow(row, taken_for, [values[0] or row.filled[0]]))
            continue
        _require_whole(row, positions)
        # A delimiter that was not quoted moves the cells after it. Two rows on one line hide an id.
        if any(row.cells[width:]) and (heading or width > 1):
            above = f"the heading on line {heading.line}" if heading else "the other lines"
            raise Invalid(
                f"{row} has more columns than {above}; put quotes around a cell that holds the delimiter "
                "or, if two files were joined there, begin a new line"
            )
        table.entries.append((row, values))


def _enclosed(row: Row, position: int) -> Iterator[SkippedRow]:
    """Two stray quotes make one cell of all the rows between them."""
    for inner in row.enclosed:
        name = inner.cell(position if len(inner.cells) > 1 else 0)
        if name and name != row.cell(position):
            yield SkippedRow(inner, f"part of a quoted cell from line {row.line}", [name], True)


def _require_whole(row: Row, positions: tuple[int, ...]) -> None:
    if len(row.cells) == 1:
        _require_undivided(row, row.cells[0])
    for position in positions:
        if not row.cell(position):
            raise Invalid(f"{row} has no id in column {position + 1}; fill it in, or remove the line")
        if "\n" in row.cell(position):
            raise Invalid(f"{row} has a quote that is closed only on a later line")


def _require_undivided(row: Row, id: str) -> None:
    if not row.text.lstrip().startswith('"') and (found := next((d for d in DELIMITERS if d in id), None)):
        raise Invalid(
            f"{row} seems to have several columns, divided by {found!r} as the other lines are not; "
            f"use one delimiter throughout or, {WHOLE_LINES}"
        )


def _remark(row: Row, position: int) -> str:
    first, id = row.filled[0], row.cell(position)
    if _TOTAL.fullmatch(first) and (id == first or _NUMBER.fullmatch(id)):
        return "a total"
    return "a note" if _COMMENT.fullmatch(first) and (id == first or len(row.filled) == 1) else ""


def _footnotes(rows: list[Row], position: int) -> int:
    """Where the sentences begin that follow, after a blank line, a table whose ids are single words."""
    start = len(rows)
    for at in reversed(range(len(rows))):
        if len(rows[at].filled) > 1 or not _is_prose(rows[at].filled[0]):
            break
        if rows[at].after_gap:
            start = at
    ids = [row.cell(position) for row in rows[:start] if not _remark(row, position)]
    return start if ids and not any(map(_is_prose, ids)) else len(rows)


def _like_an_id(cell: str) -> bool:
    return bool(cell) and not (
        _is_prose(cell) or cell.endswith(":") or (cell.isalpha() and cell[0].isupper())
    )


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > 1


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))
