"""Keeps requests from mistaking an archived intent for an empty one, or writing its keys back.

Archiving removes the keys in one transaction, which may fall between two steps of any request.
An intent that has been erased has a tombstone too, and keeps its keys.
"""

from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Literal, TypeVar

from msgspec import Struct

from rescind_fence.errors import Archived, Conflict
from rescind_fence.model.turns import successor
from rescind_fence.transactions import codec
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys, tombstone_over
from rescind_fence.transactions.steps import Add, Append, Equals, Get, Guard, Increment, Put, Write
from rescind_fence.transactions.txn import Query, optional

T = TypeVar("T")

_MAKE_A_KEY = frozenset({Put, Add, Append, Increment})
# What a request does with an erased intent. It can `use` it as it is; a `change` is refused; and `follow`
# takes it for archived if it is an idle conversation, which goes on in another intent.
Purpose = Literal["use", "change", "follow"]
_subject = ContextVar[tuple[IntentKeys, Purpose] | None]("subject", default=None)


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


class Erased(Struct, frozen=True):
    """The part of a tombstone that says who erased the intent, and how far that has got."""

    at: datetime
    actor: str
    reason: str
    # When the last of its content left Redis.
    finished_at: datetime | None = None
    # The file that the tombstone names is known to have none.
    in_archive: bool = False
    # The id of the request that began it.
    request: str = ""


class _Cause(Struct, frozen=True):
    idle: bool = False


class _Notice(Marker, frozen=True):
    cause: _Cause = _Cause()
    erased: Erased | None = None
    kept: bool = False

    def describe(self, id: str) -> str:
        goes_on = f". Later messages of its conversation are in {successor(id)!r}" if self.cause.idle else ""
        erased = f"was erased on {self.erased.at:%Y-%m-%d %H:%M:%S} UTC" if self.erased else ""
        if self.kept:
            return f"intent {id!r} {erased}, so it cannot be changed or reopened{goes_on}"
        return super().describe(id) + (erased and f". Its content {erased}") + goes_on


def place(keys: IntentKeys) -> tuple[str, str]:
    return keys.partition.tombstones(keys.tenant), keys.id


def archive_notice(keys: IntentKeys) -> Query[str | None]:
    return _notice(keys).map(lambda found: found.describe(keys.id) if found and not found.kept else None)


def _notice(keys: IntentKeys) -> Query[_Notice | None]:
    return optional(Get(*place(keys)), codec.parser(_Notice))


def subject() -> str:
    """The id of the intent that is being checked, if any."""
    return found[0].id if (found := _subject.get()) else ""


class checking(Struct):
    """Within this, each read of the intent's partition raises `Archived` once the intent has been."""

    keys: IntentKeys | None
    purpose: Purpose = "use"
    _reset: Any = None

    def __enter__(self) -> None:
        self._reset = _subject.set((self.keys, self.purpose) if self.keys else None)

    def __exit__(self, *_: object) -> None:
        _subject.reset(self._reset)


async def unless_archived(keys: IntentKeys, reading: Awaitable[T]) -> T | None:
    """For an intent that a listing named a moment ago."""
    try:
        with checking(keys):
            return await reading
    except Archived:
        return None


def checked(partition: PartitionKeys, query: Query[T]) -> Query[T]:
    if (about := _subject.get()) is None or about[0].partition is not partition:
        return query
    keys, purpose = about
    last = _notice(keys)

    def parse(found: Sequence[Any]) -> T:
        if notice := last.parse(found[-1:]):
            if not notice.kept or (purpose == "follow" and notice.cause.idle):
                raise Archived(notice.describe(keys.id))
            if purpose == "change":
                raise Conflict(notice.describe(keys.id))
        return query.parse(found[:-1])

    return Query([*query.reads, *last.reads], parse)


def absent(writes: Sequence[Write]) -> list[Guard]:
    """Guards that hold while no intent that these writes add to has been archived or erased."""
    return [Equals(*found, None) for found in added_to(writes)]


def added_to(writes: Sequence[Write]) -> set[tuple[str, str]]:
    """Where the tombstones of the intents that these writes add to would be."""
    return {found for write in writes if type(write) in _MAKE_A_KEY and (found := tombstone_over(write.key))}
