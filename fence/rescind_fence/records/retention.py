"""An archived intent's tombstone, and the reads that say whether an intent may be archived."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.model.budgets import Pot
from rescind_fence.model.intents import Revocation, Version
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.records import (
    budgets,
    effect_holds,
    fences,
    history,
    inbox,
    inbox_waits,
    intents,
    operations,
    ownership,
    tasks,
)
from rescind_fence.records.ledger import Bucket
from rescind_fence.records.receipts import Tally
from rescind_fence.records.runs import RunState
from rescind_fence.transactions import (
    IntentKeys,
    PartitionKeys,
    Query,
    build,
    codec,
    each,
    index,
    queries,
    together,
    tombstones,
)
from rescind_fence.transactions.jobs import Job
from rescind_fence.transactions.steps import Add, Count, Fields, Put, Remove, Score, Span, Write

# In an intent's index. An operation that was retried under a later epoch may be there more than once.
OPERATIONS = [index.at(bucket, scopes.ROOT) for bucket in operations.LISTED]
TASKS = tasks.spans(list(tasks.Family), scopes.ROOT)
# In a tenant's listing: the intents that have a tombstone and have not been archived.
_KEPT = "erased\0"
_NAMELESS = "abilities whose names are no longer kept"


class Tombstone(tombstones.Marker, frozen=True):
    """Enough to answer a cancel truthfully. Of users' text it has actors, groups and why it was erased."""

    cause: Revocation
    # Without the counts that are zero. Failed calls and unfenced abilities are counted as `not_found`,
    # for a reader that knows of neither.
    tally: Tally
    failed: int = 0
    # Of an idle conversation, for the intent that takes it over.
    groups: tuple[str, ...] = ()
    erased: tombstones.Erased | None = None
    # It was erased and has not been archived, so its records are still there.
    kept: bool = False


class RetentionSnapshot(NamedTuple):
    """An intent at one instant."""

    state: intents.State
    first: Version
    events: int
    skips: history.Skips
    # Clean-ups and compensations included.
    operations: dict[Bucket, int]
    # Entries in the spans of `under_way`.
    under_way: int


def tombstone(keys: IntentKeys) -> Query[Tombstone | None]:
    """Of an intent that is archived, or of an erased conversation that goes on in another intent."""
    found = queries.record(*tombstones.place(keys), Tombstone)
    return found.map(lambda gone: gone if gone and (not gone.kept or gone.cause.idle) else None)


def save_tombstone(keys: IntentKeys, made: Tombstone) -> list[Write]:
    listed = (Add if made.kept else Remove)(keys.partition.intents(keys.tenant), _KEPT + keys.id)
    return [Put(*tombstones.place(keys), codec.dump(made)), listed]


def any_archived(partition: PartitionKeys, tenant: str) -> Query[bool]:
    reads = [Fields(partition.tombstones(tenant)), Count(partition.intents(tenant), index.starting(_KEPT))]
    return Query(reads, lambda found: found[0] > found[1])


def tombstone_of(
    marker: tombstones.Marker, cause: Revocation, tally: Tally, groups: tuple[str, ...]
) -> Tombstone:
    failed = tally.count(Bucket.FAILED)
    not_found = tally.count(Bucket.NOT_FOUND) + failed + bool(tally.unfenced)
    counts = tally.operations | {Bucket.FAILED: 0, Bucket.NOT_FOUND: not_found}
    counted = replace(
        tally,
        operations={bucket: n for bucket, n in counts.items() if n},
        runs={state: n for state, n in tally.runs.items() if n},
        unfenced=tuple(name if name == OBSERVE_ONLY else _NAMELESS for name in tally.unfenced[:1]),
    )
    bare = replace(cause, reason="", remainder=None, traceparent=None)
    return Tombstone(marker.at, marker.file, bare, counted, failed, groups if cause.idle else ())


def at_work() -> list[Span]:
    """Where an intent's live runs and tasks are listed."""
    live = (index.at(f"run.{state}", scopes.ROOT) for state in (RunState.RUNNING, RunState.BLOCKED))
    return [*live, *tasks.spans(tasks.LIVE, scopes.ROOT)]


def under_way(keys: IntentKeys) -> list[tuple[str, Span]]:
    """Where live runs, tasks, clean-ups, undos, open requests and unswept revocations are listed."""
    spans = [
        *at_work(),
        *(index.starting(index.join(family, "")) for family in (ownership.WAITING, intents.UNSWEPT)),
        inbox.OPEN,
    ]
    waits = keys.partition.intents(keys.tenant), inbox_waits.span(keys.id)
    return [*((keys.index, span) for span in spans), waits]


def snapshot(keys: IntentKeys) -> Query[RetentionSnapshot]:
    return build(
        RetentionSnapshot,
        intents.state(keys, scopes.ROOT),
        intents.numbered(keys, 1).map(lambda found: found[1]),
        history.length(keys),
        history.skips(keys),
        operations.tally(keys, scopes.ROOT, index.EVER),
        Query([Count(*where) for where in under_way(keys)], sum),
    )


def limits_set(keys: IntentKeys) -> Query[bool]:
    """Whether it has a budget, a withheld effect or a stopped scope, besides the hold that ended it."""
    pots = each([budgets.balance(keys, budgets.INTENT, pot) for pot in Pot])
    found = together(pots, queries.count(keys.index, effect_holds.ALL), fences.holds(keys))
    return found.map(lambda f: any(pot.allowed is not None for pot in f[0]) or f[1] > 0 or len(f[2]) > 1)


def any_scheduled(keys: IntentKeys, jobs: Sequence[Job]) -> Query[bool]:
    reads = [Score(keys.partition.jobs, job.member) for job in jobs]
    return Query(reads, lambda found: any(score is not False for score in found))


def leftovers(keys: IntentKeys) -> IntentKeys:
    """Where an archived intent's records wait, unseen by readers, until they are out of the listings."""
    return IntentKeys(keys.partition, keys.tenant, keys.id, "remains")
