"""Tasks, and the requests that queue, start and show them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from rescind_fence import encoding, limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.budgets import Pot, check_amounts
from rescind_fence.model.checkpoints import Stamped
from rescind_fence.model.intents import Level
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority, Opened, OpenRun, TaskCall
from rescind_fence.requests import ADMINS, EVERYONE, STEERERS, WORKERS, Http, Priority, Reads, Request
from rescind_fence.wire import Page


class TaskState(StrEnum):
    """The state of a task. A stop shows here at once, for all the tasks that it covers."""

    QUEUED = "queued"
    # Out of the queue until what an earlier attempt left behind has been settled.
    BLOCKED = "blocked"
    RUNNING = "running"
    # This and the next two: its run is fenced and has not heard, has heard, or is past its stop window.
    CANCEL_REQUESTED = "cancel_requested"
    CANCELLING = "cancelling"
    CANCELLATION_BLOCKED = "cancellation_blocked"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SUPERSEDED = "superseded"


WAITING = (TaskState.QUEUED, TaskState.BLOCKED)
ENDED = (TaskState.SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED, TaskState.SUPERSEDED)


class Terms(Struct, frozen=True, omit_defaults=True):
    """How a task is queued, what it may do, and what is expected of it."""

    priority: int = 0
    speculative: bool = False
    # Start it again under the version that supersedes its own. Never for a child.
    restart: bool = False
    goal: str = ""
    effects: tuple[str, ...] | None = None
    ceiling: Level | None = None
    # Fields that its result must have: the thing that it is to make, and what shows that to be right.
    artifact: str | None = None
    evidence: tuple[str, ...] = ()

    @property
    def expected(self) -> tuple[str, ...]:
        return self.evidence if self.artifact is None else (self.artifact, *self.evidence)

    def lacking(self, result: object) -> list[str]:
        """The expected fields that a stored result does not have."""
        given = visible if isinstance(visible := encoding.visible(result), dict) else {}
        return [field for field in self.expected if given.get(field) is None]

    def check(self) -> None:
        limits.between("priority", self.priority, -limits.PRIORITY, limits.PRIORITY)
        limits.text("the goal", self.goal, limits.REASON_BYTES)
        limits.names("effect name", self.effects or (), limits.EFFECTS)
        limits.names("expected field", self.expected, limits.LABELS)


class TaskAttempt(Struct, frozen=True, omit_defaults=True):
    number: int
    run: str
    version: int
    started_at: datetime
    ended_at: datetime | None = None
    # An `Ending`; typed as text so that a reader survives ones added later.
    ending: str = ""
    error: str = ""


class Task(Struct, frozen=True):
    """A task as it was when read. Once its work is cancelled, a task that is waiting never starts."""

    intent: str
    id: str
    name: str
    arguments: dict[str, Any]
    state: TaskState
    version: int
    scope: str
    # The task that spawned or adopted it, or the run, if that had no task.
    parent: str | None
    # The options that it was submitted with, such as its priority and its ceiling.
    terms: Terms
    # When it may start, while it is queued.
    due: datetime | None
    waiting_for: str
    error: str
    # The latest 20. The history has them all.
    attempts: tuple[TaskAttempt, ...]
    # Left out of listings.
    result: Stamped | None = None
    # For the SDK: what JSON cannot say of the arguments.
    exact: Any = None


class TaskCounts(Struct, frozen=True):
    """How many of an intent's tasks are waiting, running and ended."""

    waiting: int
    running: int
    ended: int


class Submitted(Struct, frozen=True):
    """The first task of a batch, or why none was queued."""

    first: Task | None = None
    refusal: Decision | None = None


class Submit(Request[Submitted], frozen=True):
    """All of the batch is queued, or none. A task that is there already, with the same call, is left be."""

    method = "task.submit"
    changes = True
    roles = STEERERS | WORKERS

    intent: str
    version: int
    scope: str
    tasks: list[tuple[str, TaskCall]]
    terms: Terms = Terms()
    delay: float = 0
    budget: dict[Pot, float | None] = field(default_factory=dict)
    # A worker queues work only as children of its run.
    parent: Authority | None = None

    def check(self) -> None:
        super().check()
        _check_parent(self.intent, self.version, self.parent)
        if self.parent:
            self.parent.check(self.scope)
        self.terms.check()
        check_amounts(self.budget)
        limits.seconds("delay", self.delay, 0, limits.DELAY_SECONDS)
        limits.between("the number of tasks", len(self.tasks), 1, limits.BATCH)
        if len(dict(self.tasks)) < len(self.tasks):
            raise Invalid("a task id may appear once in a batch")
        for id, call in self.tasks:
            limits.name("task id", id)
            call.check()


class Adopt(Request[Submitted], frozen=True):
    method = "task.adopt"
    changes = True
    roles = STEERERS | WORKERS

    intent: str
    version: int
    task: str
    parent: Authority | None = None

    def check(self) -> None:
        super().check()
        _check_parent(self.intent, self.version, self.parent)
        limits.name("task id", self.task)
        if self.parent:
            self.parent.check(self.parent.scope)


class GetTask(Request[Task], frozen=True):
    """One task, with its result."""

    method = "task.get"
    roles = EVERYONE
    reads = Reads.VALUE
    http = Http("GET /intents/{intent}/tasks/{task}", "task", "intents")

    intent: str
    task: str

    def check(self) -> None:
        super().check()
        limits.name("task id", self.task)


class ListTasks(Request[Page[Task]], frozen=True):
    """List tasks. `live` leaves out those that have ended."""

    method = "task.list"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /intents/{intent}/tasks", "tasks", "intents")

    intent: str
    version: int | None = None
    scope: str = scopes.ROOT
    parent: str | None = None
    # Leave out those that have ended.
    live: bool = False
    limit: int = 100
    cursor: str | None = None

    def check(self) -> None:
        super().check()
        if self.parent is not None:
            limits.name("task id", self.parent)


class CountTasks(Request[TaskCounts], frozen=True):
    """How many tasks are waiting, running and ended."""

    method = "task.count"
    roles = EVERYONE
    http = Http("GET /intents/{intent}/task-counts", "count_tasks", "intents")

    intent: str
    scope: str = scopes.ROOT


class Offer(Struct, frozen=True, array_like=True):
    """A task that no other worker will be offered for a few seconds. It grants nothing."""

    intent: str
    task: str
    version: int
    scope: str
    # When the admission slot that comes with it lapses; 0 if its tenant has no limit.
    slot_until: int


class Offers(Struct, frozen=True):
    offers: list[Offer]
    # Asking again at once may bring more.
    more: bool


class Reserve(Request[Offers], frozen=True):
    method = "task.reserve"
    changes = True
    roles = WORKERS

    names: list[str]
    room: int
    labels: tuple[str, ...] = ()

    def check(self) -> None:
        limits.names("label", self.labels, limits.LABELS)
        limits.names("task name", self.names, limits.TASK_NAMES)
        limits.between("room", self.room, 1, limits.BATCH)


class Started(Opened, frozen=True):
    task: Task | None = None
    # How many of its attempts under this version have failed.
    failures: int = 0


class CountQueued(Request[int], frozen=True):
    """How many tasks a worker with these functions and labels could start now."""

    method = "task.queued"
    roles = WORKERS
    names: list[str]
    labels: tuple[str, ...] = ()

    def check(self) -> None:
        Reserve(self.names, 1, self.labels).check()


class StartTask(Request[Started], frozen=True):
    """Opens a run, as `OpenRun` does, and gives it the task in the same transaction."""

    method = "task.start"
    changes = True
    roles = WORKERS
    needs_sole_primary = True

    run: OpenRun
    task: str
    slot_until: int = 0

    def check(self) -> None:
        self.run.check()
        limits.name("task id", self.task)
        limits.between("slot_until", self.slot_until, 0)


class AdmissionLimits(Struct, frozen=True):
    """How many of a tenant's tasks may be running at once, in each class. None is no limit."""

    running: int | None = None
    speculative: int | None = None

    def of(self, speculative: bool) -> int | None:
        """The limit for speculative tasks, or the one for all others."""
        return self.speculative if speculative else self.running


class SetLimits(Request[AdmissionLimits], frozen=True):
    method = "limits.set"
    changes = True
    roles = ADMINS

    wanted: AdmissionLimits

    def check(self) -> None:
        limits.between("running", self.wanted.running, 0)
        limits.between("speculative", self.wanted.speculative, 0)


class GetLimits(Request[AdmissionLimits], frozen=True):
    method = "limits.get"
    roles = EVERYONE


class YieldSlot(Request[None], frozen=True):
    """A task that waits for another gives up its admission slot meanwhile, or the two could deadlock."""

    method = "task.rest"
    changes = True
    roles = WORKERS
    priority = Priority.REPORT

    authority: Authority
    resting: bool

    def check(self) -> None:
        self.authority.check(self.authority.scope)


def _check_parent(intent: str, version: int, parent: Authority | None) -> None:
    if parent and (parent.intent, parent.version) != (intent, version):
        raise Invalid("a child belongs to its parent's intent and version")
