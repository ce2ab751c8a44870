"""Writing events inside a transaction, and reading them back."""

from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.model.history import Event, EventKind, Source
from rescind_fence.model.intents import REVOKING_EVENTS
from rescind_fence.requests import Role
from rescind_fence.transactions import IntentKeys, Query, RequestContext, codec, index, one, queries, together
from rescind_fence.transactions.steps import Append, Drop, Length, Put, Slice, Write

# Broadcast as well as recorded. Routine gate traffic is not, or every worker would hear every other.
_ANNOUNCED = {
    *REVOKING_EVENTS.values(),
    EventKind.CREATED,
    EventKind.AMENDED,
    EventKind.REOPENED,
    EventKind.RESUMED,
    EventKind.RECONCILIATION_FINISHED,
    EventKind.RECEIPT_CORRECTED,
}
_SOURCES = {
    Role.WORKER: Source.WORKER,
    Role.SYSTEM: Source.SYSTEM,
    Role.REVIEWER: Source.REVIEWER,
    Role.GATEWAY: Source.WORKER,
}
_SKIPS, _SKIPPED = "skips", "skipped"


class Position(Protocol):
    """Where in an intent something happened: a run's authority, an attempt, a revocation."""

    @property
    def version(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def scope(self) -> str: ...


class Where(Struct, frozen=True):
    version: int
    epoch: int
    scope: str


class _Entry(Struct, array_like=True):
    """An event without its intent and sequence, which its key and its position in the list give."""

    kind: str
    at: int
    old_version: int
    new_version: int
    epoch: int
    scope: str
    actor: str
    source: str
    reason: str
    trace_id: str
    details: dict[str, Any]


class Skips(Struct, frozen=True, array_like=True):
    """Where a loss made the sequence jump: from each of these positions on, so much is added."""

    jumps: tuple[tuple[int, int], ...] = ()

    def sequence(self, position: int) -> int:
        return position + max((added for first, added in self.jumps if first <= position), default=0)

    def position(self, sequence: int) -> int:
        """That of the last event at or before a sequence."""
        added = 0
        for first, more in self.jumps:
            if sequence < first + more:
                return min(sequence - added, first - 1)
            added = more
        return sequence - added

    def jump(self, length: int, sequence: int) -> "Skips":
        """Give the next event of a history this sequence."""
        return Skips((*self.jumps, (length + 1, sequence - length - 1)))


def source_of(ctx: RequestContext) -> Source:
    return _SOURCES.get(ctx.principal.role, Source.USER)


def append(
    keys: IntentKeys,
    ctx: RequestContext,
    now: int,
    kind: EventKind,
    where: Position,
    reason: str = "",
    /,
    *,
    old_version: int | None = None,
    source: str | None = None,
    **details: Any,
) -> Append:
    entry = _Entry(
        kind,
        now,
        where.version if old_version is None else old_version,
        where.version,
        where.epoch,
        where.scope,
        ctx.actor,
        source or source_of(ctx),
        reason,
        ctx.trace_id,
        details,
    )
    if kind not in _ANNOUNCED:
        return Append(keys.history, codec.dump(entry))
    topic = index.join(keys.tenant, keys.id)
    return Append(keys.history, codec.dump(entry), keys.partition.outbox, topic, keys.state)


def recovered(
    keys: IntentKeys, ctx: RequestContext, now: int, where: Position, follows: int, *, doubted: bool
) -> Append:
    return append(keys, ctx, now, EventKind.RECOVERED, where, follows=follows, doubted=doubted)


def following(write: Append, follows: int) -> Append:
    """The same `recovered` event, after another sequence."""
    entry = codec.parser(_Entry)(write.record)
    return replace(write, record=codec.dump(replace(entry, details=entry.details | {"follows": follows})))


def outline(record: str) -> tuple[str, Where]:
    """An event's kind, and where the whole intent stood before it, as far as the event shows."""
    entry = codec.parser(_Entry)(record)
    return entry.kind, Where(entry.old_version or entry.new_version, entry.epoch, scopes.ROOT)


def events(keys: IntentKeys, after: int, limit: int) -> Query[list[Event]]:
    """By position, which stands in for the sequence until `Skips` has been applied."""
    return one(
        Slice(keys.history, after, limit),
        lambda rows: [_event(keys.id, sequence, row) for sequence, row in enumerate(rows, after + 1)],
    )


def event_at(keys: IntentKeys, position: int) -> Query[Event | None]:
    def numbered(found: tuple[Skips, list[Event]]) -> Event | None:
        jumps, rows = found
        return replace(rows[0], sequence=jumps.sequence(position)) if rows else None

    return together(skips(keys), events(keys, position - 1, 1)).map(numbered)


def skips(keys: IntentKeys) -> Query[Skips]:
    return queries.record(keys.state, _SKIPS, Skips).map(lambda found: found or Skips())


def readable_skips(keys: IntentKeys) -> Query[Skips | None]:
    def parse(stored: str | None) -> Skips | None:
        try:
            return codec.parser(Skips)(stored) if stored else Skips()
        except codec.Unreadable:
            return None

    return queries.text(keys.state, _SKIPS).map(parse)


def save_skips(keys: IntentKeys, skips: Skips) -> list[Write]:
    """The latest is repeated as a plain number, for `txn.lua`."""
    if not skips.jumps:
        return [Drop(keys.state, _SKIPS), Drop(keys.state, _SKIPPED)]
    return [Put(keys.state, _SKIPS, codec.dump(skips)), Put(keys.state, _SKIPPED, str(skips.jumps[-1][1]))]


def saves_skips(write: Write) -> bool:
    """Whether a write to an intent's state sets one of the fields of `save_skips`."""
    return type(write) is Put and write.field in (_SKIPS, _SKIPPED)


def skips_in(write: Write) -> Skips | None:
    return codec.parser(Skips)(write.value) if type(write) is Put and write.field == _SKIPS else None


def length(keys: IntentKeys) -> Query[int]:
    return one(Length(keys.history), int)


def announced(topic: str, position: int, record: str) -> tuple[str, Event]:
    """The tenant and the event that an outbox entry stands for."""
    tenant, intent = topic.split("\0")
    return tenant, _event(intent, position, record)


def _event(intent: str, sequence: int, record: str) -> Event:
    entry = codec.parser(_Entry)(record)
    fields = {name: getattr(entry, name) for name in entry.__struct_fields__}
    fields["at"] = timestamps.to_date(entry.at)
    return Event(intent=intent, sequence=sequence, **fields)
