"""Effects, their operations, and the requests that admit, report and read those."""

import re
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

from msgspec import Struct

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.findings import Absent, Committed, CommittedUnrecorded, Unknown, WireFinding
from rescind_fence.model.intents import Level
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.model.tool_calls import FirstCall
from rescind_fence.requests import EVERYONE, OWNERS, PERFORMERS, Http, Priority, Reads, Request
from rescind_fence.wire import Page

T = TypeVar("T")

DEFAULT_TARGET = "default"
# Seconds that an admission may spend on its way to the worker without shortening the effect's timeout.
START_ALLOWANCE = 1.0
# How many names one tool call may say that it replaces.
SHARED_NAMES = 16
# The `current` of a refusal whose predecessors failed, and so may or may not have committed anything.
FAILED = "failed"
# These keys are predictable, and a run that took one would keep an undo or a clean-up from happening.
_RESERVED_KEY = re.compile(r"undo:.+:[0-9a-f]{32}|cleanup:.+:[0-9a-f]{20}")


class Reversibility(StrEnum):
    """Whether an effect can be taken back. After a stop, the reconciler checks them in this order."""

    IRREVERSIBLE = "irreversible"
    UNKNOWN = "unknown"
    # It cannot be taken back, but something else can offset it, as a refund does.
    COMPENSATABLE = "compensatable"
    REVERSIBLE = "reversible"


class State(StrEnum):
    """What is known of an operation. A stop is never evidence of how one ended."""

    IN_FLIGHT = "in_flight"
    # Nobody knows whether it took effect.
    AMBIGUOUS = "ambiguous"
    PARTIAL = "partial"
    COMMITTED = "committed"
    # It took effect, and has since been reversed or offset.
    COMPENSATED = "compensated"
    # A probe did not find it after its timeout, but a frozen process could still land it.
    NOT_FOUND = "not_found"
    # It did not take effect and never will.
    NOT_COMMITTED = "not_committed"


OPEN_STATES = (State.IN_FLIGHT, State.AMBIGUOUS)
ATTESTABLE = (State.COMMITTED, State.NOT_COMMITTED, State.PARTIAL, State.COMPENSATED)
_PRECEDENCE: dict[str, int] = {state: position for position, state in enumerate(State)}


def precedence(state: str, failed: bool) -> float:
    """Among an operation's attempts, the lowest decides. A failure does not hide one that landed."""
    return _PRECEDENCE[State.NOT_COMMITTED] - 0.5 if failed else _PRECEDENCE.get(state, -1)


class Evidence(StrEnum):
    """How an operation's state is known."""

    # From the process that performed it.
    REPORTED = "reported"
    PROBED = "probed"
    # From a seal: a probe that also makes the target refuse the attempt for ever.
    SEALED = "sealed"
    # From a person, through `resolve`.
    ATTESTED = "attested"


class EffectSpec(Struct, frozen=True, omit_defaults=True):
    """What an effect's author declared. Stored with each attempt, since code changes and the ledger stays."""

    name: str
    target: str = DEFAULT_TARGET
    reversibility: Reversibility = Reversibility.UNKNOWN
    authority: Level = Level.CONSEQUENTIAL
    timeout: float = 30
    settles_within: float = 0
    idempotent: bool = False
    trust_probe: bool = False
    # It has a probe or a seal.
    checkable: bool = False
    abortable: bool = False
    # It has a compensation.
    compensable: bool = False
    # For a tool: a digest of what its probe, seal and compensation were made for, such as a shop's address.
    made_for: str = ""
    # What it was called before. Operations, policies and holds under these names still apply to it.
    former_names: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.former_names

    def check(self) -> None:
        limits.name("effect name", self.name)
        limits.names("former name", self.former_names, limits.FORMER_NAMES)
        limits.name("target", self.target)
        limits.identifier("made_for", self.made_for or "0" * 16)
        limits.between("timeout", self.timeout, 0.001, limits.EFFECT_SECONDS)
        limits.between("settles_within", self.settles_within, 0, limits.EFFECT_SECONDS)


class OperationEntry(Struct, frozen=True):
    """An operation as a receipt or a listing shows it, through the attempt that decides its state."""

    key: str
    effect: str
    target: str
    scope: str
    version: int
    epoch: int
    run: str
    attempt: int
    admitted_at: datetime
    state: State
    evidence: Evidence | None
    reversibility: Reversibility
    # It changed the world, and its effect has a compensation.
    undoable: bool
    # It was still open when its authority was revoked.
    open_when_revoked: bool
    needs_person: bool
    # What is needed to settle it, in words.
    waiting_for: str
    detail: str
    # The target's state as the effect's reader found it before and just after, where that is known.
    state_before: str | None
    state_after: str | None
    # The key of the operation that this one undoes.
    undoes: str | None
    # Its tool answered with the error in `detail`. That settles it, though it may have changed something.
    failed: bool = False
    # For observe-only work: the reason code with which the gate would have refused it.
    would_refuse: str | None = None


class FoundOperation(OperationEntry, frozen=True, kw_only=True):
    """An operation that a search found, with the id of its intent."""

    intent: str


class AttemptEntry(Struct, frozen=True):
    number: int
    state: State
    evidence: Evidence | None


class OperationDetail(OperationEntry, frozen=True, kw_only=True):
    """An operation with its arguments, its result and all of its attempts."""

    idempotency_key: str
    arguments: dict[str, Any] | None
    result: Any
    attempts: list[AttemptEntry]
    # What its effect said of this call, in the past tense whatever its state. Empty if it said nothing.
    sentence: str = ""


class Original(Struct, frozen=True):
    """The operation that a compensation undoes."""

    key: str
    idempotency_key: str
    # `committed`, or `partial`.
    state: State
    result: Any
    state_before: str | None
    state_after: str | None
    # For the SDK: what JSON cannot say of the result.
    exact: Any = None


class Admission(Struct, frozen=True, omit_defaults=True):
    """The gate's answer: a `refusal`, a `recorded` result, or permission to make this attempt.

    An `attempt` beside a refusal was admitted by an earlier copy of the request, and must be withdrawn.
    """

    attempt: int = 0
    idempotency_key: str = ""
    recorded: Committed | CommittedUnrecorded | None = None
    refusal: Decision | None = None
    # What JSON cannot say of the recorded result.
    exact: Any = None
    # The request's `link` is stored. A replica of release 0.1 ignores one, so the caller has to be told.
    linked: bool = False


class CallLink(Struct, frozen=True, omit_defaults=True):
    """Which of a model's tool calls asks for admission. So a call with no link is known not to have run."""

    # A digest of what a message history keeps of the call.
    call: str
    # Tells one response from another where `call` cannot. A link replaces those of any other response.
    response: str = ""

    def check(self) -> None:
        limits.identifier("a call's digest", self.call)
        limits.identifier("a call's digest", self.response or self.call)


class Binding(Struct, frozen=True):
    """The state that an operation was reasoned on, and what its effect's own reader has just found."""

    expected: StateRef
    # Neither, if the effect has no reader.
    found: StateRef | None = None
    unreadable: str = ""
    # An approval is good only while the reader finds what it found when that was asked for.
    binds_approval: bool = False

    def check(self) -> None:
        self.expected.check()
        (self.found or self.expected).check()
        limits.count("characters in the reader's error", len(self.unreadable), limits.DETAIL_LENGTH)


class Admit(Request[Admission], frozen=True, omit_defaults=True):
    """The id of this request is the attempt's ticket, which its report must carry."""

    method = "operation.admit"
    changes = True
    roles = PERFORMERS
    needs_sole_primary = True

    authority: Authority
    scope: str
    key: str
    effect: EffectSpec
    arguments: dict[str, Any]
    after: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    idempotency_key: str | None = None
    state: Binding | None = None
    # The id of the artifact that this commits.
    candidate: str | None = None
    # Ask for an approval even if policy does not, and hold this scope until it is decided.
    hold: str | None = None
    # When it commits, all that is left is to verify the result.
    final: bool = False
    # From a gateway: the actor whose run this is.
    holder: str | None = None
    # A digest of the secrets that the arguments leave out. No answer ever has it.
    secrets: str = ""
    # A digest of the arguments less any generated ids and times. It finds an approval, and grants nothing.
    without_generated: str = ""
    # Each of `replaces` also names the other operations that gave it in this way.
    shares_names: bool = False
    # With that, it takes the place of `after` for the operations that are named.
    faced: tuple[str, ...] = ()
    # For a tool call with no business key: its key's stem under each of the effect's former names.
    former_stems: tuple[str, ...] = ()
    # For the plain receipt. No decision rests on it, so one that is too long is left out and not refused.
    sentence: str = ""
    # It is stored in the same transaction as the gate's decision, whatever that is.
    link: CallLink | None = None
    # With `link`: the key is a guess. If it is wrong, the answer is empty, and the call has to be identified.
    first: FirstCall | None = None

    def check(self) -> None:
        if self.first:
            mandate = self.authority.mandate
            if not self.link or self.holder or mandate.cleanup or mandate.observed:
                raise Invalid("a key may be guessed just for a linked call of a run that is fenced")
            self.first.asked(self.authority, self.scope, self.key).check()
        if self.link:
            self.link.check()
        limits.names("former stem", self.former_stems, len(self.effect.former_names))
        limits.identifier("the digest of the arguments", self.without_generated or "0" * 16)
        limits.identifier("the digest of the secrets", self.secrets or "0" * 16)
        limits.name("holder", "none" if self.holder is None else self.holder)
        if self.state:
            self.state.check()
        limits.name("candidate", "none" if self.candidate is None else self.candidate)
        if self.hold is not None and not scopes.covers(self.hold, self.scope):
            raise Invalid(f"hold must name the operation's scope, {self.scope[:80]!r}, or one above it")
        self.authority.check(self.scope)
        self.effect.check()
        self.check_call()
        limits.names("acknowledged key", self.after, limits.NAMED_KEYS)
        limits.names("replaced key", self.replaces, SHARED_NAMES if self.shares_names else limits.NAMED_KEYS)
        limits.names("acknowledged key", self.faced, limits.NAMED_KEYS)
        if self.idempotency_key is not None:
            limits.name("idempotency key", self.idempotency_key)

    def check_call(self) -> None:
        """The part of `check` that is about the key and the arguments."""
        limits.name("key", self.key)
        if not self.authority.mandate.cleanup and _RESERVED_KEY.fullmatch(self.key):
            raise Invalid(f"keys of the form of {self.key!r} are kept for undo and clean-up; choose another")
        limits.document("the arguments", self.arguments, limits.ARGUMENTS_BYTES)


class Enquire(Request[Decision | None], frozen=True):
    """Would this be refused? It admits and records nothing, so a waiting caller can ask often."""

    method = "operation.enquire"
    roles = PERFORMERS

    admit: Admit

    def check(self) -> None:
        self.admit.check()


class Report(Request[State | None], frozen=True, omit_defaults=True):
    """How an attempt ended, from the process that was admitted. Answers with the operation's state."""

    method = "operation.report"
    changes = True
    roles = PERFORMERS
    priority = Priority.REPORT

    intent: str
    scope: str
    key: str
    ticket: str
    finding: WireFinding
    # False withdraws an admission: the effect was never called, and now never will be.
    started: bool = True
    # With `Unknown`: the tool answered with an error, so nothing is left to wait for.
    failed: bool = False
    # False if whoever made the call had stopped waiting for it.
    heard: bool = True

    def check(self) -> None:
        super().check()
        if not self.started and not isinstance(self.finding, Absent):
            raise Invalid("an attempt that never started can only be reported absent")
        if self.failed and not isinstance(self.finding, Unknown):
            raise Invalid("a call that failed is reported as unknown, with its error")


class _OfAttempt(Request[T], frozen=True):
    """From the process that an attempt was admitted to, which proves that with its ticket."""

    changes = True
    roles = PERFORMERS
    priority = Priority.REPORT

    intent: str
    key: str
    ticket: str


class Extend(_OfAttempt[bool], frozen=True):
    """Restarts the timeout of an attempt that is still running. False once its work has been revoked."""

    method = "operation.extend"


class ReportState(_OfAttempt[None], frozen=True):
    """What the effect's reader found once an attempt had committed."""

    method = "operation.report_state"

    state: StateRef

    def check(self) -> None:
        super().check()
        self.state.check()


class Resolve(Request[OperationEntry], frozen=True):
    """A person's word on how an operation ended."""

    method = "operation.resolve"
    changes = True
    roles = OWNERS

    intent: str
    key: str
    state: State
    reason: str
    result: Any = None
    # The attempt that the person looked into; refused if there has been another since.
    attempt: int | None = None

    def check(self) -> None:
        super().check()
        limits.document("the result", self.result, limits.RESULT_BYTES)
        if self.state not in ATTESTABLE:
            raise Invalid(f"resolve to committed, not_committed, partial or compensated, not {self.state}")
        if not self.reason.strip():
            raise Invalid("resolving needs a reason: say what you checked")


class GetOperation(Request[OperationDetail], frozen=True):
    """One operation, with its arguments, result and idempotency key."""

    method = "operation.get"
    roles = EVERYONE
    reads = Reads.VALUE
    http = Http("GET /intents/{intent}/operations/{key}", "operation", "receipts")

    intent: str
    key: str


class ListOperations(Request[Page[OperationEntry]], frozen=True):
    """The ledger. To continue a receipt's list, pass its `cause.epoch` and its `cursor`."""

    method = "operation.list"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /intents/{intent}/operations", "operations", "receipts")

    intent: str
    # Only those on this revocation's receipt, as it shows them.
    epoch: int | None = None
    limit: int = 100
    cursor: str | None = None
    # Only those admitted from this epoch on, such as a turn's.
    since: int | None = None

    def check(self) -> None:
        super().check()
        limits.between("since", self.since, 1)
