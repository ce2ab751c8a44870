"""How clean-up jobs are stored. Each is permission to perform one effect with one set of arguments."""

from enum import StrEnum

from msgspec import Struct

from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import EffectSpec
from rescind_fence.model.runs import Authority
from rescind_fence.records import failed_undos, operations, ownership
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, codec, index, queries
from rescind_fence.transactions.jobs import Job, Lane
from rescind_fence.transactions.steps import Count, Equals, Guard, Join, Put, Write

_CLEANUP = "errand\0"


class Progress(StrEnum):
    REGISTERED = "registered"
    DUE = "due"
    DONE = "done"
    FAILED = "failed"


class CleanupJob(Struct, frozen=True):
    # Of the operation that will carry it out.
    key: str
    authority: Authority
    effect: EffectSpec
    fingerprint: str
    # Within its owner and version. The highest is performed first.
    number: int
    progress: Progress = Progress.REGISTERED
    due_since: int = 0
    # Attempts that were made before an undo was asked for again, and do not count against it.
    forgiven: int = 0
    # The gate's last reason for refusing it.
    refusal: str = ""

    @property
    def owner(self) -> str:
        mandate = self.authority.mandate
        return ownership.UNDO if mandate.undoes else ownership.of(mandate.task, self.authority.run)


def cleanup(keys: IntentKeys, key: str) -> Query[Stored[CleanupJob] | None]:
    return queries.stored(keys.state, _CLEANUP + key, CleanupJob)


def unchanged(keys: IntentKeys, key: str, seen: Stored[CleanupJob] | None) -> Guard:
    return Equals(keys.state, _CLEANUP + key, seen.text if seen else None)


def next_of(keys: IntentKeys, owner: str) -> Query[Stored[CleanupJob] | None]:
    span = ownership.under(ownership.WAITING, owner, 0, index.EVER)
    read = Join(keys.index, [span], 1, keys.state, _CLEANUP)
    return queries.first(read, codec.stored_parser(CleanupJob))


def waiting(keys: IntentKeys, owner: str, version: int) -> Query[int]:
    return queries.count(keys.index, ownership.under(ownership.WAITING, owner, version, version))


def save(keys: IntentKeys, before: Stored[CleanupJob] | None, after: CleanupJob) -> Txn:
    txn = Txn(
        [unchanged(keys, after.key, before)], [Put(keys.state, _CLEANUP + after.key, codec.dump(after))]
    )
    txn.write(*index.changes(keys.index, _entries(before.record) if before else set(), _entries(after)))
    if undoes := after.authority.mandate.undoes:
        txn.write(failed_undos.mark(keys, undoes, failed=after.progress is Progress.FAILED))
    return txn


def schedule(keys: IntentKeys, key: str, effect: str, target: str, at: int) -> list[Write]:
    """In its target's lane, so under that target's limits, and behind every check."""
    lane = Lane(keys.tenant, target, effect)
    return lane.schedule(keys.partition, Job.of("cleanup", keys, key), at, operations.RANKS)


def tally(keys: IntentKeys, cause: Revocation) -> Query[CleanupCounts]:
    since, before = cause.turn.version if cause.turn else 0, cause.ends_versions_through + 1
    spans = (
        index.at(f"cleanup.{field}", cause.scope, since=since, before=before)
        for field in CleanupCounts.__struct_fields__
    )
    return Query([Count(keys.index, span) for span in spans], lambda found: CleanupCounts(*found))


def arguments_field(key: str) -> str:
    return index.join("cleanup-arguments", key)


def _entries(seen: CleanupJob) -> set[str]:
    counted = "pending" if seen.progress in (Progress.REGISTERED, Progress.DUE) else seen.progress.value
    version = seen.authority.version
    undo = bool(seen.authority.mandate.undoes)
    entries = set() if undo else index.along(f"cleanup.{counted}", seen.authority.scope, version, seen.key)
    if counted == "pending":
        # An intent's undos form one queue, whatever their versions.
        place = 0 if undo else version, index.age(seen.number), seen.key
        entries.add(ownership.entry(ownership.WAITING, seen.owner, *place))
    return entries
