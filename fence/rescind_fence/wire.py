"""The envelope that calls and answers travel in. All of it is JSON, and unknown fields are ignored."""

import functools
import typing
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from rescind_fence.errors import (
    Archived,
    Conflict,
    CursorExpired,
    Forbidden,
    Invalid,
    NotFound,
    RescindError,
    Unavailable,
)
from rescind_fence.requests import Request

T = TypeVar("T")

FORMAT = 1
# The largest request or answer. With its envelope, it is below the 1 MiB that NATS allows by default.
MESSAGE_BYTES = 1000 * 1024
# The least `max_payload` that the control plane runs on. A waiting cancel is one message in the journal.
LEAST_PAYLOAD = 32 * 1024
# For a token and the JSON around a bundle, or for headers.
_ENVELOPE_BYTES = 1024
_NULL = Raw(b"null")
_ERRORS = {
    error.code: error for error in (Invalid, NotFound, Archived, CursorExpired, Forbidden, Unavailable)
}


class Page(Struct, Generic[T], frozen=True):
    """One part of a listing. Pass `cursor` back for the next part; it is None after the last."""

    items: list[T]
    cursor: str | None = None
    # The ids of intents, tokens or holds that are left out because their records cannot be read.
    damaged: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, position: int) -> T:
        return self.items[position]


class Call(Struct, frozen=True, omit_defaults=True):
    # The same for every resend, which is how the store knows a change that it has already made.
    id: str
    method: str
    body: Raw
    # Milliseconds on the store's clock, after which a change must not be made.
    deadline: int = 0
    traceparent: str = ""


class Calls(Struct, frozen=True):
    """Calls that were ready together. They share a message and nothing else."""

    format: int
    token: str
    # Each is decoded separately, so that a malformed one does not take its neighbours with it.
    calls: list[Raw]


class Problem(Struct, frozen=True, omit_defaults=True):
    code: str
    message: str
    current_version: int | None = None
    # Seconds. The call was turned away unread, so it changed nothing.
    retry_after: float | None = None

    @classmethod
    def of(cls, error: RescindError) -> "Problem":
        return cls(error.code, str(error), error.current_version if isinstance(error, Conflict) else None)

    def error(self) -> RescindError:
        if self.code == Conflict.code:
            return Conflict(self.message, self.current_version)
        return _ERRORS.get(self.code, RescindError)(self.message)


class Answer(Struct, frozen=True, omit_defaults=True):
    # Empty when the message was too malformed to tell which calls it held.
    id: str
    # The store's clock, which callers set their deadlines by.
    now: int = 0
    body: Raw = _NULL
    problem: Problem | None = None


class Answers(Struct, frozen=True):
    format: int
    answers: list[Answer]


@functools.cache
def answer_type(kind: type[Request[Any]]) -> Any:
    """The `T` of a `Request[T]`."""
    return typing.get_args(kind.__orig_bases__[0])[0]  # type: ignore[attr-defined]


def encode(what: str, value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise Invalid(f"{what} cannot be sent as JSON: {error}") from None


def decode(what: str, data: bytes | Raw, kind: type[T]) -> T:
    try:
        return _decoder(kind).decode(data)  # type: ignore[no-any-return, arg-type]
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Invalid(f"malformed {what}: {str(error)[:300]}") from None


@functools.lru_cache(maxsize=1024)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Making one for a union or a list takes far longer than a small message does to decode."""
    return msgspec.json.Decoder(kind)


def check_format(found: int) -> None:
    if found != FORMAT:
        raise Invalid(f"the message is in format {found}, and this release speaks format {FORMAT}")


def message_bytes(max_payload: int) -> int:
    """How much to put in one message. One past the server's limit ends the connection."""
    return min(MESSAGE_BYTES, max(max_payload - _ENVELOPE_BYTES, max_payload // 2))


def bundles(items: Iterable[tuple[T, int]], most: int = MESSAGE_BYTES) -> Iterator[list[T]]:
    """Group items, given with their sizes, into as few messages as will carry them."""
    bundle: list[T] = []
    room = most
    for item, size in items:
        if bundle and size > room:
            yield bundle
            bundle, room = [], most
        bundle.append(item)
        room -= size + 1
    if bundle:
        yield bundle
