"""One step of the sweep that follows a revocation: what it reads, and what it records."""

from functools import partial

from msgspec import Struct

from rescind_fence import measures, scopes
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.records import (
    history,
    inbox_waits,
    intent_marks,
    intents,
    operations,
    receipts,
    runs,
    tasks,
)
from rescind_fence.records.ledger import BEING_CHECKED
from rescind_fence.records.receipts import Stage
from rescind_fence.rules import task_lifecycle
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, build, each, index, queries, system
from rescind_fence.transactions.jobs import Job, Kind, Rank
from rescind_fence.transactions.steps import Add, Empty, Remove, Span

# After each batch a job goes to the back of the queue, so a huge intent holds up no other.
_OPERATIONS = 128
# A member with more waiting tasks than this leaves them to a job.
_FEW_TASKS = 4


class Snapshot(Struct, frozen=True):
    """What a revocation has left to do."""

    stage: Stage | None
    # Index entries of the next operations to flag.
    unflagged: list[str]
    being_checked: int
    live_runs: int
    # Waiting tasks that have yet to be started again, and to be filed away.
    restarting: int
    dropped: int
    inbox_waits: int
    last_activity: int | None

    @property
    def finishes(self) -> bool:
        return not (self.unflagged or self.being_checked)


def snapshot(keys: IntentKeys, cause: Revocation) -> Query[Snapshot]:
    covered = cause.scope, cause.epoch, cause.since
    return build(
        Snapshot,
        receipts.stage(keys, cause.epoch),
        queries.members(keys.index, _unflagged(cause), _OPERATIONS),
        each([operations.in_bucket(keys, bucket, *covered) for bucket in BEING_CHECKED]).map(sum),
        runs.live(keys, *covered),
        tasks.count(keys, task_spans("restart", cause)),
        tasks.count(keys, task_spans("collect", cause)),
        _inbox_waits(keys),
        intent_marks.last_activity(keys),
    )


def step(keys: IntentKeys, cause: Revocation, found: Snapshot, now: int, look_again: int) -> Txn:
    """If runs outlast the sweep, a job waits for them, and first looks at the time `look_again`."""
    txn, jobs, epoch = Txn(), keys.partition.jobs, str(cause.epoch)
    event = partial(history.append, keys, system(keys.tenant, cause.trace_id), now)
    if found.stage is None:
        txn.write(event(EventKind.RECONCILIATION_STARTED, cause, open=found.being_checked))
        if found.restarting:
            txn.write(Job.of("restart", keys, epoch).schedule(jobs, now))
        if found.dropped:
            txn.measure(measures.DROPPED.of(found.dropped))
            txn.write(Job.of("collect", keys, epoch).schedule(jobs, now, Rank.COLLECT))
            txn.write(event(EventKind.TASKS_DROPPED, cause, count=found.dropped))
        if found.inbox_waits:
            txn.write(inbox_waits.review(keys.partition, keys.tenant, now, keys.id))
    if not found.unflagged:
        txn.require(*(Empty(keys.index, span) for span in _unflagged(cause)))
        txn.write(Remove(keys.index, index.member(intents.UNSWEPT, cause.scope, cause.epoch)))
    if found.finishes:
        txn.require(*operations.none_in(keys, BEING_CHECKED, cause.scope, cause.epoch, cause.since))
        txn.write(event(EventKind.RECONCILIATION_FINISHED, cause))
        txn.measure(measures.RECONCILIATION.since(cause.at, now, cause.kind))
        if found.live_runs:
            txn.write(Job.of("quiet", keys, epoch).schedule(jobs, look_again, Rank.COLLECT))
        else:
            txn.measure(measures.QUIET.since(cause.at, found.last_activity or 0, cause.kind))
    guard, write = receipts.advance(
        keys, cause, found.stage, Stage.FINISHED if found.finishes else Stage.STARTED
    )
    txn.require(guard)
    txn.write(write)
    return txn


def task_spans(kind: Kind, cause: Revocation) -> list[Span]:
    """The waiting tasks that a revocation's job of this kind deals with."""
    restarts = cause.kind is StopKind.SUPERSEDED
    if kind == "restart":
        return tasks.ended_by(cause, tasks.ROOTS if restarts else ())
    return tasks.ended_by(cause, [tasks.Family.WAITING] if restarts else tasks.QUEUED)


class Leftovers(Struct, frozen=True):
    """What a member has, other than operations, before its group's stop is brought to it."""

    waiting: list[tuple[str, Stored[tasks.Record]]]
    live_runs: int
    inbox_waits: int
    last_activity: int | None


def leftovers(keys: IntentKeys) -> Query[Leftovers]:
    return build(
        Leftovers,
        tasks.indexed(keys, tasks.spans(tasks.QUEUED, scopes.ROOT), _FEW_TASKS + 1),
        runs.live(keys, scopes.ROOT, index.EVER),
        _inbox_waits(keys),
        intent_marks.last_activity(keys),
    )


def finish_with(stop: Txn, edit: Edit, cause: Revocation, found: Leftovers, look_again: int) -> None:
    """Add the whole sweep to the transaction that brings a group's stop to a member.

    It guesses that no operation is open. The guards prove that, and that no task has been queued since.
    """
    keys, now = edit.keys, edit.now
    dropped = found.waiting if cause.ends_versions_through else []
    if len(dropped) > _FEW_TASKS:
        return
    guess = Snapshot(None, [], 0, found.live_runs, 0, len(dropped), found.inbox_waits, found.last_activity)
    stop.include(step(keys, cause, guess, now, look_again))
    listed = [entry for entry, _ in dropped]
    stop.require(*(Empty(keys.index, span, listed) for span in task_spans("collect", cause)))
    if dropped:
        # The whole intent has ended, so the fences of a task's own scope make no difference.
        ended = [task_lifecycle.TaskSnapshot(task, [edit.fence], edit.head.current) for _, task in dropped]
        stop.include(task_lifecycle.settle_all(keys, ended, now)[1])
        stop.measure(measures.QUEUE_CANCELLATION.since(cause.at, now))
    # No job is left to do, and the revocation is never seen unswept.
    members = {
        intents.reconciliation(keys, cause.epoch).member,
        Job.of("collect", keys, str(cause.epoch)).member,
        index.member(intents.UNSWEPT, cause.scope, cause.epoch),
    }
    stop.writes = [w for w in stop.writes if not (isinstance(w, (Add, Remove)) and w.member in members)]


def _unflagged(cause: Revocation) -> list[Span]:
    return operations.unflagged(cause.scope, cause.epoch, cause.scope)


def _inbox_waits(keys: IntentKeys) -> Query[int]:
    return queries.count(keys.partition.intents(keys.tenant), inbox_waits.span(keys.id))
