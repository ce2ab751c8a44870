"""Notes on an intent: constraints, resource states, decisions, plans and waits, and edits to them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.operations import State
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import EVERYONE, STEERERS, WORKERS, Reads, Request
from rescind_fence.wire import Page


class Ledger(StrEnum):
    CONSTRAINTS = "constraint"
    STATE = "resource"
    DECISIONS = "choice"
    PLANS = "plan"
    WAITS = "wait"


class _Note(Struct, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    """Who wrote it last, where and when."""

    id: str
    version: int
    scope: str
    actor: str
    source: str
    at: datetime


class Constraint(_Note, frozen=True, kw_only=True):
    """A rule that the work must keep to. The gate enforces `withholds`; the text is for the agent."""

    text: str
    until: datetime | None = None
    # Effects that the gate refuses in its scope.
    withholds: tuple[str, ...] = ()
    lifted_by: str | None = None
    # It is one of the version's own, so an amendment is what removes it.
    versioned: bool = False

    def in_force(self, now: datetime) -> bool:
        """Whether it has neither been lifted nor expired by this time."""
        return self.lifted_by is None and (self.until is None or now < self.until)


class Resource(_Note, frozen=True, kw_only=True):
    """What is known of the state of something outside Rescind. Its `id` is the resource's name."""

    # Its reference when this intent first looked. `current` is the latest that was seen.
    found: str
    current: str
    # The keys of the latest operations that changed it. `left` is its reference after the last.
    changed_by: tuple[str, ...] = ()
    left: str | None = None


class Choice(_Note, frozen=True, kw_only=True):
    text: str
    reason: str
    abandoned: tuple[str, ...]


class StepState(StrEnum):
    """The state of a step in a plan. A cancel or a new version makes unfinished steps `replaced`."""

    PENDING = "pending"
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"
    REPLACED = "replaced"


class PlanStep(Struct, frozen=True):
    name: str
    scope: str
    state: StepState = StepState.PENDING
    why: str = ""
    # The id of the durable step that completed it, if that is among the artifacts.
    artifact: str = ""
    # For a step that is `replaced`: how far it had got, if that is known.
    reached: StepState | None = None
    # For a step that is not `completed`: what took effect all the same, or may have, in words.
    writes: str = ""
    # The state of the weightiest of those operations, if they are known to be this step's own.
    write_state: State | None = None


class Plan(_Note, frozen=True, kw_only=True):
    steps: tuple[PlanStep, ...]


class WaitState(StrEnum):
    """What the latest look at an outside job found."""

    PROGRESSING = "progressing"
    UNCHANGED = "unchanged"
    # Seen to be the same for too long. A job that cannot be seen is `unobservable` instead.
    STALLED = "stalled"
    UNOBSERVABLE = "unobservable"
    DONE = "done"


class Wait(_Note, frozen=True, kw_only=True):
    """Its `id` is the outside job's."""

    state: WaitState
    # What the job last showed, or its result; when that changed; and since when it could not be seen.
    value: Any
    changed_at: datetime
    unseen_since: datetime | None
    detail: str
    # None once it is done or has been given up.
    next_look: datetime | None


Note = Constraint | Resource | Choice | Plan | Wait


class _Entry(Struct, frozen=True, tag_field="entry", tag=str.lower):
    pass


class Constrain(_Entry, frozen=True):
    text: str
    until: datetime | None
    withholds: tuple[str, ...]

    def check(self) -> None:
        limits.statement("the constraint", self.text)
        limits.moment("until", self.until)
        limits.names("effect name", self.withholds, limits.LISTED)


class Lift(_Entry, frozen=True):
    id: str
    reason: str

    def check(self) -> None:
        limits.name("the constraint's id", self.id)
        limits.text("the reason", self.reason, limits.REASON_BYTES)


class Observe(_Entry, frozen=True):
    state: StateRef

    def check(self) -> None:
        self.state.check()


class Choose(_Entry, frozen=True):
    text: str
    reason: str
    abandoned: tuple[str, ...]

    def check(self) -> None:
        limits.statement("the decision", self.text)
        limits.statement("the reason", self.reason)
        limits.statements("abandoned", self.abandoned)


class SetPlan(_Entry, frozen=True):
    steps: tuple[str, ...]
    reason: str

    def check(self) -> None:
        limits.names("plan step", self.steps, limits.PLAN_STEPS)
        limits.text("the reason", self.reason, limits.REASON_BYTES)
        if len(set(self.steps)) < len(self.steps):
            raise Invalid("a step may appear once in a plan")


class MarkStep(_Entry, frozen=True):
    name: str
    state: StepState
    why: str
    artifact: str = ""

    def check(self) -> None:
        limits.name("artifact id", self.artifact or "none")
        limits.name("plan step", self.name)
        limits.text("the reason", self.why, limits.REASON_BYTES)
        if self.state is StepState.REPLACED and not self.why.strip():
            raise Invalid("say why the step was replaced")


class Look(_Entry, frozen=True):
    """One look at an outside job: it has ended, it shows `value`, or it could not be seen."""

    job: str
    every: float
    patience: float
    done: bool = False
    value: Any = None
    failure: str = ""

    def check(self) -> None:
        limits.name("job id", self.job)
        limits.seconds("every", self.every, 0.01, limits.DELAY_SECONDS)
        limits.seconds("patience", self.patience, 0, limits.DELAY_SECONDS)
        limits.document("what the job gave", self.value, limits.ARGUMENTS_BYTES)
        limits.count("characters in the failure", len(self.failure), limits.DETAIL_LENGTH)


Entry = Constrain | Lift | Observe | Choose | SetPlan | MarkStep | Look


class Noted(Struct, frozen=True):
    note: Note | None = None
    refusal: Decision | None = None


class WriteNote(Request[Noted], frozen=True):
    method = "note.write"
    changes = True
    roles = STEERERS | WORKERS
    intent: str
    scope: str
    entry: Entry
    authority: Authority | None = None

    def check(self) -> None:
        super().check()
        self.entry.check()
        if self.authority:
            self.authority.check(self.scope, self.intent)

    def takes_authority(self) -> bool:
        return isinstance(self.entry, Constrain) and bool(self.entry.withholds)


class ReadNotes(Request[Page[Note]], frozen=True):
    """Newest first, or the one with this id."""

    method = "note.read"
    roles = EVERYONE
    reads = Reads.PAGE
    intent: str
    ledger: Ledger
    id: str | None = None
    cursor: str | None = None

    def check(self) -> None:
        super().check()
        limits.name("id", self.id or "none")
