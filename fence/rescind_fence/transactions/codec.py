"""Records are stored as `[format, record]` in JSON."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from rescind_fence.errors import NotFound, RescindError

T = TypeVar("T")

FORMAT = 1
_PREFIX = f"[{FORMAT},"
# How a record that is a JSON object begins.
OBJECT = _PREFIX + "{"
# In place of a stored answer that told of an erased intent.
ERASED_ANSWER = "erased"
_encode = msgspec.json.Encoder().encode


class Unreadable(RescindError):
    """A stored record is damaged, or in a later format. Trying again will not help."""


def dump(record: object) -> str:
    return _encode((FORMAT, record)).decode()


@functools.cache
def _decoder(kind: type[T]) -> Callable[[str], T]:
    decode = msgspec.json.Decoder(kind).decode

    def parse(stored: str) -> T:
        if not stored.startswith(_PREFIX):
            if stored == ERASED_ANSWER:
                raise NotFound("this request has been made before, and its answer was erased with its intent")
            raise Unreadable(f"a stored record is not in format {FORMAT}; was it written by a later release?")
        try:
            return decode(stored[len(_PREFIX) : -1])
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Unreadable(f"a stored record is damaged: {str(error)[:300]}") from None

    return parse


def parser(kind: type[T]) -> Callable[[str], T]:
    return _decoder(kind)  # type: ignore[arg-type]


class Stored(Struct, Generic[T], frozen=True):
    """A record beside the text it was read from, which is what a compare-and-set must present."""

    record: T
    text: str


def stored_parser(kind: type[T]) -> Callable[[str], Stored[T]]:
    parse = parser(kind)
    return lambda text: Stored(parse(text), text)
