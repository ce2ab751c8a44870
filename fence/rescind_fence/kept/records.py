"""How stamped values are kept. Each version has its own, so a newer one overwrites no history."""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rescind_fence import moments
from rescind_fence.kept.model import Kind, Shelf, Stamped
from rescind_fence.store import codec, index
from rescind_fence.store.codec import Stored
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.txn import Add, Append, Equals, Join, Put, Query, Slice, Span, Txn, Write, one

_KEPT = "kept\0"


class Item(Struct, frozen=True):
    value: Any
    kind: Kind
    name: str
    intent: str
    version: int
    epoch: int
    scope: str
    sender: str
    at: int

    def stamped(self, stale: bool, sequence: int = 0) -> Stamped:
        made = self.intent, self.version, self.scope
        at = moments.to_date(self.at)
        return Stamped(self.value, self.kind, self.name, *made, stale, self.sender, at, sequence)


def shelved(keys: IntentKeys, spans: Sequence[Span], limit: int) -> Query[list[tuple[str, Stored[Item]]]]:
    read = Join(keys.index, spans, limit, keys.values, _KEPT)
    return one(read, lambda rows: [(entry, codec.stored_parser(Item)(stored)) for entry, stored in rows])


def latest(keys: IntentKeys, shelf: Shelf, kind: Kind, name: str, version: int) -> Query[Stored[Item] | None]:
    stem = _stem(shelf, kind, name)
    span = Span(f"[{stem}{index.age(version)}", index.starting(stem).high)
    return shelved(keys, [span], 1).map(lambda rows: rows[0][1] if rows else None)


def everything_on(shelf: Shelf) -> Span:
    return index.starting(_KEPT + index.join(shelf.task, *([] if shelf.task else [shelf.scope]), ""))


def save(keys: IntentKeys, shelf: Shelf, before: Stored[Item] | None, item: Item) -> Txn:
    place = _stem(shelf, item.kind, item.name) + index.age(item.version)
    field = hashlib.sha256(place.encode()).hexdigest()[:32]
    return Txn(
        [Equals(keys.values, _KEPT + field, before.text if before else None)],
        [Put(keys.values, _KEPT + field, codec.dump(item)), Add(keys.index, index.join(place, field))],
    )


def post(keys: IntentKeys, message: Item) -> Write:
    return Append(keys.mailbox(message.name), codec.dump(message))


def message(keys: IntentKeys, mailbox: str, after: int) -> Query[Item | None]:
    return one(
        Slice(keys.mailbox(mailbox), after, 1), lambda rows: codec.parser(Item)(rows[0]) if rows else None
    )


def _stem(shelf: Shelf, kind: Kind, name: str) -> str:
    return _KEPT + index.join(shelf.task, shelf.scope, kind, name, "")
