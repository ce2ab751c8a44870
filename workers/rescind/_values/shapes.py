"""A value's shape: what its JSON view cannot say. It is stored beside the view, as the value's note."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.errors import Invalid

SCALARS: dict[str, type] = {
    kind.__name__: kind for kind in (bytes, bytearray, datetime, date, time, timedelta, Decimal, UUID)
}
PATHS: dict[str, type] = {
    kind.__name__: kind for kind in (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
}
SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
# What a defaultdict may make its values with.
FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (list, set, dict, int, float, str, bool)}
SETS = ("set", "frozenset")
# Why a part is not stored.
OMISSIONS = ("secret", "large", "unsupported")


class Shape(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """`kind` is a name from the tables above, or one of these.

    `utf8`: bytes that are shown as text. `key`: a mapping's key whose JSON is written as text.
    `enum`, `namedtuple`, `object`: of the class `name`, which an annotation has to supply.
    `parsed`: pydantic or msgspec wrote the view, and has to read it. `inexact`: it would come back unequal.
    """

    kind: str
    # A class's name, compared and never imported; a time zone; a factory; or why it cannot come back.
    name: str = ""
    # Of its items, values or fields, in order. A single one stands for them all.
    parts: tuple["Shape", ...] = ()
    keys: tuple["Shape", ...] = ()
    # An object's fields, by their keys in the view; those that nobody set; those that are at their defaults;
    # and those whose values are made afresh, by a default factory or a computed field.
    fields: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()
    generated: tuple[str, ...] = ()
    # A deque's, and a time's or a datetime's.
    maxlen: int | None = None
    fold: int = 0

    def part(self, index: int) -> "Shape":
        return _at(self.parts, index)

    def key(self, index: int) -> "Shape":
        return _at(self.keys, index)

    def by_field(self) -> dict[str, "Shape"]:
        return {name: self.part(index) for index, name in enumerate(self.fields)}

    def within(self) -> Iterator["Shape"]:
        yield self
        for inner in {*self.parts, *self.keys}:
            yield from inner.within()


# Plain JSON. A whole value that has this shape has no note, and is read as its annotation says.
JSON = Shape("json")
# A whole value that is plain JSON and stays so, whatever its annotation says.
AS_IS = Shape("as is")
# An argument that was given without its class, as by a model, to be read as its annotation says.
GIVEN = Shape("given")

# Most calls of a function have the same shape. These notes are shared, so nothing may change one.
_notes: dict[Shape, dict[str, Any]] = {}
_NOTES, _NOTE_BYTES = 512, 2 * limits.KIB


class Unfit(Exception):
    """A part of a value cannot go to the ledger, or come back. Callers add their own place to `path`."""

    def __init__(self, reason: str, path: Sequence[object] = ()) -> None:
        super().__init__(reason)
        self.reason, self.path = reason, list(path)

    def under(self, place: object) -> "Unfit":
        self.path.insert(0, place)
        return self

    @property
    def text(self) -> str:
        place = ".".join(str(step)[:40] for step in self.path)
        return limits.clip(f"{repr(place[:200]) if place else 'it'} {self.reason}")

    def invalid(self, what: str, fault: str = "cannot come back equal") -> Invalid:
        return Invalid(f"{what} {fault}: {self.text}")


def column(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    distinct = set(shapes)
    return () if distinct <= {JSON} else tuple(shapes if len(distinct) > 1 else distinct)


def to_note(shape: Shape) -> dict[str, Any] | None:
    """A flat table, so that the note is never nested deeper than its value, and like parts share a row."""
    if shape is JSON:
        return None
    if (note := _notes.get(shape)) is None:
        note = _table(shape)
        if len(msgspec.json.encode(note)) <= _NOTE_BYTES:
            if len(_notes) >= _NOTES:
                _notes.clear()
            _notes[shape] = note
    return note


def _table(shape: Shape) -> dict[str, Any]:
    numbers, rows = {JSON: 0}, []

    def number(each: Shape) -> int:
        if each not in numbers:
            inner = {name: [*map(number, getattr(each, name))] for name in ("parts", "keys")}
            row = msgspec.to_builtins(replace(each, parts=(), keys=())) | inner
            rows.append(
                {name: [*cell] if type(cell) is tuple else cell for name, cell in row.items() if cell != []}
            )
            numbers[each] = len(rows)
        return numbers[each]

    number(shape)
    return {"shapes": rows}


def from_note(note: Any) -> Shape:
    shapes = [JSON]
    try:
        for row in note.get("shapes", ()) if note else ():
            inner = {name: tuple(shapes[n] for n in row.get(name, ())) for name in ("parts", "keys")}
            shapes.append(replace(msgspec.convert(row | {"parts": (), "keys": ()}, Shape), **inner))
    except Exception:
        raise Unfit("has a note that cannot be read") from None
    return shapes[-1]


def _at(shapes: tuple[Shape, ...], index: int) -> Shape:
    return shapes[0] if len(shapes) == 1 else shapes[index] if index < len(shapes) else JSON
