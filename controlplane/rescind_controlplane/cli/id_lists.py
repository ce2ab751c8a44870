"""Reading intents or operations from a file as people save them: a plain list, or a spreadsheet's CSV."""

import codecs
import csv
import io
import re
from collections.abc import Iterator

from rescind_fence import wire
from rescind_fence.errors import Invalid
from rescind_fence.operations.model import ATTESTABLE, FoundOperation
from rescind_fence.wire import Page

_DELIMITERS = ",;\t|"
# Most telling first, for a sheet that also has an id column of its own.
_HEADINGS = ("intentid", "intentids", "intent", "intents", "id", "ids")
# How far down a heading is looked for, past a title or notes.
_PREAMBLE_ROWS = 10


def read_ids(data: bytes, column: str | None = None) -> list[str]:
    """In order and without repeats. `column` is a heading, a number from 1, or 0 for whole lines."""
    text = _decode(data)
    ids = [cell.strip() for cell in _cells(text, column)]
    if not (ids := list(dict.fromkeys(filter(None, ids)))):
        raise Invalid("the list has no ids")
    return ids


def read_operations(data: bytes, state: str) -> Page[FoundOperation | tuple[str, str]]:
    """What `rescind search --json` printed, or a sheet with columns headed intent and key."""
    text = _decode(data)
    if text.lstrip().startswith("{"):
        found = wire.decode("search result", text.encode(), Page[FoundOperation])
        return Page(list(found), found.cursor)
    heading = "intent id" if re.search(r"intent[\W_]?id", text[:2000], re.IGNORECASE) else "intent"
    try:
        pairs = [
            (a.strip(), b.strip()) for a, b in zip(_cells(text, heading), _cells(text, "key"), strict=True)
        ]
    except Invalid as error:
        raise Invalid(f"each row needs a value under the headings intent and key: {error}") from None
    if not pairs:
        raise Invalid("the list has no operations")
    # An attestation cannot be taken back, so a sheet that gives another answer must not be overruled.
    cells = {_plain(cell) for cell in re.split(f"[{_DELIMITERS}\n]", text)} - {
        _plain(n) for p in pairs for n in p
    }
    if others := [other for other in ATTESTABLE if other != state and _plain(other) in cells]:
        raise Invalid(f"the list has a row that says {others[0]}; make one list for each state")
    return Page(list(pairs))


def _decode(data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise Invalid("this is a workbook or an archive; save the sheet as CSV")
    try:
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        # What Excel writes in the West. A wrong guess garbles an id, which is then named as not found.
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise Invalid("the list is not text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def _cells(text: str, column: str | None) -> Iterator[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip(f" {_DELIMITERS}")]
    if column == "0":
        return iter(lines)
    # Whichever splits the most lines, and of those the most finely.
    delimiter = max(_DELIMITERS, key=lambda d: (sum(d in line for line in lines), text.count(d)))
    try:
        rows = [
            row
            for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
            if "".join(row).strip()
        ]
    except csv.Error as error:
        raise Invalid(f"the list is not valid CSV ({error}); for one id to a line, pass --column 0") from None

    numbered = int(column) - 1 if column and column.isascii() and column.isdecimal() else None
    wanted = [_plain(column)] if column and numbered is None else _HEADINGS
    for position, row in enumerate(rows[:_PREAMBLE_ROWS]):
        cells = [_plain(cell) for cell in row]
        found = next(
            (cells.index(name) for name in wanted if name in cells and numbered in (None, cells.index(name))),
            None,
        )
        if found is None:
            continue
        # Below a row as full as itself, "id" is as likely a value, and what stands above it must not be lost.
        unmistakable = (column and numbered is None) or cells[found].startswith("intentid")
        if unmistakable or all(_filled(above) < _filled(row) for above in rows[:position]):
            return _column([later for later in rows[position + 1 :] if later != row], found)
    if numbered is not None:
        return _column(rows, numbered)
    if column:
        raise Invalid(f"no column is headed {column!r}")
    # An empty last column is harmless if every row has it. On some rows alone, it may be part of an id.
    ragged = len({len(row) for row in rows}) > 1
    if wide := next((row for row in rows if "".join(row[1:]).strip() or (ragged and row[1:])), None):
        raise Invalid(
            f"the row {delimiter.join(wide)[:80]!r} has several columns, and none is headed 'id'. "
            "Choose one with --column NAME or NUMBER, or take whole lines with --column 0"
        )
    return _column(rows, 0)


def _column(rows: list[list[str]], position: int) -> Iterator[str]:
    for row in rows:
        if position >= len(row) or not row[position].strip():
            raise Invalid(f"the row {','.join(row)[:80]!r} has no id in column {position + 1}")
        yield row[position]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()
