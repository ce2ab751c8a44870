"""Intents, revocations, and the requests that make and change them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, ValidationError, convert, field
from msgspec.structs import asdict, replace

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.budgets import Pot, check_amounts
from rescind_fence.model.history import Event, EventKind, Source
from rescind_fence.requests import STEERERS, Priority, Request


class Status(StrEnum):
    """Where an intent as a whole stands. Stopped scopes are in `Intent.holds`."""

    ACTIVE = "active"
    PAUSED = "paused"
    DEFERRED = "deferred"
    # Fenced, with runs, operations or clean-up left. It is `cancelling` once the reconciler begins.
    CANCEL_REQUESTED = "cancel_requested"
    CANCELLING = "cancelling"
    # Fenced and settled, with no live run. The receipt says what had happened by then.
    CANCELLED = "cancelled"
    # Fenced, with an effect half applied.
    PARTIALLY_COMMITTED = "partially_committed"
    # Fenced, with an operation that only a person can settle.
    RECONCILIATION_REQUIRED = "reconciliation_required"
    # The operation marked `final` has committed, and is not yet verified. Nothing is fenced.
    COMMITTED = "committed"
    COMPLETED = "completed"
    # Done, except for one step that is someone else's.
    CONDITIONALLY_COMPLETE = "conditionally_complete"
    BLOCKED = "blocked"
    BLOCKED_BY_POLICY = "blocked_by_policy"
    ALREADY_SATISFIED = "already_satisfied"
    UNACHIEVABLE = "unachievable"
    # This is a past version.
    SUPERSEDED = "superseded"


class Level(StrEnum):
    """How much authority an effect needs, least first. From `minor` up, it passes the gate."""

    # Only reads. It is checked against the run's own token, and is not recorded.
    OBSERVE = "observe"
    # The same, but the control plane is asked first.
    PROPOSE = "propose"
    MINOR = "minor"
    BOUNDED = "bounded"
    CONSEQUENTIAL = "consequential"
    # Always needs an approval.
    PRIVILEGED = "privileged"

    def exceeds(self, other: "Level") -> bool:
        """Whether this is more authority than `other`."""
        return LEVELS.index(self) > LEVELS.index(other)

    def lesser(self, other: "Level | None") -> "Level":
        """The lower of the two levels. None stands for no limit."""
        return other if other and self.exceeds(other) else self


LEVELS = list(Level)


class StopKind(StrEnum):
    """Why authority was withdrawn. After a pause, a deferral or a block, the same version can go on."""

    CANCELLED = "cancelled"
    SUPERSEDED = "superseded"
    PAUSED = "paused"
    DEFERRED = "deferred"
    COMPLETED = "completed"
    CONDITIONALLY_COMPLETE = "conditionally_complete"
    ALREADY_SATISFIED = "already_satisfied"
    UNACHIEVABLE = "unachievable"
    BLOCKED = "blocked"
    # This and those below end one run, and are never a change to the intent.
    LEASE_LOST = "lease_lost"
    # Its worker is shutting down.
    DRAINED = "drained"
    HANDED_OFF = "handed_off"
    # Its task gave up its worker, to wait for a person or an outside job.
    PARKED = "parked"


# The work was done, so its version stays good.
ACHIEVEMENTS = (StopKind.COMPLETED, StopKind.CONDITIONALLY_COMPLETE)
# The work is no longer wanted. Each makes a version, so that what is pending is aborted.
WITHDRAWALS = (StopKind.CANCELLED, StopKind.ALREADY_SATISFIED, StopKind.UNACHIEVABLE)
ENDINGS = (*WITHDRAWALS, *ACHIEVEMENTS)
# After these the same version goes on.
SUSPENSIONS = (StopKind.PAUSED, StopKind.DEFERRED, StopKind.BLOCKED)
# Each kind of revocation is recorded as the event of the same name, except a cancel.
REVOKING_EVENTS = {
    kind: EventKind.CANCEL_REQUESTED if kind is StopKind.CANCELLED else EventKind(kind.value)
    for kind in (StopKind.SUPERSEDED, *ENDINGS, *SUSPENSIONS)
}
_STOP_KINDS: dict[str, StopKind] = {event: kind for kind, event in REVOKING_EVENTS.items()}
_STOP_KINDS[EventKind.AMENDED] = StopKind.SUPERSEDED
# The fields of a revocation that its event carries as details, when they are set.
REVOCATION_DETAILS = (
    "scope_unused",
    "run",
    "group",
    "generation",
    "until",
    "remainder",
    "traceparent",
    "turn",
    "idle",
)
_PHRASES = {
    StopKind.CONDITIONALLY_COMPLETE: "completed but for one step",
    StopKind.ALREADY_SATISFIED: "found to be already satisfied",
    StopKind.UNACHIEVABLE: "found to be unachievable",
}


class Relation(StrEnum):
    """How one version differs from another. It guides reuse, and grants nothing."""

    IDENTICAL = "identical"
    # Only constraints, the ceiling or the deadline changed, and all became stricter.
    NARROWER = "narrower_scope"
    BROADER = "broader_scope"
    MODIFIED = "modified_objective"
    # A parameter's text, number or flag became another.
    CONFLICTING = "conflicting_objective"
    CANCELLED = "cancelled"


class Blocker(StrEnum):
    """What kind of obstacle blocks an intent."""

    MECHANICAL = "mechanical"
    EVIDENCE = "evidence"
    AUTHORITY = "authority"
    DECISION = "decision"
    EXTERNAL_STATE = "external_state"


class Remainder(Struct, frozen=True):
    """What an ending or a block leaves for someone else."""

    blocker: Blocker | None = None
    tried: tuple[str, ...] = ()
    # What would free the work, or the step that remains; and whose job that is.
    needs: str = ""
    owner: str = ""


class TurnRef(Struct, frozen=True):
    """A turn of a conversation. Its numbers are 0 for as long as they have not been given out."""

    id: str
    number: int = 0
    # The version that its message made, and the intent's epoch when it began.
    version: int = 0
    epoch: int = 0


class Revocation(Struct, frozen=True):
    """One withdrawal of authority. It fences every run in `scope` whose epoch is below its own."""

    kind: StopKind
    # Names this revocation within its intent: each takes the next epoch.
    epoch: int
    # The intent's version once it had been made.
    version: int
    scope: str
    actor: str
    source: str
    reason: str
    at: datetime
    trace_id: str
    # Nothing had ever run in the scope, which often means that it was misspelt.
    scope_unused: bool = False
    # The run that reported the ending, which is not stopped by it.
    run: str | None = None
    # For a stop of a whole group: its name ("" for the tenant) and the generation that the stop took. `epoch`
    # and `version` are 0 until the stop has been applied to the intent itself.
    group: str | None = None
    generation: int = 0
    # When a deferral lifts by itself.
    until: datetime | None = None
    remainder: Remainder | None = None
    # The W3C trace context of the stop, if it was traced.
    traceparent: str | None = None
    # The turn that it ends. The conversation may go on, and the receipt is of this turn alone.
    turn: TurnRef | None = None
    # It ends a conversation that had gone quiet, which a later message reopens.
    idle: bool = False

    @classmethod
    def of(cls, event: Event) -> "Revocation | None":
        """The revocation that an event records, or None if the event is of another kind."""
        if (kind := _STOP_KINDS.get(event.kind)) is None:
            return None
        cause = event.scope, event.actor, event.source, event.reason, event.at, event.trace_id
        extras = {name: event.details[name] for name in REVOCATION_DETAILS if name in event.details}
        try:
            extras = {name: convert(value, cls.__annotations__[name]) for name, value in extras.items()}
        except ValidationError as error:
            raise Invalid(f"malformed details of a {event.kind} event: {error}") from None
        return cls(kind, event.epoch, event.new_version, *cause, **extras)

    def is_group_stop(self, stop: "Revocation") -> bool:
        """Whether this is that stop of a group, as it was made or as it was applied to a member."""
        return self.group is not None and (self.group, self.generation) == (stop.group, stop.generation)

    def where(self) -> str:
        """The scope or group that it covers, as words for a sentence. Empty for a whole intent."""
        if self.turn:
            return f" in turn {self.turn.number or repr(self.turn.id)}"
        if self.group is not None:
            return f" with its group {self.group!r}" if self.group else " with its whole tenant"
        return f" in scope {self.scope!r}" if self.scope else ""

    def describe(self) -> str:
        """In words, such as "paused at 10:08:11 UTC by 'ana' ('lunch')"."""
        why = f" ({limits.clip(self.reason)!r})" if self.reason else ""
        until = f", until {self.until:%Y-%m-%d %H:%M:%S} UTC" if self.until else ""
        what = _PHRASES.get(self.kind, self.kind)
        return f"{what}{self.where()} at {self.at:%H:%M:%S} UTC by {self.actor!r}{why}{until}"

    @property
    def stops_turn(self) -> bool:
        """It is a turn's Stop, and not the next message."""
        return self.turn is not None and self.kind is StopKind.CANCELLED

    @property
    def closes_idle_turn(self) -> bool:
        """Nobody stopped it: the control plane closes the last turn of a conversation that goes idle."""
        return self.turn is not None and (self.actor, self.source) == ("rescind", Source.SYSTEM)

    @property
    def since(self) -> int:
        """The first epoch that its receipt covers."""
        return self.turn.epoch if self.turn else 0

    @property
    def ends_versions_through(self) -> int:
        """The latest version whose tasks it ends in its scope. 0 for a pause, a deferral or a block."""
        if self.kind in SUSPENSIONS:
            return 0
        return self.version if self.kind in ACHIEVEMENTS else self.version - 1


class Version(Struct, frozen=True):
    """What is wanted, and who said so. Never changed once written."""

    version: int
    objective: str
    parameters: dict[str, Any]
    constraints: tuple[str, ...]
    groups: tuple[str, ...]
    # The most authority that any effect may use under this version.
    ceiling: Level
    # When the intent is cancelled, unless it has ended by then.
    deadline: datetime | None
    # The labels that a worker must have.
    needs: tuple[str, ...]
    # The checks that must have passed before a run may report it complete.
    done_when: tuple[str, ...]
    # The policy in force when it was made, which it keeps for as long as later ones exempt it.
    policy: int
    # How it differs from the version before.
    relation: Relation | None
    # For each part, such as "objective" or "parameters.city", the version that gave it its value.
    set_by: dict[str, int]
    # The part of the intent that the change applied to.
    scope: str
    actor: str
    source: str
    reason: str
    at: datetime
    # Its runs are recorded and never stopped or refused, so no stop fences them.
    observe_only: bool = False


class Uptake(Struct, frozen=True):
    """A run has begun to work under a version that a change made."""

    run: str
    actor: str
    at: datetime
    # The run of an earlier version that it carries on from, if it said.
    continues: str | None


class Intent(Version, frozen=True, kw_only=True):
    """One version of what is wanted, with the intent's status when it was read. A stop does not update it."""

    id: str
    status: Status
    latest_version: int
    # Rises with every revocation and never falls.
    epoch: int
    # The cancels, pauses and completion that are in force, at most the first 100 by scope.
    holds: tuple[Revocation, ...]
    last_revocation: Revocation | None
    # What it needs in order to go on, in words; empty if nothing.
    waiting_for: str
    # The run that began to work under this version, if it is not the first.
    taken_up: Uptake | None = None
    # In the answer to a change: it is in force, but the journal in NATS could not record it.
    unjournalled: bool = False
    # When an admin erased its content. Its texts and its parameters then read "[erased]".
    erased_at: datetime | None = None


class Wanted(Struct, frozen=True):
    """The parts of a version that a change sets. What is None is kept."""

    objective: str | None = None
    parameters: dict[str, Any] | None = None
    constraints: tuple[str, ...] | None = None
    ceiling: Level | None = None
    deadline: datetime | None = None
    needs: tuple[str, ...] | None = None
    done_when: tuple[str, ...] | None = None
    no_deadline: bool = False
    observe_only: bool | None = None

    def applied_to(self, version: Version) -> Version:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(version, **({"deadline": None} if given.pop("no_deadline") else {}) | given)

    def check(self) -> None:
        limits.moment("the deadline", self.deadline)
        limits.names("needed label", self.needs or (), limits.LABELS)
        limits.names("check", self.done_when or (), limits.LISTED)
        if self.objective is not None:
            if not self.objective.strip():
                raise Invalid("the objective is empty")
            limits.text("the objective", self.objective, limits.OBJECTIVE_BYTES)
        limits.document("the parameters", self.parameters, limits.ARGUMENTS_BYTES)
        limits.document("the constraints", self.constraints, limits.ARGUMENTS_BYTES)


class Change(Struct, frozen=True):
    """What every change to an intent says."""

    intent: str
    scope: str = scopes.ROOT
    reason: str = ""
    expected_version: int | None = None
    # Only a `system` token may choose; for the others it follows from the role.
    source: Source | None = None

    def check(self) -> None:
        limits.name("intent id", self.intent)
        scopes.check(self.scope)
        limits.text("the reason", self.reason, limits.REASON_BYTES)
        limits.between("expected_version", self.expected_version, 1)

    def check_versioned(self) -> None:
        self.check()
        if self.expected_version is None:
            raise Invalid("expected_version is required, so that nobody's change is overwritten unseen")


class Create(Request[Intent], frozen=True):
    method = "intent.create"
    changes = True
    roles = STEERERS

    change: Change
    wanted: Wanted
    groups: tuple[str, ...] = ()
    budget: dict[Pot, float | None] = field(default_factory=dict)

    def check(self) -> None:
        check_amounts(self.budget)
        self.change.check()
        self.wanted.check()
        limits.names("group", self.groups, limits.GROUPS)
        if self.wanted.objective is None:
            raise Invalid("a new intent needs an objective")
        if self.change.scope:
            raise Invalid("an intent is created whole, without a scope")


class _Stop(Request[Intent], frozen=True):
    changes = True
    roles = STEERERS
    priority = Priority.STOP

    change: Change

    def check(self) -> None:
        self.change.check()


class _Rewrite(_Stop, frozen=True):
    wanted: Wanted

    def check(self) -> None:
        self.change.check_versioned()
        self.wanted.check()


class Supersede(_Rewrite, frozen=True):
    method = "intent.supersede"


class Reopen(_Rewrite, frozen=True):
    method = "intent.reopen"


class Pause(_Stop, frozen=True):
    method = "intent.pause"


class Defer(_Stop, frozen=True):
    method = "intent.defer"

    until: datetime

    def check(self) -> None:
        super().check()
        limits.moment("until", self.until)


class WhichPause(Struct, frozen=True):
    """The pause with this number, or else one made before the resume was issued."""

    number: int | None = None
    # The caller knows when that was to within these two times on the store's clock.
    issued_between: tuple[int, int] | None = None

    def check(self) -> None:
        limits.between("pause", self.number, 1)
        if self.number is None and self.issued_between is None:
            raise Invalid("a resume must name its pause, or say when it was issued")


class Resume(Request[Intent], frozen=True):
    method = "intent.resume"
    changes = True
    roles = STEERERS

    change: Change
    which: WhichPause

    def check(self) -> None:
        self.change.check()
        self.which.check()
