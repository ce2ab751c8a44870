"""What a replay and an explanation hold. `sequence` always names an event of the intent's history.

Kinds and states that come from events are typed as text, so that ones added later can be read.
"""

from datetime import datetime

from msgspec import Struct, field

from rescind_fence.model.intents import Revocation, Status, Version


class Stop(Struct):
    """A revocation, where it entered the history."""

    sequence: int
    # For a group's stop, this is later than `revocation.at`, when it was issued.
    recorded_at: datetime
    revocation: Revocation
    # `started` or `finished`, once the reconciler has got to it.
    reconciliation: str | None = None


class Replacement(Struct, frozen=True):
    """An event that made a version, and so made every earlier one stale in its scope."""

    sequence: int
    at: datetime
    kind: str
    version: int
    scope: str
    actor: str
    reason: str


class ScopeFence(Struct):
    scope: str
    # The lowest still valid in the scope.
    min_version: int = 0
    min_epoch: int = 0
    # The latest version whose work was cancelled or completed.
    ended_through: int = 0
    # The stop that keeps even new work out.
    hold: Revocation | None = None


class Learning(Struct, frozen=True):
    """A run's own word that it had heard of a revocation."""

    epoch: int
    via: str
    # By the worker's estimate of the store's clock. The report came later, at `sequence`.
    learned_at: datetime
    sequence: int


class RunTrace(Struct):
    id: str
    actor: str
    task: str | None
    version: int
    epoch: int
    scope: str
    opened: int
    # `running`, `blocked` (past its stop window), `lost` (its process may live on) or `ended`.
    state: str = "running"
    ending: str | None = None
    ended: int | None = None
    # The epoch of the first revocation that took its authority away.
    fenced_by: int | None = None
    learned: list[Learning] = field(default_factory=list)
    # Epochs of revocations over or beneath it that it has not reported. It may know of them all the same.
    unreported: list[int] = field(default_factory=list)
    # Abilities outside the gate that it was the first in its scope to have.
    unfenced: list[str] = field(default_factory=list)


class TaskTrace(Struct):
    id: str
    # The task, or else the run, that spawned or last adopted it.
    parent: str | None
    version: int
    scope: str
    submitted: int


class Passage(Struct, frozen=True, kw_only=True):
    """One request before the gate, and what the gate decided."""

    sequence: int
    at: datetime
    # `admitted`, `refused`, or `replayed`: answered with the recorded result.
    decision: str
    attempt: int | None
    effect: str
    target: str | None
    actor: str
    run: str
    task: str | None
    # The run's holder, when `actor` is a gateway.
    holder: str | None
    # The authority that was presented, and the lowest that the fences above its scope allowed then.
    version: int
    epoch: int
    scope: str
    min_version: int
    min_epoch: int
    # A clean-up or an undo, to which no fence applies.
    cleanup: bool
    undoes: str | None
    # What an admission rested on.
    policy: int | None
    approval: str | None
    candidate: str | None
    checks: tuple[str, ...]
    reasoned_on: str | None
    # Why it was refused; see `Decision`. `revocation` is an epoch.
    reason_code: str | None
    expected: int | str | None
    current: int | str | None
    keys: tuple[str, ...]
    awaits: str | None
    revocation: int | None
    # A second copy of a request that had been admitted, whose first answer was lost.
    resent: bool
    # For an admission of observe-only work: the reason code with which it would have been refused.
    would_refuse: str | None = None


class AttemptTrace(Struct):
    number: int
    admitted: Passage
    state: str = "in_flight"
    evidence: str | None = None
    needs_person: bool = False
    # When it first stopped being in flight or ambiguous.
    settled: int | None = None
    failed: bool = False


class Development(Struct, frozen=True):
    """An event about an operation after the gate: evidence, an undo, an acknowledgement."""

    sequence: int
    at: datetime
    kind: str
    actor: str
    reason: str
    attempt: int | None = None
    # Where it left the attempt.
    state: str | None = None
    evidence: str | None = None
    # What the worker said, if that is not the state; and the state that a correction overturned.
    said: str | None = None
    was: str | None = None
    pending: bool = False
    aborted: bool = False
    # Other attempts that it changed too.
    others: tuple[int, ...] = ()
    # The key of the compensation, or of the operation that acknowledged this one.
    by: str | None = None
    # It left the attempt as a tool call that failed.
    failed: bool = False


class OperationTrace(Struct):
    key: str
    effect: str
    target: str | None
    # Those of the attempt that decides. With no `state`, the gate never admitted this key.
    state: str | None = None
    evidence: str | None = None
    needs_person: bool = False
    attempts: list[AttemptTrace] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    developments: list[Development] = field(default_factory=list)
    failed: bool = False


class Verdict(Struct, frozen=True):
    sequence: int
    at: datetime
    actor: str
    state: str
    reason: str
    # It came after the request had closed, and changed nothing.
    late: bool


class RequestTrace(Struct):
    """An approval, a question or a proposal."""

    id: str
    kind: str
    state: str
    asked: int
    asked_by: str
    text: str
    version: int
    scope: str
    key: str | None
    hold: str | None
    expires: datetime | None
    verdicts: list[Verdict] = field(default_factory=list)


class Replay(Struct, frozen=True):
    """An intent as it was just after one event, rebuilt from its history alone."""

    intent: str
    sequence: int
    at: datetime
    # Of that event.
    kind: str
    version: Version
    epoch: int
    status: Status
    # What would have changed the status without leaving an event here; empty if the status is not in doubt.
    unless: str
    fences: list[ScopeFence]
    stops: list[Stop]
    runs: list[RunTrace]
    operations: list[OperationTrace]
    requests: list[RequestTrace]
    # How many events of each kind were passed over, because this release does not know the kind.
    unknown_kinds: dict[str, int]


class Provenance(Struct, frozen=True):
    """A version that an operation was asked for under."""

    version: Version
    scope: str
    replaced: Replacement | None


class Survivor(Struct, frozen=True):
    """Work that went on after the revocation with this `epoch`."""

    epoch: int
    # `attempt`: it was unsettled at the time. `retry`: the key came before the gate again.
    # `run`, `rerun`: a run that asked for it was open at the time; its task was started again.
    # `child`: a run of a task beneath it was open at the time, or was started later.
    kind: str
    run: str
    task: str | None
    attempt: int | None
    # When it was admitted, refused or opened; and when it was settled or ended, if it has been.
    began: int
    ended: int | None
    # The attempt's state, the gate's decision, or the run's ending or state.
    outcome: str
    # It held the authority that was revoked, and not a newer one, or one in another scope.
    fenced: bool
    # For a child, the keys of its operations that are recorded as taking effect after the revocation.
    landed: tuple[str, ...] = ()


class Explanation(Struct, frozen=True):
    """Why an operation was admitted or refused, which stops overtook it, and what went on after them."""

    intent: str
    # The last event that was read.
    sequence: int
    operation: OperationTrace
    versions: list[Provenance]
    # The revocations that overtook the authority that it was asked for under.
    stops: list[Stop]
    runs: list[RunTrace]
    # The tasks that asked for it, and those above them.
    tasks: list[TaskTrace]
    approvals: list[RequestTrace]
    survivors: list[Survivor]
    unknown_kinds: dict[str, int]
    # All of that, in words. The first says how it stands as a plain receipt would, and the rest say why.
    sentences: list[str]
