"""How stamped values are kept. Each version has its own, so a newer one overwrites no history."""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from rescind_fence import encoding, limits, timestamps
from rescind_fence.model.artifacts import Dependencies
from rescind_fence.model.checkpoints import CheckpointOwner, Kind, Label, Recalled, Stamped
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, codec, index, one, queries
from rescind_fence.transactions.steps import Add, Append, Equals, Join, Put, Slice, Span, Write

_KEPT = "kept\0"
_MAILBOX = "mailbox\0"
# In an intent's index, so that they can be removed with it. Each entry ends with a name.
MAILBOXES = index.starting(_MAILBOX)


class Item(Struct, frozen=True, omit_defaults=True):
    value: Any
    kind: Kind
    name: str
    intent: str
    version: int
    epoch: int
    scope: str
    sender: str
    at: int
    read: dict[str, int] = field(default_factory=dict)
    # For a step that declared what it depends on.
    depends_on: Dependencies | None = None
    inputs: str = ""
    artifact: str = ""

    def recalled(self, stale: bool, reusable: bool) -> Recalled:
        return Recalled(self.stamped(stale), self.read, self.depends_on, self.artifact, reusable)

    def stamped(self, stale: bool, sequence: int = 0) -> Stamped:
        made = self.intent, self.version, self.scope
        at, (value, exact) = timestamps.to_date(self.at), encoding.split(self.value)
        return Stamped(value, self.kind, self.name, *made, stale, self.sender, at, sequence, exact)


def listed(keys: IntentKeys, spans: Sequence[Span], limit: int) -> Query[list[tuple[str, Stored[Item]]]]:
    return queries.rows(Join(keys.index, spans, limit, keys.values, _KEPT), codec.stored_parser(Item))


def latest(
    keys: IntentKeys, owner: CheckpointOwner, label: Label, version: int
) -> Query[Stored[Item] | None]:
    return listed(keys, [up_to(owner, label, version)], 1).map(lambda rows: rows[0][1] if rows else None)


def up_to(owner: CheckpointOwner, label: Label, version: int) -> Span:
    """Those of this version and earlier ones, the latest first."""
    stem = _stem(owner, label)
    return Span(f"[{stem}{index.age(version)}", index.starting(stem).high)


def slot(owner: CheckpointOwner, label: Label) -> str:
    """Where a step is among the artifacts."""
    return limits.digest(_stem(owner, label))


def everything_on(owner: CheckpointOwner) -> Span:
    return index.starting(_KEPT + index.join(owner.task, *([] if owner.task else [owner.scope]), ""))


def save(
    keys: IntentKeys, owner: CheckpointOwner, label: Label, before: Stored[Item] | None, item: Item
) -> Txn:
    place = _stem(owner, label) + index.age(item.version)
    id = hashlib.sha256(place.encode()).hexdigest()[:32]
    return Txn(
        [Equals(keys.values, _KEPT + id, before.text if before else None)],
        [Put(keys.values, _KEPT + id, codec.dump(item)), Add(keys.index, index.join(place, id))],
    )


def post(keys: IntentKeys, message: Item) -> list[Write]:
    return [Append(keys.mailbox(message.name), codec.dump(message)), Add(keys.index, _MAILBOX + message.name)]


def message(keys: IntentKeys, mailbox: str, after: int) -> Query[Item | None]:
    return one(
        Slice(keys.mailbox(mailbox), after, 1), lambda rows: codec.parser(Item)(rows[0]) if rows else None
    )


def _stem(owner: CheckpointOwner, label: Label) -> str:
    return _KEPT + index.join(owner.task, owner.scope, label.kind, label.function, label.name, "")
