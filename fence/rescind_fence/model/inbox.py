"""The inbox: approvals, questions and proposals that wait for a person."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.differences import Guidance, PartChange
from rescind_fence.model.groups import GroupFence
from rescind_fence.model.intents import Level, Relation, Remainder, Revocation, StopKind
from rescind_fence.model.operations import OperationEntry, State
from rescind_fence.model.patches import Patch
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import (
    EVERYONE,
    OWNERS,
    REVIEWERS,
    STEERERS,
    WORKERS,
    Http,
    Priority,
    Reads,
    Request,
)
from rescind_fence.wire import Page


class RequestState(StrEnum):
    """The state of an approval, a question or a proposal."""

    OPEN = "open"
    APPROVED = "approved"
    REJECTED = "rejected"
    ANSWERED = "answered"
    ACCEPTED = "accepted"
    DECLINED = "declined"
    # Its version or its policy was replaced or ended, so it can no longer be decided or used.
    VOID = "void"
    EXPIRED = "expired"


class InboxContext(Struct, frozen=True, omit_defaults=True):
    """What a person needs to know of the intent in order to decide a request. It is read with the request."""

    # Of the request's own version, which is the one that its work acts under.
    objective: str
    latest_version: int
    # For a proposal: what it changes in that version.
    proposed: tuple[PartChange, ...] = ()
    # For any other request: how the latest version differs from its own.
    amended: tuple[PartChange, ...] = ()
    # How many changes were left out of those, for their size.
    omitted: int = 0
    # The pauses, deferrals and blocks over the request's scope, with those of its groups and its tenant.
    pauses: tuple[Revocation, ...] = ()
    last_revocation: Revocation | None = None
    observe_only: bool = False
    erased_at: datetime | None = None
    # For an approval: the holds on its effect. It is not admitted until they are released.
    effect_holds: tuple[GroupFence, ...] = ()


class _InboxItem(Struct, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    id: str
    intent: str
    version: int
    scope: str
    asked_by: str
    at: datetime
    # The question, or why the approval is needed or the change proposed.
    text: str
    task: str | None = None
    state: RequestState = RequestState.OPEN
    expires: datetime | None = None
    decided_by: str | None = None
    decided_at: datetime | None = None
    # The reason for the decision, or for its lapse.
    note: str = ""
    # Given when a request is read or listed, and never stored.
    context: InboxContext | None = None
    # In the answer to a decision: the request had been decided or had lapsed, so this one changed nothing.
    too_late: bool = False


class Approval(_InboxItem, frozen=True, kw_only=True):
    """A request to allow one exact operation. A cancel or a new version makes it void, unless `aftermath`."""

    key: str
    effect: str
    target: str
    level: Level
    arguments: dict[str, Any]
    # Identifies the call: its key, effect, target, scope, version, and arguments less generated ids.
    digest: str
    candidate: str | None
    policy: int
    # How many seconds an approval stays good for, at most.
    lasts: float
    # Nothing is admitted in this scope until it is decided. A rejection cancels the scope, but not a turn's.
    hold: str | None
    # It is for a clean-up or an undo, which outlive their version.
    aftermath: bool
    # For a tool with a `state`: what that gave when this was asked for. It is good for no other state.
    target_state: StateRef | None = None
    # For a tool call with no business key: it has admitted the operation `key`, and admits no other.
    used: bool = False
    # Who had approved it, if a rejection has taken that back.
    approved_by: str | None = None
    # Its effect's, since a hold on one of those applies to it too.
    former_names: tuple[str, ...] = ()
    # What was admitted under this approval, as the ledger has it now. It is never stored.
    operation: OperationEntry | None = None

    @property
    def may_have_run(self) -> bool:
        """Its operation was admitted and is not known to have had no effect, so no rejection can stop it."""
        return self.operation is not None and self.operation.state is not State.NOT_COMMITTED


class Question(_InboxItem, frozen=True, kw_only=True):
    """What a run asked a person with `run.ask`. A cancel or a new version makes it void."""

    options: tuple[str, ...]
    answer: str | None = None


class Proposal(_InboxItem, frozen=True, kw_only=True):
    """A suggested amendment or stop, for an owner to decide. Any new version makes it void."""

    # With neither this nor `stop`, the proposal is only `text`, which a person has to interpret.
    patch: Patch | None = None
    stop: StopKind | None = None
    # For an ending that a run reported: what was tried, and what is left to do.
    remainder: Remainder | None = None
    relation: Relation | None = None
    guidance: Guidance


InboxRequest = Approval | Question | Proposal


class Raised(Struct, frozen=True):
    request: InboxRequest | None = None
    refusal: Decision | None = None


class Ask(Request[Raised], frozen=True):
    """Asking again, from the same task or scope and under the same version, finds the same question."""

    method = "question.ask"
    changes = True
    roles = WORKERS
    authority: Authority
    scope: str
    text: str
    options: tuple[str, ...]
    seconds: float
    key: str = ""

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.statement("the question", self.text)
        limits.statements("options", self.options)
        limits.seconds("timeout", self.seconds, 0, limits.DELAY_SECONDS)
        limits.name("key", self.key or "none")


class Propose(Request[Raised], frozen=True):
    method = "proposal.make"
    changes = True
    roles = STEERERS | REVIEWERS | WORKERS
    intent: str
    scope: str
    text: str
    patch: Patch | None = None
    stop: StopKind | None = None
    # A worker proposes through its run. Anyone else names the version that they read.
    authority: Authority | None = None
    expected_version: int | None = None

    def check(self) -> None:
        super().check()
        limits.statement("the reason", self.text)
        if self.authority:
            self.authority.check(self.scope, self.intent)
        if self.patch:
            self.patch.check()
        if self.stop not in (None, StopKind.CANCELLED, StopKind.PAUSED) or (self.stop and self.patch):
            raise Invalid("a proposal is for one amendment, one pause or one cancel")


class _About(Request[InboxRequest], frozen=True):
    intent: str
    id: str

    def check(self) -> None:
        super().check()
        limits.name("the request's id", self.id)


class GetInboxRequest(_About, frozen=True):
    method = "inbox.get"
    roles = EVERYONE


class _Decide(_About, frozen=True):
    changes = True
    note: str

    def check(self) -> None:
        super().check()
        limits.text("the reason", self.note, limits.REASON_BYTES)


class DecideApproval(_Decide, frozen=True):
    method = "approval.decide"
    roles = REVIEWERS
    priority = Priority.STOP
    yes: bool
    seconds: float | None = None

    def check(self) -> None:
        super().check()
        limits.between("valid_for, in seconds,", self.seconds, 0.001, limits.DELAY_SECONDS)


class DecideProposal(_Decide, frozen=True):
    method = "proposal.decide"
    roles = OWNERS
    priority = Priority.STOP
    yes: bool


class AnswerQuestion(_Decide, frozen=True):
    method = "question.answer"
    roles = OWNERS | REVIEWERS
    answer: str

    def check(self) -> None:
        super().check()
        limits.statement("the answer", self.answer)


class ListInbox(Request[Page[InboxRequest]], frozen=True):
    """Open approvals, questions and proposals, newest first. A short page may have a cursor."""

    method = "inbox.list"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /inbox", "inbox", "inbox", omits=("intent", "states"))
    intent: str | None = None
    states: list[RequestState] = field(default_factory=lambda: [RequestState.OPEN])
    limit: int = 50
    cursor: str | None = None

    def check(self) -> None:
        limits.between("limit", self.limit, 1, limits.PAGE_ITEMS)
        if self.intent is not None:
            limits.name("intent id", self.intent)
        elif self.states != [RequestState.OPEN]:
            raise Invalid("name an intent to see what is no longer open")
