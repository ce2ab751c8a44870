"""The ledger's records. An operation is a list of attempts, and its state follows from all of them."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, timestamps
from rescind_fence.model.operations import (
    OPEN_STATES,
    START_ALLOWANCE,
    EffectSpec,
    Evidence,
    OperationEntry,
    Reversibility,
    State,
    precedence,
)
from rescind_fence.transactions import index

CLEANUP_EPOCH = index.EVER - 1


class Attempt(Struct, frozen=True, omit_defaults=True):
    number: int
    # The id of the request that admitted it.
    ticket: str
    run: str
    actor: str
    version: int
    epoch: int
    scope: str
    effect: EffectSpec
    # Of effect, target and arguments: two attempts with the same one ask the same of the target.
    fingerprint: str
    admitted_at: int
    chosen_idempotency_key: str | None = None
    task: str = ""
    # Registered clean-up, which no revocation applies to.
    cleanup: bool = False
    undoes: str = ""
    # What it was cleared on: the state it was reasoned on and whether that was read, an approval, checks.
    reference: str | None = None
    state_bound: bool = False
    approval: str = ""
    checks: tuple[str, ...] = ()
    worker_class: str | None = None
    state_after: str | None = None
    secrets: str = ""
    # Milliseconds by which its holder has put off its deadline.
    extended: int = 0
    # As in `Admit`.
    former_stems: tuple[str, ...] = ()
    # Of observe-only work: no stop applies to it; and the reason code with which it would have been refused.
    observed: bool = False
    would_refuse: str | None = None

    state: State = State.IN_FLIGHT
    evidence: Evidence | None = None
    detail: str = ""
    # Refines `ambiguous`: its tool answered with an error, and nobody is to find out any more.
    failed: bool = False
    # Refines `compensated`: it was `partial` until then.
    was_partial: bool = False
    # The target has it under way.
    pending: bool = False
    aborted: bool = False
    # The kind of the holder's last report, by which a resend is known.
    reported: str = ""

    # The epoch of a revocation that found it unresolved.
    revoked_by: int = 0
    # The latest revocation whose sweep has dealt with it.
    swept: int = 0
    # It changed the world after its version had been replaced.
    outlived: bool = False

    # When the reconciler looks next, and since when it has been trying to find out.
    look_at: int | None = None
    since: int = 0
    waiting_for: str = ""
    needs_person: bool = False
    # Its arguments are gone, so it can be neither checked nor undone.
    erased: bool = False

    @property
    def deadline(self) -> int:
        return (
            self.admitted_at + self.extended + timestamps.from_seconds(START_ALLOWANCE + self.effect.timeout)
        )

    @property
    def open(self) -> bool:
        return self.state in OPEN_STATES and not self.failed

    @property
    def for_a_person(self) -> bool:
        return self.needs_person or self.state is State.PARTIAL

    @property
    def being_checked(self) -> bool:
        return self.open and not self.needs_person and self.look_at is not None

    @property
    def sweep_epoch(self) -> int | None:
        """Revocations after this epoch have something to do: flag it, or bring its next look forward."""
        return max(self.filed_at, self.swept) if self.open or not self.revoked_by else None

    @property
    def filed_at(self) -> int:
        """The epoch that it is indexed under. Clean-up comes after every revocation, and is counted apart."""
        return CLEANUP_EPOCH if self.cleanup else self.epoch

    @property
    def blocks_retry(self) -> bool:
        """Nobody knows enough for its task to be run again. A pending one is known to be under way."""
        repeatable = self.state is State.NOT_FOUND and self.effect.idempotent
        return self.unresolved and not (self.pending or repeatable)

    @property
    def unresolved(self) -> bool:
        """Work that would replace it cannot safely go ahead."""
        if self.state is State.NOT_FOUND:
            return not self.effect.trust_probe
        return self.open or self.state is State.PARTIAL


class Record(Struct, frozen=True, omit_defaults=True):
    key: str
    attempts: tuple[Attempt, ...]
    # Newer work has said that it knows of this operation's late commit.
    acknowledged: bool = False
    # An owner has asked for it to be undone, if it has taken effect or turns out to.
    undoing: bool = False
    # For a tool call: it ended when nobody was waiting for it, and nobody has been told how since.
    unheard: bool = False

    @property
    def deciding(self) -> Attempt:
        return deciding(self.attempts)

    @property
    def to_be_undone(self) -> bool:
        return self.undoing and self.deciding.state in (State.COMMITTED, State.PARTIAL)

    @property
    def duplicated(self) -> bool:
        landed = [attempt for attempt in self.attempts if attempt.state is State.COMMITTED]
        return any(separate(one, other) for one, other in itertools.combinations(landed, 2))

    def ticketed(self, ticket: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.ticket == ticket), None)

    def unresolved(self) -> list[Attempt]:
        # A retry that committed answers for an earlier attempt that was merely not found.
        landed = any(attempt.state in (State.COMMITTED, State.COMPENSATED) for attempt in self.attempts)
        return [a for a in self.attempts if a.unresolved and not (landed and a.state is State.NOT_FOUND)]

    def unacknowledged(self) -> list[Attempt]:
        late = (a for a in self.attempts if a.state is State.COMMITTED and a.outlived)
        return [] if self.acknowledged else list(late)


class Bucket(StrEnum):
    """The groups that a receipt counts, in the order that it lists them: what changed the world leads."""

    COMMITTED_TWICE = "committed.twice"
    COMMITTED = "committed"
    COMMITTED_REVERSIBLE = "committed.reversible"
    PARTIAL = "partial"
    NEEDS_PERSON = "ambiguous.person"
    AMBIGUOUS = "ambiguous"
    IN_FLIGHT = "in_flight"
    FAILED = "ambiguous.failed"
    NOT_FOUND = "not_found"
    COMPENSATED = "compensated"
    COMPENSATED_REVERSIBLE = "compensated.reversible"
    NOT_COMMITTED = "not_committed"

    @property
    def state(self) -> State:
        return State(self.partition(".")[0])


BEING_CHECKED = (Bucket.AMBIGUOUS, Bucket.IN_FLIGHT)
FOR_A_PERSON = (Bucket.COMMITTED_TWICE, Bucket.PARTIAL, Bucket.NEEDS_PERSON)
UNSETTLED = (*FOR_A_PERSON, *BEING_CHECKED)


def deciding(attempts: Sequence[Attempt]) -> Attempt:
    """The attempt that gives an operation its state: an open one, or else the one that did the most."""
    if len(attempts) == 1:
        return attempts[0]
    return min(attempts, key=lambda a: (precedence(a.state, a.failed), a.needs_person, -a.number))


def separate(one: Attempt, other: Attempt) -> bool:
    """If both committed, the target has two changes and not one."""
    both_ran = one.evidence is other.evidence is Evidence.REPORTED and not other.effect.idempotent
    return one.fingerprint != other.fingerprint or both_ran


def bucket(attempt: Attempt) -> Bucket:
    if attempt.failed:
        return Bucket.FAILED
    if attempt.needs_person:
        return Bucket.COMMITTED_TWICE if attempt.state is State.COMMITTED else Bucket.NEEDS_PERSON
    landed = attempt.state in (State.COMMITTED, State.COMPENSATED)
    if landed and attempt.effect.reversibility is Reversibility.REVERSIBLE:
        return Bucket(f"{attempt.state}.reversible")
    return Bucket(attempt.state)


def fingerprint(*parts: str) -> str:
    return hashlib.sha256(index.join(*parts).encode()).hexdigest()[:32]


def call_fingerprint(effect: EffectSpec, arguments: dict[str, Any], idempotency_key: str = "") -> str:
    shown = encoding.visible_arguments(arguments)
    return encoding.fingerprint(effect.name, effect.target, shown, idempotency_key)


def idempotency_key(tenant: str, intent: str, key: str, attempt: Attempt) -> str:
    return attempt.chosen_idempotency_key or fingerprint(tenant, intent, key, attempt.fingerprint)


def entry(key: str, attempt: Attempt) -> OperationEntry:
    return OperationEntry(**entry_fields(key, attempt))


def entry_fields(key: str, attempt: Attempt) -> dict[str, Any]:
    effect = attempt.effect
    return {
        "key": key,
        "effect": effect.name,
        "target": effect.target,
        "scope": attempt.scope,
        "version": attempt.version,
        "epoch": attempt.epoch,
        "run": attempt.run,
        "attempt": attempt.number,
        "admitted_at": timestamps.to_date(attempt.admitted_at),
        "state": attempt.state,
        "evidence": attempt.evidence,
        "reversibility": effect.reversibility,
        "undoable": attempt.state in (State.COMMITTED, State.PARTIAL) and effect.compensable,
        "open_when_revoked": attempt.revoked_by > 0,
        "needs_person": attempt.for_a_person,
        "waiting_for": attempt.waiting_for,
        "detail": attempt.detail,
        "state_before": attempt.reference if attempt.state_bound else None,
        "state_after": attempt.state_after,
        "undoes": attempt.undoes or None,
        "failed": attempt.failed,
        "would_refuse": attempt.would_refuse,
    }


def with_attempts(record: Record, changed: Iterable[Attempt]) -> Record:
    by_number = {attempt.number: attempt for attempt in (*record.attempts, *changed)}
    return replace(record, attempts=tuple(by_number.values()))
