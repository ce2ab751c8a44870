"""The reads behind a receipt. They count index ranges, so their cost does not follow the ledger's size."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits, scopes
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import OperationEntry
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.records import (
    cleanups,
    ledger,
    operations,
    recovery,
    runs,
    tasks,
    unfenced,
    unfenced_placeholders,
)
from rescind_fence.records.ledger import Attempt, Bucket, Record
from rescind_fence.records.runs import RunState
from rescind_fence.transactions import (
    IntentKeys,
    Query,
    Stored,
    build,
    each,
    index,
    one,
    optional,
    queries,
    together,
)
from rescind_fence.transactions.steps import Equals, Fields, Get, Guard, Put, Write
from rescind_fence.wire import Page


class Stage(StrEnum):
    """How far the reconciler has got with a revocation."""

    STARTED = "started"
    FINISHED = "finished"


class Tally(Struct, frozen=True):
    operations: dict[Bucket, int]
    runs: dict[RunState, int]
    stage: Stage | None
    incomplete: bool
    unfenced: tuple[str, ...] = ()
    dropped_tasks: int = 0
    cleanups: CleanupCounts = CleanupCounts()

    def count(self, *buckets: Bucket) -> int:
        return sum(self.operations[bucket] for bucket in buckets)

    @property
    def observed(self) -> bool:
        return OBSERVE_ONLY in self.unfenced

    @property
    def unproven(self) -> bool:
        """Something may have taken effect that nothing further will bring to light."""
        return bool(self.count(Bucket.NOT_FOUND, Bucket.FAILED) or self.incomplete or self.unfenced)


def tally(keys: IntentKeys, cause: Revocation) -> Query[Tally]:
    more = tasks.dropped(keys, cause), cleanups.tally(keys, cause)
    return tally_at(keys, cause.scope, cause.epoch, *more, since=cause.since)


def tally_at(keys: IntentKeys, scope: str, epoch: int, *more: Query[Any], since: int = 0) -> Query[Tally]:
    where = keys, scope, epoch
    incomplete = recovery.doubt(keys).map(lambda lost: lost is not None and epoch > lost)
    return build(
        Tally,
        operations.tally(*where, since),
        runs.tally(*where, since),
        stage(keys, epoch),
        incomplete,
        unfenced.names(*where, since),
        *more,
    )


def dropped_if_idle(keys: IntentKeys, cause: Revocation) -> Query[int | None]:
    """Its dropped tasks, if the whole intent has nothing else to show. It is a fifth of a tally's reads."""
    signs = each(
        [
            one(Fields(keys.operations), bool),
            runs.live(keys, scopes.ROOT, index.EVER).map(bool),
            queries.count(keys.index, index.starting("cleanup."), *unfenced.MARKED).map(bool),
            recovery.doubt(keys).map(lambda lost: lost is not None),
        ]
    )
    return together(signs, tasks.dropped(keys, cause)).map(lambda found: None if any(found[0]) else found[1])


def stage(keys: IntentKeys, epoch: int) -> Query[Stage | None]:
    return optional(Get(*_stage(keys, epoch)), Stage)


def advance(keys: IntentKeys, cause: Revocation, before: Stage | None, after: Stage) -> tuple[Guard, Write]:
    return Equals(*_stage(keys, cause.epoch), before), Put(*_stage(keys, cause.epoch), after)


def page(
    keys: IntentKeys, scope: str, epoch: int, cursor: str | None, limit: int, since: int = 0
) -> Query[Page[OperationEntry]]:
    """Operations admitted in a scope before an epoch. A later version's retry is not part of that account."""

    spans = operations.listed(scope, since, epoch)

    def entry(member: str, record: Record) -> OperationEntry | None:
        attempt = shown(member, record, scope, epoch, since)
        return ledger.entry(record.key, attempt) if attempt else None

    def parse(rows: list[tuple[str, Stored[Record]]]) -> Page[OperationEntry]:
        taken = limits.fit(entry(member, stored.record) for member, stored in rows[:limit])
        return Page([item for item in taken if item], index.cursor_after(rows, len(taken)))

    return operations.indexed(keys, index.resume(spans, cursor), limit + 1).map(parse)


def shown(member: str, record: Record, scope: str, epoch: int, since: int) -> Attempt | None:
    """The attempt through which a receipt shows the operation, if this is the member that lists it."""
    if unfenced_placeholders.is_one(record):
        return None
    families = operations.families(Bucket, since)
    within = [a for a in record.attempts if a.filed_at < epoch and scopes.covers(scope, a.scope)]
    # An operation retried across epochs has a member for each state that it had. The last one counts.
    mine = (index.split(m) for m in operations.bucket_entries(record))
    last = max(at for family, where, at, _ in mine if family in families and where == scope and at < epoch)
    return ledger.deciding(within) if index.split(member)[2] == last else None


def _stage(keys: IntentKeys, epoch: int) -> tuple[str, str]:
    return keys.state, f"stage\0{epoch}"
