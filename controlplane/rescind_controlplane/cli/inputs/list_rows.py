"""Splitting a saved list into rows of cells, each of which knows its line."""

import csv
import re
from typing import NamedTuple

from rescind_fence.errors import Invalid

DELIMITERS = ",;\t|"
WHOLE_LINES = "for one id to a line, pass --column 0"

# A wrong guess among more code pages would only garble ids in more ways.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Finding the delimiter takes 50 ms for each thousand lines.
_SAMPLE_LINES = 1000
# The byte-order marks of files that were joined, and a terminal's colours.
_NOISE = re.compile(r"^\ufeff|\x1b\[[0-9;]*[mK]", re.MULTILINE)
FENCE = re.compile(r"^ *(?:```|~~~)[`~]* ?(\w*) *$", re.MULTILINE)
# The rule under a table's heading, and Excel's hint.
_LAYOUT = re.compile(r"(?=.*[-=─]{3}|\|.*-)[-=─+|:,;\s]+|\"?sep=.?\"?[,;]*")
_INVISIBLE = "\u200b\ufeff"


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]
    after_gap: bool = False
    # Where a quoted cell has several lines, each of the row's lines, split as if it were a row.
    enclosed: tuple["Row", ...] = ()

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def __str__(self) -> str:
        return f"line {self.line}, {self.text[:80]!r},"


def decode(data: bytes) -> str:
    import chardet

    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding, errors="replace")):
        raise Invalid("the list is not text, or has control characters; save the sheet as CSV, in UTF-8")
    return _NOISE.sub("", re.sub(r"\r\n?", "\n", text))


def whole_lines(text: str) -> list[str]:
    return [kept for line in text.split("\n") if (kept := line.strip())]


def fences(text: str) -> list[Row]:
    """Find Markdown fences with a word after them: a language or, from some chat programs, the first id."""
    found = ((n, FENCE.fullmatch(line)) for n, line in enumerate(text.split("\n"), 1))
    return [Row(n, fence[0], [fence[1]]) for n, fence in found if fence and fence[1]]


def rows(text: str) -> list[Row]:
    """Split the text into rows, leaving out blank lines and table rules."""
    bare = FENCE.sub("", text)
    lines = ["" if _LAYOUT.fullmatch(line.strip()) else line.rstrip(" ") for line in bare.split("\n")]
    delimiter = _delimiter(lines)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    found: list[Row] = []
    start, gap = 0, False
    try:
        for raw in reader:
            cells = [cell.strip().strip(_INVISIBLE).strip() for cell in raw]
            if any(cells):
                spanned = range(start, reader.line_num) if reader.line_num > start + 1 else ()
                enclosed = tuple(_split(n + 1, lines[n], delimiter) for n in spanned)
                found.append(Row(start + 1, lines[start], cells, gap, enclosed))
            start, gap = reader.line_num, not any(cells)
    except csv.Error as error:
        raise Invalid(
            f"line {start + 1} is not valid CSV ({error}); check its quotes or, {WHOLE_LINES}"
        ) from None
    return found


def _delimiter(lines: list[str]) -> str:
    import clevercsv

    sample = "\n".join([line for line in lines if line][:_SAMPLE_LINES])
    dialect = clevercsv.Detector().detect(sample, delimiters=DELIMITERS)
    if dialect is None:
        raise Invalid(
            "there is no telling whether commas, semicolons, tabs or bars divide the list's columns; "
            f"use one of them throughout or, {WHOLE_LINES}"
        )
    # One column is read with a delimiter that no line has, so that quotes are still understood.
    return dialect.delimiter or "\0"


def _split(line: int, text: str, delimiter: str) -> Row:
    return Row(line, text, [cell.strip(' "') for cell in text.split(delimiter)])
