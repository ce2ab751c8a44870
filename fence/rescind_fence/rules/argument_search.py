"""Whether a call's stored arguments have a value that a person typed."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from rescind_fence import encoding, limits
from rescind_fence.encoding import OMITTED, Path
from rescind_fence.model.operation_search import ArgumentMatch

_SHOWN = 5
# With a leading zero it is a code, not a number. In text, only `Decimal`'s exponent counts: "12e3" is an id.
_PLAIN = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?"
_TYPED_NUMBER = re.compile(_PLAIN + r"(e[+-]?[0-9]{1,6})?")
_NUMBER_AS_TEXT = re.compile(_PLAIN + r"(E[+-][0-9]{1,6})?")
_FIELD_NAME = re.compile(r"[^\W\d]+")
_POSITION = re.compile(r"\[[0-9]+\]")
# Release 0.1 stored this in place of a secret.
_STARS = "*" * 10


class Wanted:
    """A value, and perhaps the name of the argument that must have it."""

    def __init__(self, value: str, argument: str | None = None) -> None:
        self._text = _folded(value.strip())
        self._number = Decimal(self._text) if _TYPED_NUMBER.fullmatch(self._text) else None
        self._name = argument and _dotted(argument.strip())
        # What the stored text of any match contains. Of a number, that is its significant digits.
        if self._number is None:
            self._trace = max(re.split(r'[\x00-\x1f"\\]', self._text), key=len)
        else:
            self._trace = "".join(map(str, self._number.as_tuple().digits)).rstrip("0")

    def matches(self, stored: str) -> tuple[ArgumentMatch, ...]:
        """The first few. Most arguments are ruled out without being decoded."""
        if not self._may_be_in(stored):
            return ()
        found = (
            ArgumentMatch(limits.clip(_written(path)), limits.clip(v) if isinstance(v, str) else v)
            for path, v in _values(_decoded(stored), ())
            if self._equals(v) and (not self._name or self._name in _dotted(_written(path)))
        )
        return tuple(itertools.islice(found, _SHOWN))

    def _may_be_in(self, stored: str) -> bool:
        if self._number is not None:
            return self._trace in stored.replace(".", "")
        return self._trace in _folded(stored)

    def _equals(self, value: Any) -> bool:
        if isinstance(value, str):
            if _folded(text := value.strip()) == self._text:
                return text != _STARS
            return self._number is not None and _as_number(text) == self._number
        if value is None or isinstance(value, bool):
            return limits.canonical(value) == self._text
        # Through `repr`, 0.1 is a tenth, and not the nearest double.
        return self._number == Decimal(repr(value))


def abridged(stored: str) -> bool:
    """Whether a part that was not stored could have held a match. A secret or a long text could not."""
    if OMITTED not in stored:
        return False
    arguments = _decoded(stored)
    for path in encoding.omissions(arguments):
        marker: Any = arguments
        for step in path:
            marker = marker[step]
        if marker[OMITTED] != "secret" and str(marker.get("preview") or "[")[0] in "[{":
            return True
    return False


def _decoded(stored: str) -> dict[str, Any]:
    return encoding.visible_arguments(msgspec.json.decode(stored))


def _values(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _values(item, (*path, position))
    elif not isinstance(value, dict):
        yield path, value
    elif OMITTED not in value:
        for name, part in value.items():
            # A mapping may be keyed by ids, as in {"881": 2}.
            if path and not _FIELD_NAME.fullmatch(name):
                yield path, name
            yield from _values(part, (*path, name))


def _as_number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER_AS_TEXT.fullmatch(text) else None


def _folded(text: str) -> str:
    """Unicode's canonical caseless form. It composes nothing, so a part of a text stays a part of it."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold())


def _written(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _dotted(path: str) -> str:
    return f".{_folded(_POSITION.sub('', path))}."
