"""Lets the account of an erased intent go on, as with a late report, and keeps all content out of it."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec.structs import replace

from rescind_fence.errors import Conflict
from rescind_fence.model.erasure import ERASED
from rescind_fence.records import redaction
from rescind_fence.records.retention import Tombstone
from rescind_fence.transactions import Query, Stored, Txn, codec, each, queries, tombstones
from rescind_fence.transactions.keys import tombstone_over
from rescind_fence.transactions.steps import Append, Drop, Equals, Keep, Put, Write

_Found = list[Stored[Tombstone] | None]


async def redact(txn: Txn, read: Callable[[Query[_Found]], Awaitable[_Found]]) -> bool:
    """If an erasure may be why a transaction was refused, take its content out and say so."""
    if txn.redacted or not (places := list(tombstones.added_to(txn.writes))):
        return False
    found = dict(zip(places, await read(each([queries.stored(*p, Tombstone) for p in places])), strict=True))
    erased = {place: stored.text for place, stored in found.items() if stored and stored.record.kept}
    if erased:
        txn.writes = [
            left
            for write in txn.writes
            for left in (_left_of(write) if tombstone_over(write.key) in erased else [_answer(write)])
        ]
        txn.require(*(Equals(*place, erased.get(place)) for place in places))
        txn.redacted = True
    return bool(erased)


def _left_of(write: Write) -> Iterator[Write]:
    opens_a_run = type(write) is Put and write.key.endswith(":runs") and write.field.startswith("binding\0")
    if opens_a_run or (type(write) is Drop and write.field == "held\0"):
        raise Conflict("the intent has been erased, so nothing more can be done under it")
    if type(write) is Put:
        if (value := redaction.field(write.key, write.field, write.value)) is not None:
            yield replace(write, value=value)
    elif type(write) is Append:
        if write.key.endswith(":history"):
            yield replace(write, record=redaction.event(write.record))
    elif type(write) is not Keep:
        yield write


def _answer(write: Write) -> Write:
    """The answer that is kept for a resend may repeat the request's reason."""
    if type(write) is not Keep or not write.value.startswith(codec.OBJECT):
        return write
    answer = codec.parser(dict[str, Any])(write.value)
    said = {name: ERASED for name in ("reason", "detail") if answer.get(name)}
    return replace(write, value=codec.dump(answer | said))
