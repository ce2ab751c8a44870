"""When an intent may go, and the transactions that take it away."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.model.intents import ENDINGS, Level, Revocation, Version
from rescind_fence.model.receipts import Receipt
from rescind_fence.records import (
    group_summaries,
    groups,
    intent_marks,
    intents,
    operations,
    recovery,
    task_queues,
    task_slots,
    tasks,
)
from rescind_fence.records import retention as records
from rescind_fence.records.fences import Fence
from rescind_fence.records.ledger import UNSETTLED, Bucket, Record
from rescind_fence.records.receipts import Tally
from rescind_fence.records.runs import RunState
from rescind_fence.rules import receipts
from rescind_fence.transactions import IntentKeys, Stored, Txn, index
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.steps import Clear, Delete, Empty, Move, Remove, Sized
from rescind_fence.transactions.tombstones import Erased, Marker
from rescind_fence.wire import Page


class Verdict(NamedTuple):
    """An intent that may be archived, as long as it stays as in the snapshot."""

    snapshot: records.RetentionSnapshot
    ending: Revocation
    tally: Tally
    # The groups whose latest receipt counts it.
    counted_in: set[str]
    # It did something, or may have, so no later receipt of its groups is whole without it.
    eventful: bool
    erased: Erased | None = None

    @property
    def sequence(self) -> int:
        return self.snapshot.skips.sequence(self.snapshot.events)


class Leftovers(NamedTuple):
    """A batch of what an archived intent has outside its own keys, each with its index entry."""

    operations: Sequence[tuple[str, Stored[Record]]]
    tasks: Sequence[tuple[str, Stored[tasks.Record]]]
    revocations: Sequence[str]
    mailboxes: Sequence[str]


def ending(path: Sequence[Fence], before: int) -> Revocation | None:
    """What ended the whole intent, if that was before a time. `path` is the root's."""
    holds = (fence.hold for fence in path if fence.hold and fence.hold.kind in ENDINGS)
    return next((hold for hold in holds if timestamps.from_date(hold.at) < before), None)


def settled(found: records.RetentionSnapshot) -> bool:
    return not (found.under_way or any(found.operations[b] for b in (*UNSETTLED, Bucket.NOT_FOUND)))


def limited(version: Version) -> bool:
    return bool(
        version.deadline or version.constraints or version.needs or version.ceiling is not Level.PRIVILEGED
    )


def archive_intent(keys: IntentKeys, verdict: Verdict, marker: Marker) -> Txn:
    """Replace the intent with its tombstone for every reader at once, in a fixed number of writes."""
    found, leftovers, listing = verdict.snapshot, records.leftovers(keys), keys.partition.intents(keys.tenant)
    assert found.state.head is not None
    joined = found.state.groups
    # Whatever an archive could lack is an event, so the history's length stands for all of it.
    txn = Txn([intents.unchanged(keys, found.state.head), Sized(keys.history, found.events)])
    txn.require(*groups.as_seen(keys, joined), *(Empty(*where) for where in records.under_way(keys)))
    txn.require(*recovery.still(keys.partition, closed=""))
    tombstone = records.tombstone_of(marker, verdict.ending, verdict.tally, found.state.head.current.groups)
    erased = verdict.erased and replace(verdict.erased, in_archive=True)
    txn.include(group_summaries.remove(keys, found.state.summaries))
    txn.write(
        *records.save_tombstone(keys, replace(tombstone, erased=erased)),
        Move(keys.state, leftovers.state),
        Move(keys.index, leftovers.index),
        Move(keys.operations, leftovers.operations),
        *map(Delete, (keys.runs, keys.values, keys.history)),
        Remove(listing, intents.listing(keys.id, found.first.at)),
        intent_marks.set_stuck(keys, False),
        Clear(listing, task_queues.parked(keys.id)),
        *task_slots.free_beneath(keys, scopes.ROOT),
        Job.of("remove", keys, "").schedule(
            keys.partition.jobs, timestamps.from_date(marker.at), Rank.COLLECT
        ),
    )
    txn.write(*groups.leave(keys, joined, verdict.counted_in, acted=verdict.eventful))
    return txn


def last_receipt(keys: IntentKeys, found: records.Tombstone | None) -> Receipt:
    """The receipt of an archived intent's ending, from the counts in its tombstone."""
    if found is None:
        raise intents.missing(keys)
    counts = dict.fromkeys(Bucket, 0) | found.tally.operations | {Bucket.FAILED: found.failed}
    counts[Bucket.NOT_FOUND] -= found.failed + bool(found.tally.unfenced)
    tally = replace(found.tally, operations=counts, runs=dict.fromkeys(RunState, 0) | found.tally.runs)
    made = receipts.receipt(keys.id, found.cause, tally, Page([]))
    return replace(made, summary=f"{made.summary} The {found.describe(keys.id)}.", archived_at=found.at)


def clear_away(keys: IntentKeys, batch: Leftovers) -> Txn:
    """Needs no guard: it only takes away, and nothing can add to an archived intent."""
    leftovers, txn = records.leftovers(keys), Txn()
    if not any(batch):
        return Txn(writes=[Delete(leftovers.state), Delete(leftovers.index), Delete(leftovers.operations)])
    for _, operation in batch.operations:
        txn.write(*operations.unlist(keys, operation.record))
    for _, task in batch.tasks:
        txn.write(task_slots.unreserve(keys, task.record.terms.speculative, task.record.id))
    for subqueue in {task.record.subqueue(keys.id) for _, task in batch.tasks}:
        txn.write(*subqueue.drop(keys))
    # A deferral's timer outlasts the ending that made it pointless.
    timers = (intents.deferral(keys, index.split(entry)[2]) for entry in batch.revocations)
    txn.write(*(timer.finish(keys.partition.jobs) for timer in timers))
    txn.write(*(Delete(keys.mailbox(entry.partition("\0")[2])) for entry in batch.mailboxes))
    done = [*(entry for entry, _ in (*batch.operations, *batch.tasks)), *batch.revocations, *batch.mailboxes]
    txn.write(*(Remove(leftovers.index, entry) for entry in done))
    return txn
