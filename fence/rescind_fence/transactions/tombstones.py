"""Keeps requests from mistaking an archived intent for an empty one, or writing its keys back.

Archiving removes the keys in one transaction, which may fall between two steps of any request.
"""

from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, TypeVar

from msgspec import Struct

from rescind_fence.errors import Archived
from rescind_fence.model.turns import successor
from rescind_fence.transactions import codec
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys, tombstone_over
from rescind_fence.transactions.steps import Add, Append, Equals, Get, Guard, Increment, Put, Write
from rescind_fence.transactions.txn import Query, optional

T = TypeVar("T")

_MAKE_A_KEY = frozenset({Put, Add, Append, Increment})
_subject = ContextVar[IntentKeys | None]("subject", default=None)


class Marker(Struct, frozen=True):
    """The part of a tombstone that says where the intent went."""

    at: datetime
    # Within the archive's folder; empty if no copy was kept.
    file: str

    def describe(self, id: str) -> str:
        where = f"as {self.file}" if self.file else "with no copy kept"
        return (
            f"intent {id!r} had ended and settled, and was archived on {self.at:%Y-%m-%d %H:%M:%S} UTC "
            f"{where}; its work stays fenced"
        )


class _Cause(Struct, frozen=True):
    idle: bool = False


class _Notice(Marker, frozen=True):
    cause: _Cause = _Cause()

    def describe(self, id: str) -> str:
        goes_on = f". Later messages of its conversation are in {successor(id)!r}" if self.cause.idle else ""
        return super().describe(id) + goes_on


def place(keys: IntentKeys) -> tuple[str, str]:
    return keys.partition.tombstones(keys.tenant), keys.id


def archive_notice(keys: IntentKeys) -> Query[str | None]:
    return optional(Get(*place(keys)), lambda stored: codec.parser(_Notice)(stored).describe(keys.id))


@contextmanager
def checking(keys: IntentKeys | None) -> Iterator[None]:
    """Within this, each read of the intent's partition raises `Archived` once the intent has been."""
    reset = _subject.set(keys)
    try:
        yield
    finally:
        _subject.reset(reset)


async def unless_archived(keys: IntentKeys, reading: Awaitable[T]) -> T | None:
    """For an intent that a listing named a moment ago."""
    try:
        with checking(keys):
            return await reading
    except Archived:
        return None


def checked(partition: PartitionKeys, query: Query[T]) -> Query[T]:
    if (keys := _subject.get()) is None or keys.partition is not partition:
        return query
    last = archive_notice(keys)

    def parse(found: Sequence[Any]) -> T:
        if words := last.parse(found[-1:]):
            raise Archived(words)
        return query.parse(found[:-1])

    return Query([*query.reads, *last.reads], parse)


def absent(writes: Sequence[Write]) -> list[Guard]:
    """Guards that hold while no intent that these writes add to has been archived."""
    places = {tombstone_over(write.key) for write in writes if type(write) in _MAKE_A_KEY}
    return [Equals(*found, None) for found in places if found]
