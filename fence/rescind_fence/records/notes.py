"""How notes are kept. The history has each change to one."""

from collections.abc import Sequence
from typing import Any

from rescind_fence import limits, timestamps
from rescind_fence.model.notes import Constraint, Ledger, Note, Resource, Wait, WaitState
from rescind_fence.records import effect_holds
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, codec, index, queries
from rescind_fence.transactions.steps import Equals, Join, Put, Span

_ANY: Any = Note
# Those that have not been lifted, by when they expire.
_CONSTRAINTS = "constraint.live"
OPEN_WAITS = index.starting("wait.open\0")


def ledger_of(note: Note) -> Ledger:
    return Ledger(type(note).__name__.lower())


def note(keys: IntentKeys, ledger: Ledger, id: str) -> Query[Stored[Any] | None]:
    return queries.stored(keys.values, _field(ledger, id), _ANY)


def resource(keys: IntentKeys, name: str) -> Query[Stored[Resource] | None]:
    return note(keys, Ledger.STATE, name)


def listing(ledger: Ledger) -> Span:
    return index.starting(index.join("note", ledger, ""))


def unexpired(now: int) -> Span:
    return index.at(_CONSTRAINTS, "", since=now + 1)


def listed(keys: IntentKeys, spans: Sequence[Span], limit: int) -> Query[list[tuple[str, Any]]]:
    return queries.rows(Join(keys.index, spans, limit, keys.values), codec.parser(_ANY))


def save(keys: IntentKeys, stored: Stored[Any] | None, after: Note) -> Txn:
    field = _field(ledger_of(after), after.id)
    txn = Txn(
        [Equals(keys.values, field, stored.text if stored else None)],
        [Put(keys.values, field, codec.dump(after))],
    )
    txn.write(*index.changes(keys.index, _entries(stored.record) if stored else set(), _entries(after)))
    return txn


def _field(ledger: Ledger, id: str) -> str:
    return f"note:{limits.digest(ledger, id)}"


def _entries(seen: Note) -> set[str]:
    field = _field(ledger := ledger_of(seen), seen.id)
    entries = {index.join("note", ledger, index.age(timestamps.from_date(seen.at)), field)}
    if isinstance(seen, Constraint) and seen.lifted_by is None:
        until = timestamps.from_date(seen.until) if seen.until else index.EVER - 1
        entries.add(index.member(_CONSTRAINTS, "", until, field))
        if seen.withholds:
            entries.add(effect_holds.entry(seen.scope, field))
    if isinstance(seen, Wait) and seen.state is not WaitState.DONE:
        entries.add(index.join("wait.open", index.age(timestamps.from_date(seen.at)), field))
    return entries
