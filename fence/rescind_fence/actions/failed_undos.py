"""Reading failed undos, and listing those that release 0.1 left unlisted."""

from functools import partial

from rescind_fence.actions.batch_reads import read_each
from rescind_fence.model.operations import State
from rescind_fence.records import cleanups, failed_undos, operations
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.records.ledger import Record
from rescind_fence.rules import undo
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, Stored, Txn, index, queries, together
from rescind_fence.transactions.steps import Span

_SCAN = 128
_STANDING = [operations.listing_prefix(state) for state in (State.COMMITTED, State.PARTIAL)]


def failure(keys: IntentKeys, key: str) -> Query[tuple[Record, Record | None] | None]:
    """An operation and its compensation, if its undo has failed and it still stands."""

    def parse(
        found: tuple[Stored[Record] | None, Stored[CleanupJob] | None, Stored[Record] | None],
    ) -> tuple[Record, Record | None] | None:
        original, job, compensation = found
        if original and original.record.to_be_undone and job and job.record.progress is Progress.FAILED:
            return original.record, compensation.record if compensation else None
        return None

    by = undo.key_for(key)
    read = partial(operations.operation, keys)
    return together(read(key), cleanups.cleanup(keys, by), read(by)).map(parse)


async def catch_up(store: Store, partition: PartitionKeys, tenant: str) -> bool:
    """One step of listing the undos that failed under release 0.1. Says whether all are now listed."""
    query = together(failed_undos.caught_up(partition, tenant), failed_undos.listed_since(partition, tenant))
    through, since = await store.read(partition, query)
    if through == failed_undos.ALL:
        return True
    spans = [
        Span(f"({max(p + index.age(since - 1), through or '')}", index.starting(p).high) for p in _STANDING
    ]
    entries = await store.read(partition, queries.members(partition.intents(tenant), spans, _SCAN))
    if not entries and through is None:
        return True
    places = [(store.intent(tenant, id), key) for *_, key, id in (entry.split("\0") for entry in entries)]
    found = await read_each(store, [(keys, operations.operation(keys, key)) for keys, key in places])
    asked = [p for p, op in zip(places, found, strict=True) if isinstance(op, Stored) and op.record.undoing]
    failures = await read_each(store, [(keys, failure(keys, key)) for keys, key in asked])
    failed = (place for place, failure in zip(asked, failures, strict=True) if failure)
    # It needs no guard: a mark too many is checked by its reader, and a step that is repeated does no harm.
    txn = Txn(writes=[failed_undos.mark(keys, key, failed=True) for keys, key in failed])
    finished = len(entries) < _SCAN
    txn.write(failed_undos.set_caught_up(partition, tenant, failed_undos.ALL if finished else entries[-1]))
    await store.commit(partition, txn)
    return finished
