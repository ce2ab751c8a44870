"""When an intent may be erased, and the transaction that closes it to content for good."""

from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.errors import Conflict
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation
from rescind_fence.records import erasure as records
from rescind_fence.records import history, intents, operations, ownership, redaction, retention, runs
from rescind_fence.records.ledger import BEING_CHECKED, FOR_A_PERSON, Bucket
from rescind_fence.records.receipts import Tally
from rescind_fence.rules import retention as retention_rules
from rescind_fence.transactions import IntentKeys, Query, RequestContext, Stored, Txn, build, index, queries
from rescind_fence.transactions.steps import Delete, Sized
from rescind_fence.transactions.tombstones import Erased, Marker


class ErasureSnapshot(NamedTuple):
    tombstone: Stored[retention.Tombstone] | None
    state: intents.State
    events: int
    operations: dict[Bucket, int]
    live_runs: int
    # Clean-ups and undos.
    cleanups: int
    limits_set: bool
    failed_cleanups: int
    failed_undos: int = 0

    @property
    def ending(self) -> Revocation | None:
        return retention_rules.ending(self.state.fences, index.EVER)


def snapshot(keys: IntentKeys) -> Query[ErasureSnapshot]:
    live = (index.at(f"run.{state}", scopes.ROOT) for state in (runs.RunState.RUNNING, runs.RunState.BLOCKED))
    return build(
        ErasureSnapshot,
        records.tombstone(keys),
        intents.state(keys, scopes.ROOT),
        history.length(keys),
        operations.tally(keys, scopes.ROOT, index.EVER),
        queries.count(keys.index, *live),
        queries.count(keys.index, index.starting(index.join(ownership.WAITING, ""))),
        retention.limits_set(keys),
        queries.count(keys.index, index.at("cleanup.failed", scopes.ROOT)),
    )


def erase(
    keys: IntentKeys, ctx: RequestContext, erased: Erased, found: ErasureSnapshot, now: int
) -> Txn | None:
    """None if it has been begun already."""
    if found.tombstone:
        return None if found.tombstone.record.erased else of_archived(keys, found.tombstone, erased, now)
    if obstacles := _obstacles(keys, found):
        raise Conflict(f"intent {keys.id!r} cannot be erased yet: {'; '.join(obstacles)}")
    return of_kept(keys, ctx, erased, found, now)


def _obstacles(keys: IntentKeys, found: ErasureSnapshot) -> list[str]:
    """What is open needs its arguments, to be checked, settled or performed."""
    if found.state.head is None:
        raise intents.missing(keys)
    if found.ending is None:
        return ["it has not ended. Cancel or complete it first"]
    if found.ending.idle and (found.limits_set or retention_rules.limited(found.state.head.current)):
        return ["its conversation's next message would start without its limits. Cancel it first"]
    counts = {
        "runs that have not stopped": found.live_runs,
        "operations in flight or being checked": sum(found.operations[b] for b in BEING_CHECKED),
        "operations for a person to resolve": sum(found.operations[b] for b in FOR_A_PERSON),
        "clean-ups or undos still to be performed": found.cleanups,
        "failed undos or clean-ups, whose arguments a person may need (`despite_failures` erases them)": (
            found.failed_undos + found.failed_cleanups
        ),
    }
    return [f"{what}: {count}" for what, count in counts.items() if count]


def of_kept(keys: IntentKeys, ctx: RequestContext, erased: Erased, found: ErasureSnapshot, now: int) -> Txn:
    head, ending = found.state.head, found.ending
    assert head is not None
    assert ending is not None
    # For a replica of release 0.1, which takes it for archived. Its receipt must claim nothing.
    tally = Tally(found.operations, {}, None, incomplete=True)
    tombstone = retention.tombstone_of(Marker(erased.at, ""), ending, tally, head.current.groups)
    txn = records.begin(keys, None, replace(tombstone, erased=erased, kept=True), now)
    after = replace(redaction.record(head), revision=head.revision + 1, erased_at=erased.at)
    txn.include(intents.save(keys, head, after))
    # Whatever could open something again is an event.
    txn.require(Sized(keys.history, found.events))
    where = history.Where(head.current.version, head.epoch, scopes.ROOT)
    txn.write(history.append(keys, ctx, now, EventKind.ERASED, where, erased.reason))
    return txn


def of_archived(keys: IntentKeys, stored: Stored[retention.Tombstone], erased: Erased, now: int) -> Txn:
    return records.begin(keys, stored, replace(stored.record, erased=erased), now)


def of_lost(keys: IntentKeys, known: retention.Tombstone, erased: Erased, now: int) -> Txn:
    """A loss has taken the intent. Its id stays used, or a new intent would be erased in its place."""
    txn = records.begin(keys, None, replace(known, erased=erased, kept=False), now)
    txn.write(*map(Delete, (*redaction.hashes(keys), keys.index, keys.history)))
    return txn
