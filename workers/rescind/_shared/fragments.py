"""Messages that are larger than a NATS server's `max_payload`, cut up and put together again.

A fragment is a line that says where it belongs, and then its bytes. No whole message begins as one does.
"""

import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rescind_fence import limits, wire
from rescind_fence.errors import Invalid

_MARK = b"fragment "
_HEAD = re.compile(_MARK + rb"([0-9a-f]{32}) (\d{1,4}) (\d{1,4})\n")
# With its envelope. It is what a server with default settings carries whole.
LARGEST = wire.MESSAGE_BYTES + 24 * limits.KIB
# What is kept of messages that are not whole yet. Their senders try again, as after any loss.
_HELD_BYTES, _HELD_SECONDS = 32 * 2**20, 30
_UPKEEP_BYTES = 512


def split(data: bytes, size: int) -> Iterator[bytes]:
    id, starts = secrets.token_hex(16).encode(), range(0, len(data), size)
    for number, at in enumerate(starts):
        yield b"%b%b %d %d\n%b" % (_MARK, id, number, len(starts), data[at : at + size])


def is_fragment(data: bytes) -> bool:
    return data.startswith(_MARK)


@dataclass
class _Partial:
    began: float
    pieces: dict[int, bytes] = field(default_factory=dict)
    cost: int = 0


class Assembler:
    def __init__(self) -> None:
        # Oldest first.
        self._partial: dict[tuple[str, bytes, int], _Partial] = {}
        self.held = 0

    def add(self, subscription: str, fragment: bytes) -> bytes | None:
        """In any order. Gives the message once it is whole."""
        head = _HEAD.match(fragment)
        if not head or (number := int(head[2])) >= (count := int(head[3])):
            raise Invalid("malformed fragment")
        key, piece, now = (subscription, head[1], count), fragment[head.end() :], time.monotonic()
        partial = self._partial.setdefault(key, _Partial(now))
        if number not in partial.pieces:
            partial.pieces[number] = piece
            partial.cost += len(piece) + _UPKEEP_BYTES
            self.held += len(piece) + _UPKEEP_BYTES
        if partial.cost - len(partial.pieces) * _UPKEEP_BYTES > LARGEST:
            self._drop(key)
            raise Invalid(f"its fragments come to more than {LARGEST // limits.KIB} KiB")
        if len(partial.pieces) == count:
            self._drop(key)
            return b"".join(partial.pieces[n] for n in range(count))
        while self._partial:
            oldest = next(iter(self._partial))
            if self.held <= _HELD_BYTES and now - self._partial[oldest].began < _HELD_SECONDS:
                break
            self._drop(oldest)
        return None

    def _drop(self, key: tuple[str, bytes, int]) -> None:
        self.held -= self._partial.pop(key).cost
