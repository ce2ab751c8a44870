"""The journal's format. A page is a run of one partition's transactions, in as many messages as it needs."""

import functools
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rescind_fence.errors import RescindError
from rescind_fence.transactions.steps import Keep, Write

FORMAT = 1
_PART_BYTES = 900 * 1024
# More than a part's other fields take.
_FIELDS_BYTES = 64
# Far past any page that is written. It keeps a damaged one from unpacking without bound.
_PAGE_MEBIBYTES = 256
_UNREADABLE = (ValueError, IndexError, RecursionError, zlib.error, msgspec.DecodeError)


class Part(Struct, frozen=True, array_like=True):
    format: int
    partitions: int
    # The page takes its partition from position `after` to `last`. A new generation is one such step.
    after: int
    last: int
    number: int
    final: bool
    data: bytes

    @property
    def reaches(self) -> int:
        """A page whose writer died before its last part counts for nothing."""
        return self.last if self.final else self.after


def parts(
    partitions: int, after: int, last: int, entries: Sequence[Any], most: int = _PART_BYTES
) -> Iterator[bytes]:
    """Each entry is a position and its writes. No message is larger than `most`."""
    data = zlib.compress(msgspec.msgpack.encode(entries), 1)
    size = min(most, _PART_BYTES) - _FIELDS_BYTES
    starts = range(0, len(data), size)
    for number, at in enumerate(starts):
        part = Part(FORMAT, partitions, after, last, number, at == starts[-1], data[at : at + size])
        yield msgspec.msgpack.encode(part)


def part(message: bytes) -> Part:
    try:
        found = msgspec.msgpack.decode(message, type=Part)
    except _UNREADABLE as error:
        raise _damaged(error) from None
    if found.format != FORMAT:
        raise RescindError(f"the journal is in format {found.format}; was it written by a later release?")
    return found


def entries(data: bytes) -> list[tuple[int, list[Write]]]:
    """Decode a page's entries, leaving out leases and locks, which must not be restored."""
    unpacker = zlib.decompressobj()
    try:
        packed = unpacker.decompress(data, _PAGE_MEBIBYTES * 2**20)
        if not unpacker.eof:
            raise _damaged(f"its page is cut short, or over {_PAGE_MEBIBYTES} MiB")
        found = _decoder().decode(packed)
        return [(position, [write for write in writes if _lasting(write)]) for position, writes in found]
    except _UNREADABLE as error:
        raise _damaged(error) from None


def as_read(logged: Sequence[Any]) -> list[tuple[int, list[Write]]]:
    """Entries of Redis's log, as the journal would give them back."""
    return entries(zlib.compress(msgspec.msgpack.encode(logged), 0))


def cancel(message: bytes) -> str:
    try:
        return message.decode()
    except UnicodeError as error:
        raise _damaged(error) from None


def _damaged(why: object) -> RescindError:
    return RescindError(f"a message in the journal is damaged: {str(why)[:300]}")


def _lasting(write: Write) -> bool:
    return type(write) is not Keep or write.key.split(":")[2] in ("answer", "idempotency")


@functools.cache
def _decoder() -> msgspec.msgpack.Decoder[list[tuple[int, list[Write]]]]:
    any_write = functools.reduce(operator.or_, Write.__subclasses__())
    return msgspec.msgpack.Decoder(list[tuple[int, list[any_write]]])  # type: ignore[valid-type]
