"""How an erasure is recorded: in the intent's tombstone, and in its partition's list of erasures.

An erased intent that has not been archived has a tombstone beside its records. Every transaction that adds to
an intent already checks for one, so keeping content out costs the others nothing.
"""

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence.records.retention import Tombstone, save_tombstone
from rescind_fence.transactions import (
    IntentKeys,
    PartitionKeys,
    Query,
    Stored,
    Txn,
    codec,
    one,
    queries,
    tombstones,
)
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.steps import Append, Equals, Length, Slice


class Entry(Struct, frozen=True):
    """All that it takes to erase an intent again."""

    tenant: str
    intent: str
    tombstone: Tombstone


def tombstone(keys: IntentKeys) -> Query[Stored[Tombstone] | None]:
    """Whether the intent is archived, or erased, or both."""
    return queries.stored(*tombstones.place(keys), Tombstone)


def begin(keys: IntentKeys, before: Stored[Tombstone] | None, after: Tombstone, now: int) -> Txn:
    txn = _save(keys, before, after)
    txn.write(
        Append(_listing(keys.partition), codec.dump((keys.tenant, keys.id))),
        job(keys).schedule(keys.partition.jobs, now, Rank.COLLECT),
    )
    return txn


def note(keys: IntentKeys, before: Stored[Tombstone], **progress: object) -> Txn:
    assert before.record.erased is not None
    return _save(keys, before, replace(before.record, erased=replace(before.record.erased, **progress)))


def job(keys: IntentKeys) -> Job:
    return Job.of("erase", keys, "")


def count(partition: PartitionKeys) -> Query[int]:
    return one(Length(_listing(partition)), int)


def listed(partition: PartitionKeys, start: int, limit: int) -> Query[list[tuple[str, str]]]:
    """Tenants and ids, oldest first."""
    parse = codec.parser(tuple[str, str])
    return one(Slice(_listing(partition), start, limit), lambda rows: list(map(parse, rows)))


def draft_history(keys: IntentKeys) -> str:
    """Where the history is copied without its content, to take its place."""
    return IntentKeys(keys.partition, keys.tenant, keys.id, "erasing").history


def _save(keys: IntentKeys, before: Stored[Tombstone] | None, after: Tombstone) -> Txn:
    place = tombstones.place(keys)
    guards = [Equals(*place, before.text if before else None)]
    return Txn(guards, save_tombstone(keys, after), redacted=True)


def _listing(partition: PartitionKeys) -> str:
    return partition.key("erasures")
