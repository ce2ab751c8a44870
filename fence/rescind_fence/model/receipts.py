"""The receipt, and the requests that answer with one."""

from datetime import datetime
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid, NotFound
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.groups import Selector
from rescind_fence.model.intents import Change, Revocation, StopKind, TurnRef
from rescind_fence.model.operations import OperationEntry, State
from rescind_fence.requests import EVERYONE, STEERERS, Http, Priority, Reads, Request
from rescind_fence.wire import Page

T = TypeVar("T")


class Outcome(StrEnum):
    """A receipt's verdict: the first of these that fits."""

    # A person must settle an operation: it is partial, committed twice, or cannot be checked.
    RECONCILIATION_REQUIRED = "reconciliation_required"
    # An operation is in flight or being checked.
    PENDING = "cancellation_pending_external_confirmation"
    # A run knows that it was stopped, and is still going after its stop window.
    BLOCKED = "cancellation_blocked"
    # An operation committed that is not simply reversible, even if it was since compensated.
    COMMITTED_BEFORE_CANCEL = "committed_before_cancel"
    # Only reversible operations committed.
    CANCELLED_AFTER_PARTIAL_WORK = "cancelled_after_partial_work"
    # Nothing is known to have committed, but that is not certain.
    NO_EFFECT_FOUND = "no_effect_found"
    # In this case and the next, it is certain that nothing committed.
    SUPERSEDED = "superseded"
    CANCELLED_BEFORE_EXECUTION = "cancelled_before_execution"


CLEAN = Outcome.SUPERSEDED, Outcome.CANCELLED_BEFORE_EXECUTION


class RunCounts(Struct, frozen=True):
    """What became of the runs that were alive at the revocation. None of them can be admitted again."""

    total: int
    stopped: int
    # Not yet heard to stop.
    running: int
    # Told to stop, and still going after the stop window.
    blocked: int
    # Their lease ran out first, so nobody saw them stop.
    lost: int


class LastCheckpoint(Struct, frozen=True):
    """The last step or checkpoint that a stopped run had saved."""

    run: str
    task: str | None
    name: str
    at: datetime


class Receipt(Struct, frozen=True):
    """What had been done when work was stopped. Read again, it may say more, as evidence arrives."""

    intent: str
    outcome: Outcome
    summary: str
    # The stop or change that this is the receipt of.
    cause: Revocation
    # Nothing more can be admitted under the authority that `cause` withdrew. False for observe-only work.
    fenced: bool
    # No operation is in flight, being checked, half applied or waiting for a person.
    settled: bool
    # Settled, and nothing can have taken effect beyond what it lists as committed.
    certain: bool
    # The reconciler has nothing left to find out, and the history says so.
    reconciled: bool
    runs: RunCounts
    # Of up to 20 of the runs. The history has them all.
    checkpoints: list[LastCheckpoint]
    # Tasks that were waiting, and now never start.
    dropped_tasks: int
    cleanups: CleanupCounts
    counts: dict[State, int]
    # How many operations only a person can settle.
    needs_person: int
    # The first page, led by what changed the world. `cursor` continues it.
    operations: list[OperationEntry]
    cursor: str | None
    # The store lost data while this work could act, so operations may be missing. It is then not `certain`.
    incomplete: bool = False
    # In the answer to a change: it is in force, but the journal in NATS could not record it.
    unjournalled: bool = False
    # In the answer to a cancel of an archived intent. The counts are whole, and the lists are in the archive.
    archived_at: datetime | None = None
    # How many of the `ambiguous` operations are tool calls that failed. They are settled, and not certain.
    failed: int = 0
    # Up to 32 abilities that the work had outside the gate. What it did with them is not known.
    unfenced: tuple[str, ...] = ()


class Cancel(Request[Receipt], frozen=True):
    """Fence the work of an intent, or of one scope of it, and answer with the receipt."""

    method = "intent.cancel"
    changes = True
    roles = STEERERS
    priority = Priority.STOP

    change: Change
    # If there is no such intent yet, make one that is already cancelled.
    leave_fence: bool = False

    def check(self) -> None:
        self.change.check()
        if self.leave_fence and self.change.scope:
            raise Invalid("a fence can be left for a whole intent, not for a scope")


class GetReceipt(Request[Receipt], frozen=True):
    method = "receipt.get"
    roles = EVERYONE
    needs_sole_primary = True

    intent: str
    # Which revocation; the latest by default.
    epoch: int | None = None
    # Leaves out what came before this turn.
    turn: TurnRef | None = None

    def check(self) -> None:
        super().check()
        if self.turn:
            limits.name("turn id", self.turn.id)
            for number in (self.turn.number, self.turn.version, self.turn.epoch):
                limits.between("a turn's number, version or epoch", number, 0)


class Impact(Struct, frozen=True):
    """What a cancel or a pause would touch, if it were made now."""

    intents: int = 0
    already_ended: int = 0
    runs: int = 0
    queued_tasks: int = 0
    unsettled_operations: int = 0
    committed_operations: int = 0
    # Members of a group whose records cannot be read. A stop fences them too.
    damaged: int = 0
    # Intents that are observe-only, whose work a stop would not fence.
    observed: int = 0

    def __add__(self, other: "Impact") -> "Impact":
        return Impact(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class PreviewIntent(Request[Impact], frozen=True):
    """What a cancel or a pause would touch."""

    method = "intent.preview"
    roles = EVERYONE
    http = Http("GET /intents/{intent}/impact", "preview", "steering")

    intent: str
    scope: str = scopes.ROOT


class GroupReceipt(Struct, frozen=True):
    """The account of the latest cancel or pause to cover a group: the sum of its members' own receipts."""

    summary: str
    # The group's own stop, or the whole tenant's if that came later.
    cause: Revocation
    settled: bool
    certain: bool
    # How many intents had each outcome, apart from those that had already ended with nothing to account for.
    outcomes: dict[Outcome, int]
    already_ended: int
    runs: RunCounts
    dropped_tasks: int
    cleanups: CleanupCounts
    counts: dict[State, int]
    needs_person: int
    # Up to 100 intents where something did or may have happened, most serious first.
    # `group_outcomes` gives them all.
    notable: list[tuple[str, Outcome]]
    # The receipt of some member is incomplete.
    incomplete: bool = False
    # Archived intents that it stopped, or that had acted earlier. No count has them, so it is not `certain`.
    archived: int = 0
    failed: int = 0
    unfenced: tuple[str, ...] = ()
    # Up to 32 members that are fenced, but whose records cannot be read. Each counts in `needs_person`.
    damaged: tuple[str, ...] = ()
    # How many members had observe-only work, which the stop did not fence.
    observed: int = 0
    # How many of those in `outcomes` had already ended: by themselves, or by another stop.
    ended_earlier: int = 0
    # Members that were created since, and that were reopened since. Their later work is in no count.
    created_since: int = 0
    reopened_since: int = 0
    # `cause` is a pause that has been lifted. The work that followed is in no count.
    resumed_since: bool = False

    @property
    def found_nothing(self) -> bool:
        """The stop found no intent in the group, whose name may be misspelt."""
        return not (self.outcomes or self.already_ended or self.archived or self.damaged)


class GroupReceiptPart(Struct, frozen=True):
    """The same for one page of members."""

    cause: Revocation
    outcomes: dict[Outcome, int]
    already_ended: int
    runs: RunCounts
    dropped_tasks: int
    cleanups: CleanupCounts
    counts: dict[State, int]
    # With the `failed`, so that a reader that does not know of those is not certain.
    unsettled: int
    needs_person: int
    notable: list[tuple[str, Outcome]]
    cursor: str | None
    # Also if it has `unfenced`, for the same reason.
    incomplete: bool = False
    archived: int = 0
    failed: int = 0
    unfenced: tuple[str, ...] = ()
    # It is `incomplete` for no other reason than that.
    nothing_lost: bool = False
    # They count as `unsettled`, and make it `incomplete` as `unfenced` does.
    damaged: tuple[str, ...] = ()
    observed: int = 0
    ended_earlier: int = 0
    created_since: int = 0
    reopened_since: int = 0
    resumed_since: bool = False

    @property
    def lost_data(self) -> bool:
        return self.incomplete and not self.nothing_lost


class MemberOutcome(Struct, frozen=True):
    """One intent's line in a group's receipt."""

    intent: str
    outcome: Outcome
    counts: dict[State, int]
    needs_person: int
    certain: bool
    # False for observe-only work.
    fenced: bool
    # What stopped it: the group's stop, or whatever had ended it before. `epoch` names its own receipt.
    stop: StopKind
    epoch: int
    actor: str
    at: datetime
    reopened_since: bool
    # `stop` is a pause that has been lifted.
    resumed_since: bool

    @property
    def notable(self) -> bool:
        """Something did or may have happened."""
        return self.outcome not in CLEAN


class OutcomePage(Page[MemberOutcome], frozen=True):
    """Some of the lines of a group's receipt."""

    # How many members of the whole group have no line, since they are archived.
    archived: int = 0


def no_receipt(selector: Selector, above: Revocation | None = None, *, resumed: bool = False) -> NotFound:
    """`above` is a stop of the whole tenant that found no intent in the group."""
    if above is None:
        return NotFound(f"{selector} has never been cancelled or paused, so it has no receipt")
    paused = above.kind is StopKind.PAUSED
    later = ". Any that joined it later is paused with the tenant" if paused and not resumed else ""
    return NotFound(
        f"{selector} has no receipt: it has never been stopped by name, and the whole tenant's "
        f"{'pause' if paused else 'cancel'} found no intent in it{later}"
    )


class _OfMembers(Request[T], frozen=True):
    """A request about one page of a group's members."""

    roles = EVERYONE
    priority = Priority.BACKGROUND

    selector: Selector
    cursor: str | None = None

    def check(self) -> None:
        super().check()
        self.selector.check(with_members=True)


class ListMembers(_OfMembers[Page[str]], frozen=True):
    """Their ids alone, so that a member whose records are damaged is listed with the rest."""

    method = "group.members"


class PreviewGroup(_OfMembers[Page[Impact]], frozen=True):
    method = "group.preview"
    reads = Reads.SCAN


class ReadGroupReceipt(_OfMembers[GroupReceiptPart], frozen=True):
    method = "group.receipt"
    needs_sole_primary = True
    reads = Reads.SCAN


class ListOutcomes(_OfMembers[OutcomePage], frozen=True):
    method = "group.outcomes"
    needs_sole_primary = True
    reads = Reads.SCAN

    outcome: Outcome | None = None
    notable: bool = False
    limit: int = 50
