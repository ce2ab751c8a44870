"""The reads that most records need, each with the parser for what it finds."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rescind_fence.transactions import codec
from rescind_fence.transactions.steps import Count, Get, Join, Members, Span
from rescind_fence.transactions.txn import Query, one, optional

T = TypeVar("T")


def text(key: str, field: str | None = None) -> Query[str | None]:
    return optional(Get(key, field), str)


def number(key: str, field: str) -> Query[int | None]:
    return optional(Get(key, field), int)


def record(key: str, field: str, kind: type[T]) -> Query[T | None]:
    return optional(Get(key, field), codec.parser(kind))


def stored(key: str, field: str, kind: type[T]) -> Query[codec.Stored[T] | None]:
    """A record with its stored text, for a caller that will compare-and-set it."""
    return optional(Get(key, field), codec.stored_parser(kind))


def members(key: str, spans: Sequence[Span], limit: int) -> Query[list[str]]:
    return one(Members(key, spans, limit), list)


def count(key: str, *spans: Span) -> Query[int]:
    return Query([Count(key, span) for span in spans], sum)


def rows(read: Join, parse: Callable[[str], T]) -> Query[list[tuple[str, T]]]:
    """Index entries, each with the record that it points to."""
    return one(read, lambda found: [(entry, parse(record)) for entry, record in found])


def first(read: Join, parse: Callable[[str], T]) -> Query[T | None]:
    """The record that the first index entry points to."""
    return one(read, lambda found: parse(found[0][1]) if found else None)
