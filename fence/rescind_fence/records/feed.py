"""Reading a tenant's feed, which is a list of pointers in each partition, and the cursors into it.

`transactions/pointers.py` and `txn.lua` write it.
"""

import base64
import binascii
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from rescind_fence.errors import Invalid
from rescind_fence.model.groups import GroupEvent, Kind, Selector
from rescind_fence.records import groups
from rescind_fence.transactions import PartitionKeys, Query, codec, keys, one, pointers, positions, steps

_CURSOR_FORMAT = 1
_CHECK_BYTES = 6


class Place(NamedTuple):
    """How far one partition's list has been read."""

    # The number of pointers that have been passed, and the origin and checksum of the last of them.
    passed: int = 0
    generation: int = 0
    transaction: int = 0
    write: int = 0
    checksum: int = 0

    @property
    def origin(self) -> tuple[int, int, int]:
        """It rises along the list, and no restore changes it, though one may change `passed`."""
        return self.generation, self.transaction, self.write


class Pointer(NamedTuple):
    """Where an event is. It holds none of the event's content."""

    partition: int
    # Just after this pointer.
    place: Place
    kind: str
    # An intent's id, or a selector's key. If the pointer is damaged, this and the kind are empty.
    subject: str
    # In the subject's history, counting from 1.
    position: int

    @property
    def id(self) -> str:
        """A damaged pointer has lost its origin, and goes by its place in the list."""
        parts = self.place.origin if self.kind else (self.place.passed,)
        return "-".join(map(str, (self.partition, *parts)))

    @property
    def selector(self) -> Selector | None:
        if not self.kind.startswith(pointers.GROUP):
            return None
        if self.subject.startswith("\1"):
            _, kind, name = self.subject.split("\1")
            return Selector(Kind(kind), name)
        return Selector(Kind.GROUP if self.subject else Kind.TENANT, self.subject)


class Stretch(NamedTuple):
    # The index of the oldest pointer that is kept, and the index after the newest.
    first: int
    end: int
    pointers: list[Pointer]


def stretch(partition: PartitionKeys, tenant: str, index: int, limit: int) -> Query[Stretch]:
    """Pointers from an index on, or from the oldest if that one is gone."""

    def parse(found: list[Any]) -> Stretch:
        start, end, rows = found
        # The first item of a trimmed list is no pointer.
        first = start and start + 1
        numbered = enumerate(rows, max(index, start))
        return Stretch(first, end, [_pointer(partition, at, row) for at, row in numbered if at >= first])

    return one(steps.Pointers(partition.feed(tenant), index, limit), parse)


def newest(partition: PartitionKeys, tenant: str) -> Query[str]:
    """Changes with each event, for one Redis command. Compare it only with itself."""
    return one(steps.Slice(partition.feed(tenant), -1, 1), "".join)


def generation(partition: PartitionKeys) -> Query[int]:
    return one(steps.Get(partition.continuity, "position"), lambda found: positions.generation(int(found)))


def group_event(tenant: str, pointer: Pointer) -> Query[GroupEvent | None]:
    read = steps.Slice(keys.group_history(tenant, pointer.subject), pointer.position - 1, 1)
    return one(read, lambda rows: codec.parser(GroupEvent)(rows[0]) if rows else None)


def being_copied(home: PartitionKeys, tenant: str, key: str) -> Query[bool]:
    return one(steps.Score(home.jobs, groups.copying(tenant, key).member), bool)


def _pointer(partition: PartitionKeys, index: int, row: str) -> Pointer:
    checksum = binascii.crc_hqx(row.encode(), 0)
    try:
        made_in, transaction, write, position, kind, subject = row.split(" ", 5)
        place = Place(index + 1, int(made_in), int(transaction), int(write), checksum)
        return Pointer(partition.number, place, kind, subject, int(position))
    except ValueError:
        return Pointer(partition.number, Place(index + 1, checksum=checksum), "", "", 0)


def cursor(tenant: str, places: Sequence[Place]) -> str:
    body = msgspec.msgpack.encode((_CURSOR_FORMAT, places))
    return base64.urlsafe_b64encode(body + _check(tenant, body)).decode().rstrip("=")


def places(tenant: str, text: str, partitions: int) -> list[Place]:
    """The inverse of `cursor`."""
    try:
        raw = base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))
        _, found = msgspec.msgpack.decode(raw[:-_CHECK_BYTES], type=tuple[int, list[Place]])
    except (ValueError, msgspec.DecodeError):
        found = []
    possible = len(found) == partitions and all(0 <= number < 2**48 for place in found for number in place)
    if not possible or cursor(tenant, found) != text:
        raise Invalid("the cursor is damaged, or is not from this tenant's feed")
    return found


def _check(tenant: str, body: bytes) -> bytes:
    """It catches mistakes, and need not be secret: a cursor can only name places in its reader's own feed."""
    return hashlib.sha256(tenant.encode() + b"\0" + body).digest()[:_CHECK_BYTES]
