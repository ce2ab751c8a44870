"""Steps put together: a `Txn` of guards and writes, and a `Query` of reads."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

from msgspec import Struct

from rescind_fence.measures import Reading
from rescind_fence.transactions.steps import Guard, Read, Write

T = TypeVar("T")
U = TypeVar("U")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


class Txn:
    """Guards and writes within one partition. All of the writes are applied, or none."""

    __slots__ = ("guards", "origins", "readings", "redacted", "unlogged", "wakeups", "writes")

    def __init__(
        self,
        guards: Sequence[Guard] = (),
        writes: Sequence[Write] = (),
        *,
        unlogged: bool = False,
        redacted: bool = False,
    ) -> None:
        # It is not worth restoring, as a lease or a lock is not, and so is kept out of the journal.
        self.unlogged = unlogged
        # It holds no content, and so may add to an intent that has been erased.
        self.redacted = redacted
        self.guards = list(guards)
        self.writes = list(writes)
        # Of its leading writes, if they are replayed from the journal. See `pointers`.
        self.origins: Sequence[tuple[int, int]] = ()
        # Subjects on which someone may be waiting for this. They are not stored, since waiters also poll.
        self.wakeups: set[str] = set()
        self.readings: list[Reading] = []

    @property
    def logged(self) -> bool:
        return bool(self.writes) and not self.unlogged

    def require(self, *guards: Guard) -> None:
        self.guards += guards

    def write(self, *writes: Write) -> None:
        self.writes += writes

    def measure(self, *readings: Reading) -> None:
        self.readings += readings

    def include(self, other: "Txn") -> None:
        self.guards += other.guards
        self.writes += other.writes
        self.wakeups |= other.wakeups
        self.readings += other.readings


class Plan(Struct, Generic[T]):
    """What a rule decided: a transaction, and the answer to give if that applies."""

    answer: T
    txn: Txn | None = None
    # Keep the answer for resends. Not needed where the rule itself recognises its own work.
    remember: bool = False


class Query(Generic[T]):
    """Reads that see one instant of one partition, and how to make sense of what they found."""

    __slots__ = ("parse", "reads")

    def __init__(self, reads: Sequence[Read], parse: Callable[[Sequence[Any]], T]) -> None:
        self.reads = reads
        self.parse = parse

    def map(self, convert: Callable[[T], U]) -> "Query[U]":
        parse = self.parse
        return Query(self.reads, lambda found: convert(parse(found)))


def one(read: Read, parse: Callable[[Any], T]) -> Query[T]:
    return Query([read], lambda found: parse(found[0]))


def optional(read: Read, parse: Callable[[str], T]) -> Query[T | None]:
    return Query([read], lambda found: None if found[0] is False else parse(found[0]))


def constant(value: T) -> Query[T]:
    return Query([], lambda _: value)


def each(queries: Sequence[Query[T]]) -> Query[list[T]]:
    def parse(found: Sequence[Any]) -> list[T]:
        parsed, start = [], 0
        for query in queries:
            end = start + len(query.reads)
            parsed.append(query.parse(found[start:end]))
            start = end
        return parsed

    return Query([read for query in queries for read in query.reads], parse)


@overload
def together(a: Query[A], b: Query[B], /) -> Query[tuple[A, B]]: ...
@overload
def together(a: Query[A], b: Query[B], c: Query[C], /) -> Query[tuple[A, B, C]]: ...
@overload
def together(a: Query[A], b: Query[B], c: Query[C], d: Query[D], /) -> Query[tuple[A, B, C, D]]: ...
def together(*queries: Query[Any]) -> Query[tuple[Any, ...]]:
    return each(queries).map(tuple)


def build(kind: Callable[..., T], *queries: Query[Any]) -> Query[T]:
    """Fill a struct's fields, in order, from several queries."""
    return each(queries).map(lambda parts: kind(*parts))
