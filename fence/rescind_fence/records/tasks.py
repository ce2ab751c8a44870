"""How tasks are kept and indexed. They are filed by version, since a pause does not end one."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import subjects
from rescind_fence.model.intents import Revocation, StopKind, Version
from rescind_fence.model.tasks import ENDED, WAITING, TaskAttempt, TaskState, Terms
from rescind_fence.records import fences, inbox_waits, ownership, task_queues, task_slots
from rescind_fence.records.task_queues import Subqueue
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, build, codec, index, queries, values
from rescind_fence.transactions.steps import Equals, Guard, Join, Put, Remove, Span

_TASK = "task\0"
_FAILED = "task.failed"


class Family(StrEnum):
    """Each task is in one. A `root` is one that a supersede starts again."""

    RUNNING = "task.running"
    WAITING = "task.waiting"
    WAITING_ROOT = "task.waiting.root"
    DROPPED = "task.dropped"
    ENDED = "task.ended"
    ENDED_ROOT = "task.ended.root"


QUEUED = (Family.WAITING, Family.WAITING_ROOT)
LIVE = (Family.RUNNING, *QUEUED)
ROOTS = (Family.WAITING_ROOT, Family.ENDED_ROOT)


class Record(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    # The version whose authority it has. Only a restart or an adoption changes it.
    version: int
    scope: str = ""
    terms: Terms = Terms()
    parent: str = ""
    accounts: tuple[str, ...] = ()
    # Its first name, while a handoff has it going on as another call.
    submitted_as: str = ""

    state: TaskState = TaskState.QUEUED
    due: int = 0
    # The run that holds it. No other run's word moves it.
    run: str = ""
    # That run was given an admission slot.
    slot: bool = False
    attempts: tuple[TaskAttempt, ...] = ()
    # Under this version: attempts that raised, and attempts whose worker vanished.
    failures: int = 0
    losses: int = 0
    error: str = ""
    # It was waiting when its version ended.
    dropped: bool = False
    # Its version's, kept here to say which queue it is in.
    needs: tuple[str, ...] = ()
    # What it is parked on. It stays queued meanwhile, due far in the future.
    awaits: str = ""

    @property
    def family(self) -> Family:
        if self.state in WAITING:
            return Family.WAITING_ROOT if self.terms.restart else Family.WAITING
        if self.state not in ENDED:
            return Family.RUNNING
        return Family.DROPPED if self.dropped else Family.ENDED_ROOT if self.terms.restart else Family.ENDED

    def under(self, version: Version) -> "Record":
        """As it was submitted: what an older version worked out, and handed on, has no authority."""
        name = self.submitted_as or self.name
        return replace(self, version=version.version, needs=version.needs, name=name, submitted_as="")

    def subqueue(self, intent: str) -> Subqueue:
        rank = task_queues.rank(self.terms.priority, self.terms.speculative)
        return Subqueue(intent, self.scope, self.version, rank, task_queues.queue(self.name, self.needs))


class Arguments(NamedTuple):
    submitted: values.Boxed
    handed_on: values.Boxed

    def of(self, task: Record) -> dict[str, Any]:
        found = self.handed_on if task.submitted_as else self.submitted
        return found[0] if found else {}


def arguments(keys: IntentKeys, id: str) -> Query[Arguments]:
    return build(Arguments, values.read(keys, arguments_field(id)), values.read(keys, handoff_field(id)))


def task(keys: IntentKeys, id: str) -> Query[Stored[Record] | None]:
    return queries.stored(keys.state, _TASK + id, Record)


def unchanged(keys: IntentKeys, id: str, seen: Stored[Record] | None) -> Guard:
    return Equals(keys.state, _TASK + id, seen.text if seen else None)


def indexed(keys: IntentKeys, spans: Sequence[Span], limit: int) -> Query[list[tuple[str, Stored[Record]]]]:
    return queries.rows(Join(keys.index, spans, limit, keys.state, _TASK), codec.stored_parser(Record))


def save(keys: IntentKeys, stored: Stored[Record] | None, after: Record) -> Txn:
    id, before = after.id, stored.record if stored else None
    txn = Txn([unchanged(keys, id, stored)], [Put(keys.state, _TASK + id, codec.dump(after))])
    txn.write(*index.changes(keys.index, _entries(before) if before else set(), _entries(after)))
    if before and before.state is TaskState.QUEUED:
        txn.write(Remove(before.subqueue(keys.id).key(keys), id))
    if after.state is TaskState.QUEUED:
        txn.include(after.subqueue(keys.id).join(keys, id, after.due))
    listing = keys.partition.intents(keys.tenant)
    txn.write(*index.changes(listing, _awaiting(keys, before), _awaiting(keys, after)))
    if before and before.slot != after.slot:
        txn.write(task_slots.hold(keys, before.terms.speculative, before.scope, id, held=after.slot))
    if after.attempts and after.state is not TaskState.RUNNING:
        txn.write(ownership.wake(keys, ownership.of(id)))
    if after.state in ENDED:
        txn.wakeups.add(subjects.task_news(keys.tenant, keys.id, id))
    return txn


def spans(families: Sequence[Family], scope: str, first: int = 0, last: int = index.EVER - 1) -> list[Span]:
    """Tasks at or beneath a scope, of the versions from `first` to `last`."""
    return [index.at(family, scope, since=first, before=last + 1) for family in families]


def ended_by(cause: Revocation, families: Sequence[Family]) -> list[Span]:
    return spans(families, cause.scope, last=cause.ends_versions_through)


def still_wanted(path: Sequence[fences.Fence], scope: str) -> list[Span]:
    """The tasks that are waiting as `lifecycle.settled` has it, so that counts follow a fence at once."""
    ended_through = fences.ended_through(path)
    valid = max(fences.min_version(path), ended_through + 1)
    return [
        *spans([Family.WAITING], scope, valid),
        *spans([Family.WAITING_ROOT], scope, ended_through + 1),
        *to_restart(path, scope, [Family.ENDED_ROOT]),
    ]


def to_restart(
    path: Sequence[fences.Fence], scope: str, families: Sequence[Family], before: int | None = None
) -> list[Span]:
    """Roots that have started again under the latest version, and are still filed under an older one."""
    ended_through = fences.ended_through(path)
    return spans(families, scope, ended_through + 1, min(fences.min_version(path), before or index.EVER) - 1)


def failed(since_version: int) -> Span:
    return index.at(_FAILED, "", since=since_version)


def children(parent: str) -> Span:
    return index.starting(index.join("child", parent, ""))


def count(keys: IntentKeys, within: Sequence[Span]) -> Query[int]:
    return queries.count(keys.index, *within)


def dropped(keys: IntentKeys, cause: Revocation) -> Query[int]:
    """The same before and after the reconciler has been through them."""
    restarted = Family.WAITING_ROOT if cause.kind is StopKind.SUPERSEDED else None
    return count(
        keys, ended_by(cause, [family for family in (*QUEUED, Family.DROPPED) if family is not restarted])
    )


def arguments_field(id: str) -> str:
    return index.join("task-arguments", id)


def handoff_field(id: str) -> str:
    return index.join("task-handoff", id)


def result_field(id: str) -> str:
    return index.join("task-result", id)


def _entries(seen: Record) -> set[str]:
    entries = index.along(seen.family, seen.scope, seen.version, seen.id)
    if seen.state is TaskState.FAILED:
        entries.add(index.member(_FAILED, "", seen.version, seen.id))
    return entries | {index.join("child", seen.parent, seen.id)} if seen.parent else entries


def _awaiting(keys: IntentKeys, seen: Record | None) -> set[str]:
    parked = seen and seen.awaits and seen.state is TaskState.QUEUED
    return {inbox_waits.entry(keys, seen.awaits, seen.id)} if seen and parked else set()
