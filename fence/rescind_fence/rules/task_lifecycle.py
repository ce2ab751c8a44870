"""What becomes of a task when its run ends, and when its version does."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import limits, timestamps
from rescind_fence.model.intents import StopKind, Version
from rescind_fence.model.runs import Ending, RunOutcome
from rescind_fence.model.tasks import ENDED, TaskState
from rescind_fence.records import fences, inbox_waits, intents
from rescind_fence.records import tasks as records
from rescind_fence.records.task_queues import Subqueue
from rescind_fence.records.tasks import Record
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, each, together
from rescind_fence.transactions.steps import Put

# A task that takes its worker down with it each time must not take down the fleet.
_LOSSES = 10
_KEPT_LOSING = (
    f"its worker was lost {_LOSSES} times: each time, no heartbeat came for a whole lease. The task may "
    "crash the process, use up its memory, or make a long call that holds the GIL; or the worker was frozen "
    'or cut off. With isolation="process", a task cannot take its worker with it'
)


class TaskSnapshot(Struct, frozen=True):
    """A task, with the fences above it and the intent's latest version."""

    stored: Stored[Record]
    path: list[fences.Fence]
    latest: Version

    @property
    def task(self) -> Record:
        return self.stored.record

    @property
    def fate(self) -> StopKind | None:
        return fences.fate(self.path, self.task.version)


def snapshots(keys: IntentKeys, wanted: Sequence[tuple[str, str]]) -> Query[list[TaskSnapshot | None]]:
    """For tasks given by id and scope."""
    if not wanted:
        return each([])
    places = list({scope for _, scope in wanted})

    def combine(
        found: tuple[intents.Head, list[list[fences.Fence]], list[Stored[Record] | None]],
    ) -> list[TaskSnapshot | None]:
        head, paths, tasks = found
        path = dict(zip(places, paths, strict=True))
        return [
            TaskSnapshot(stored, path[stored.record.scope], head.current) if stored else None
            for stored in tasks
        ]

    return together(
        intents.existing_head(keys),
        each([fences.along(keys, scope) for scope in places]),
        each([records.task(keys, id) for id, _ in wanted]),
    ).map(combine)


def settled(found: TaskSnapshot, task: Record, now: int) -> Record:
    """Where the fences leave a task that no run holds. Readers and the reconciler both go by this."""
    fate = fences.fate(found.path, task.version)
    if fate is None:
        return task
    if fate is StopKind.SUPERSEDED and task.terms.restart:
        return renewed(task, found.latest, now)
    task = replace(task, terms=replace(task.terms, restart=False))
    if task.state in ENDED:
        return task
    return replace(task, state=TaskState(fate), dropped=not found.task.run)


def settle_all(keys: IntentKeys, found: Iterable[TaskSnapshot | None], now: int) -> tuple[int, Txn]:
    """Record what `settled` says of waiting tasks. Also gives the number that start again."""
    txn, restarted, dead = Txn(), 0, set[Subqueue]()
    for one in found:
        if one and one.fate and not one.task.run:
            after = settled(one, one.task, now)
            txn.include(records.save(keys, one.stored, after))
            restarted += after.state is TaskState.QUEUED
            dead.add(one.task.subqueue(keys.id))
    txn.write(*(write for subqueue in dead for write in subqueue.drop(keys)))
    return restarted, txn


def renewed(task: Record, version: Version, now: int) -> Record:
    """A delay that has not run out still holds. The old version's backoff, or its wait, does not."""
    waited = task.attempts and task.attempts[-1].ending == Ending.WAITED
    due = now if task.failures or waited else max(task.due, now)
    fresh = replace(task.under(version), failures=0, losses=0, error="", dropped=False, awaits="")
    return replace(fresh, state=TaskState.QUEUED, due=due)


def abandoned(task: Record, now: int) -> Record:
    return _released(task, RunOutcome(Ending.ABANDONED), now)


def acknowledged(keys: IntentKeys, found: TaskSnapshot) -> Txn:
    if found.fate is None:
        return Txn()
    return records.save(keys, found.stored, replace(found.task, state=TaskState.CANCELLING))


def overdue(keys: IntentKeys, found: TaskSnapshot, now: int) -> Txn:
    """Its run is fenced and will not stop. If the task is still wanted, it goes on without that run."""
    left = settled(found, abandoned(found.task, now), now)
    if left.state is not TaskState.QUEUED:
        left = replace(found.task, state=TaskState.CANCELLATION_BLOCKED)
    return records.save(keys, found.stored, left)


def ended(
    keys: IntentKeys, found: TaskSnapshot, outcome: RunOutcome, completed: bool, now: int
) -> tuple[TaskState, Txn]:
    """`completed` says that the run was stopped by nothing but its own completion of the intent."""
    task, values = _released(found.task, outcome, now), dict[str, Any]()
    # An adoption may have given the task a newer version than this attempt worked under.
    own_version = task.attempts[-1].version == task.version
    if outcome.ending is Ending.FINISHED and own_version and (completed or found.fate is None):
        task = _finished(task, outcome)
        values[records.result_field(task.id)] = outcome.result
    elif outcome.ending is Ending.FAILED and own_version:
        task = replace(task, failures=task.failures + 1, error=outcome.error)
        if outcome.again_in is None or found.fate:
            task = replace(task, state=TaskState.FAILED)
    elif outcome.ending is Ending.LEASE_LOST and found.fate is None:
        task = replace(task, losses=task.losses + 1)
        if task.losses >= _LOSSES:
            task = replace(task, state=TaskState.FAILED, error=_KEPT_LOSING)
    elif outcome.ending is Ending.HANDED_OFF and outcome.successor and own_version:
        task = replace(task, name=outcome.successor.name, submitted_as=task.submitted_as or task.name)
        values[records.handoff_field(task.id)] = outcome.successor.arguments

    elif outcome.ending is Ending.WAITED and outcome.awaits and own_version:
        task = replace(task, awaits=outcome.awaits, due=now + timestamps.from_seconds(limits.DELAY_SECONDS))
    task = settled(found, task, now)
    txn = records.save(keys, found.stored, task)
    if task.awaits:
        # It may have been decided while this run was ending.
        txn.write(inbox_waits.review(keys.partition, keys.tenant, now, keys.id, task.awaits))
    for field, value in values.items():
        txn.write(Put(keys.values, field, limits.document("the value", value, limits.RESULT_BYTES)))
    return task.state, txn


def _released(task: Record, outcome: RunOutcome, now: int) -> Record:
    *earlier, last = task.attempts
    last = replace(last, ended_at=timestamps.to_date(now), ending=outcome.ending, error=outcome.error)
    due = now + timestamps.from_seconds(outcome.again_in or 0)
    return replace(task, state=TaskState.QUEUED, due=due, run="", slot=False, attempts=(*earlier, last))


def _finished(task: Record, outcome: RunOutcome) -> Record:
    if lacking := task.terms.lacking(outcome.result):
        why = outcome.error or f"its result lacks {', '.join(map(repr, lacking))}"
        return replace(task, state=TaskState.FAILED, error=limits.clip(f"it did not deliver: {why}"))
    return replace(task, state=TaskState.SUCCEEDED, error=outcome.error)
