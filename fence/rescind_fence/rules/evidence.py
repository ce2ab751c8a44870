"""What a report, a finding or a person's ruling does to the ledger. Evidence never weakens."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, limits, measures, timestamps
from rescind_fence.errors import Conflict, Forbidden, NotFound
from rescind_fence.model import call_keys
from rescind_fence.model import findings as model
from rescind_fence.model.history import EventKind
from rescind_fence.model.notes import Resource
from rescind_fence.model.operations import (
    START_ALLOWANCE,
    Admission,
    Evidence,
    Extend,
    OperationEntry,
    Report,
    ReportState,
    Resolve,
    State,
)
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.records import fences, groups, history, intent_marks, intents, ledger
from rescind_fence.records import operations as records
from rescind_fence.records.fences import Fence
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.rules import notes
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn, values
from rescind_fence.transactions.steps import Put

T = TypeVar("T")

# An attempt only moves right. That something did happen outranks any word that it did not.
_STRENGTH = [
    State.IN_FLIGHT,
    State.AMBIGUOUS,
    State.NOT_FOUND,
    State.NOT_COMMITTED,
    State.PARTIAL,
    State.COMMITTED,
    State.COMPENSATED,
]
_STATES: dict[type, State] = {
    model.Committed: State.COMMITTED,
    model.CommittedUnrecorded: State.COMMITTED,
    model.Partial: State.PARTIAL,
    model.Unknown: State.AMBIGUOUS,
    model.Absent: State.NOT_COMMITTED,
}
_THOUGHT_ABSENT = (State.NOT_FOUND, State.NOT_COMMITTED)
_LANDED = (State.PARTIAL, State.COMMITTED)


class OperationSnapshot(Struct, frozen=True):
    """An operation, with the fences above the attempt in question."""

    stored: Stored[Record] | None
    fences: list[Fence]
    groups: Sequence[tuple[str, int]] = ()


class AttemptUpdate:
    """Changes to one attempt, gathered into one transaction with the events that they call for."""

    def __init__(
        self, keys: IntentKeys, ctx: RequestContext, snapshot: OperationSnapshot, attempt: Attempt, now: int
    ) -> None:
        assert snapshot.stored is not None
        self.keys, self.ctx, self.snapshot, self.now = keys, ctx, snapshot, now
        self.record = snapshot.stored.record
        self.before = self.attempt = attempt
        self._others: list[Attempt] = []
        self._extra = Txn()
        self._details: dict[str, Any] = {}
        # Whoever made the call is being told how it ended.
        self.heard = False

    def set(self, **fields: Any) -> None:
        self.attempt = replace(self.attempt, **fields)

    def advance(self, state: State, evidence: Evidence | None, detail: str = "") -> bool:
        """Move to a state if it is stronger, and say whether it was."""
        if not _stronger(state, self.attempt):
            return False
        self.attempt = _advanced(self.attempt, state, evidence, detail, self.now)
        return True

    def apply_finding(self, finding: model.WireFinding, evidence: Evidence) -> None:
        """Take a finding at its word. Whether a probe's `Absent` may be is for the caller to judge."""
        finding = model.recordable(finding)
        if isinstance(finding, model.Pending):
            # A slow probe's word may be older than a seal's. The holder's own report cannot be.
            outweighed = State.PARTIAL if evidence is Evidence.REPORTED else State.NOT_COMMITTED
            if _stronger(outweighed, self.attempt):
                self._start_pending(finding)
            return
        state = _STATES[type(finding)]
        if state is State.COMMITTED and self._already_undone():
            state = State.COMPENSATED
        detail = getattr(finding, "detail", "")
        moved = self.advance(state, None if state is State.AMBIGUOUS else evidence, detail)
        if moved and state is State.COMMITTED:
            self._note_duplicates()
        # The effect's own result is better than whatever a probe or a person knew of it.
        if isinstance(finding, model.Committed) and (moved or evidence is Evidence.REPORTED):
            result, self._details["result"] = recorded(finding)
            field = records.result_field(self.record.key, self.attempt.fingerprint)
            self._extra.write(Put(self.keys.values, field, result))
        if isinstance(finding, model.Absent) and evidence is not Evidence.REPORTED:
            self._rule_out_earlier(evidence)

    def updated(self) -> Record:
        record = ledger.with_attempts(self.record, [*self._others, self.attempt])
        if self.heard or not (self.record.unresolved() and call_keys.stem_of(record.key)):
            return record
        return replace(record, unheard=True)

    def fail(self, error: str) -> None:
        """Its tool has answered, so there is nothing more to wait for, and nothing to ask a person."""
        if self.attempt.open and not self.attempt.pending:
            self.set(
                state=State.AMBIGUOUS, failed=True, evidence=Evidence.REPORTED, detail=limits.clip(error)
            )
            self.set(needs_person=False, waiting_for="", look_at=None, since=0)

    def compensate(self, evidence: Evidence | None, detail: str = "") -> bool:
        """Every attempt that committed is the one change, which has now been undone."""
        landed = (a for a in self.record.attempts if a.state is State.COMMITTED)
        self._others = [_advanced(a, State.COMPENSATED, evidence, detail, self.now) for a in landed]
        return self.advance(State.COMPENSATED, evidence, detail)

    def accept_duplicates(self) -> None:
        settled = {"needs_person": False, "waiting_for": ""}
        self._others = [replace(a, **settled) for a in self.record.attempts if a.state is State.COMMITTED]
        self.set(**settled)

    def plan(self, answer: T, kind: EventKind | None, reason: str = "", **details: Any) -> Plan[T]:
        keys, path = self.keys, self.snapshot.fences
        self._note_fences(path)
        before, after = self.before, self.attempt
        txn = records.save(keys, self.snapshot.stored, self.updated())
        txn.require(
            *fences.unmoved(keys, after.scope, max(fences.min_epoch(path), after.epoch)),
            *groups.not_stopped_since(keys, self.snapshot.groups),
        )
        txn.write(*self._extra.writes)

        kinds = [kind] if kind else []
        if after.for_a_person and not before.for_a_person:
            kinds.append(EventKind.HANDED_OVER)
        if before.state in _THOUGHT_ABSENT and after.state not in _THOUGHT_ABSENT:
            kinds.append(EventKind.RECEIPT_CORRECTED)
            details["was"] = before.state
        details |= {"key": self.record.key, "attempt": after.number, "state": after.state}
        if after.aborted and not before.aborted:
            details["aborted"] = True
        if after.needs_person:
            details["needs_person"] = True
        if after.failed:
            details["failed"] = True
        if others := [a for a in self._others if a.number != after.number]:
            details["others"] = [(a.number, a.state, a.evidence, a.needs_person) for a in others]
            kinds = kinds or [EventKind.EXAMINED]
        details |= self._details | ({"evidence": after.evidence} if after.evidence else {})
        txn.write(*(history.append(keys, self.ctx, self.now, k, after, reason, **details) for k in kinds))

        if after.revoked_by and ledger.bucket(after) is not ledger.bucket(before):
            txn.write(intent_marks.set_last_activity(keys, self.now))
            for epoch in {after.revoked_by, fences.min_epoch(path)}:
                txn.write(intents.reconciliation(keys, epoch).bring_forward(keys.partition.jobs, self.now))
        txn.measure(*_readings(before, after))
        return Plan(answer, txn)

    def _already_undone(self) -> bool:
        """A late word on an attempt that the target took for the same change as one since compensated."""
        mine = self.attempt
        undone = (a for a in self.record.attempts if a.state is State.COMPENSATED)
        return mine.effect.idempotent and any(a.fingerprint == mine.fingerprint for a in undone)

    def _note_fences(self, path: Sequence[Fence]) -> None:
        before, after = self.before, self.attempt
        settled = before.state is after.state or after.state is State.COMPENSATED
        if after.cleanup or (settled and not before.unresolved):
            return
        if not after.revoked_by and after.epoch < (floor := fences.min_epoch(path)):
            self.set(revoked_by=floor)
        if after.state is State.COMMITTED and fences.stale(path, after.version):
            self.set(outlived=True)

    def _note_duplicates(self) -> None:
        """A retry was allowed on someone's word that this attempt, or the other, would never land."""
        mine = self.attempt

        others = [a for a in self.record.attempts if a.state is State.COMMITTED and ledger.separate(a, mine)]
        if others:
            numbers = " and ".join(map(str, sorted(a.number for a in (*others, mine))))
            alarm = {"needs_person": True, "waiting_for": f"a person: attempts {numbers} each committed"}
            self._others = [replace(other, **alarm) for other in others]
            self.set(**alarm)

    def _start_pending(self, finding: model.Pending) -> None:
        if not self.attempt.pending:
            self._details["pending"] = True
            self.set(state=State.IN_FLIGHT, evidence=None, pending=True, needs_person=False, detail="")
            self.set(look_at=self.now, since=self.now, waiting_for="the target to finish")
        if finding.handle is not None:
            handle = limits.document("the handle", finding.handle, limits.ARGUMENTS_BYTES)
            field = records.handle_field(self.record.key, self.attempt)
            self._extra.write(Put(self.keys.values, field, handle))

    def _rule_out_earlier(self, evidence: Evidence) -> None:
        """A seal shuts out every earlier attempt as well, and says nothing about later ones."""
        self._others = [
            _advanced(earlier, State.NOT_COMMITTED, evidence, "", self.now)
            for earlier in self.record.attempts[: self.attempt.number - 1]
            if earlier.fingerprint == self.attempt.fingerprint and _stronger(State.NOT_COMMITTED, earlier)
        ]


def recorded(finding: model.Committed) -> tuple[str, str]:
    """Its result as that is stored, and the digest that the history has."""
    result = limits.document("the result", finding.result, limits.RESULT_BYTES)
    return result, ledger.fingerprint(limits.canonical(encoding.visible(finding.result)))


def report(
    keys: IntentKeys, ctx: RequestContext, request: Report, snapshot: OperationSnapshot, now: int
) -> Plan[State | None]:
    """A report is taken from a fenced worker as from any other. It grants nothing."""
    record = snapshot.stored.record if snapshot.stored else None
    attempt = record.ticketed(request.ticket) if record else None
    if record is None or attempt is None:
        if request.started:
            raise NotFound(f"no attempt at {request.key!r} in intent {keys.id!r} has this ticket")
        withdrawn = Admission(refusal=refuse(ReasonCode.ADMISSION_LAPSED, "the admission was withdrawn"))
        in_advance = ctx.answer_in_advance(keys.partition, request.ticket, withdrawn)
        return Plan(None, Txn([records.unchanged(keys, request.key, snapshot.stored)], [in_advance]))
    _require_holder(ctx, request.key, attempt)

    # Where a probe or a seal can tell what an error left behind, it is asked. A clean-up stays strict.
    failed = request.failed and not (attempt.effect.checkable or attempt.cleanup)
    said = "failed" if failed else type(request.finding).__name__.lower()
    # A timeout's "unknown" may be overtaken by the real result, or be resent after it.
    if attempt.reported == said or (attempt.reported and said == "unknown"):
        if request.heard or record.unheard or not call_keys.stem_of(record.key):
            return Plan(record.deciding.state)
        # Its caller left while the first copy was on its way.
        return Plan(record.deciding.state, records.save(keys, snapshot.stored, replace(record, unheard=True)))
    update = AttemptUpdate(keys, ctx, snapshot, attempt, now)
    if request.heard and not attempt.reported and said != "unknown":
        update.heard, update.record = True, replace(record, unheard=False)
    update.set(reported=said)
    if failed and isinstance(request.finding, model.Unknown):
        update.fail(request.finding.detail)
    elif not (attempt.pending and said == "unknown"):
        update.apply_finding(request.finding, Evidence.REPORTED)
    if not request.started and update.attempt.state is State.NOT_COMMITTED:
        update.set(detail="it was never started")
    details = {} if said == update.attempt.state else {"said": said}
    return update.plan(update.updated().deciding.state, EventKind.REPORTED, **details)


def extend(
    keys: IntentKeys, ctx: RequestContext, request: Extend, snapshot: OperationSnapshot, now: int
) -> Plan[bool]:
    stored, attempt = _own_attempt(keys, ctx, request, snapshot.stored)
    # The fences, since the sweep that flags it may be a while in coming.
    revoked = attempt.filed_at < fences.min_epoch(snapshot.fences) and not attempt.observed
    if attempt.state is not State.IN_FLIGHT or attempt.reported or revoked:
        return Plan(False)
    later = max(now - attempt.admitted_at - timestamps.from_seconds(START_ALLOWANCE) - attempt.extended, 0)
    extended = replace(attempt, extended=attempt.extended + later, look_at=(attempt.look_at or now) + later)
    return Plan(True, records.save(keys, stored, ledger.with_attempts(stored.record, [extended])))


def report_state(
    keys: IntentKeys,
    ctx: RequestContext,
    request: ReportState,
    found: tuple[Stored[Record] | None, Stored[Resource] | None],
    now: int,
) -> Plan[None]:
    (stored, attempt), resource = _own_attempt(keys, ctx, request, found[0]), found[1]
    if attempt.state_after is not None:
        return Plan(None)
    seen, author = replace(attempt, state_after=request.state.reference), notes.Authorship(ctx, attempt, now)
    txn = records.save(keys, stored, ledger.with_attempts(stored.record, [seen]))
    changed = notes.observed(author, resource.record if resource else None, request.state, request.key)
    txn.include(notes.record(keys, author, resource, changed, key=request.key))
    return Plan(None, txn)


def resolve(
    keys: IntentKeys, ctx: RequestContext, request: Resolve, snapshot: OperationSnapshot, now: int
) -> Plan[OperationEntry]:
    if snapshot.stored is None:
        raise NotFound(f"intent {keys.id!r} has no operation {request.key!r}")
    record, state = snapshot.stored.record, request.state
    attempt = record.deciding
    if request.attempt not in (None, attempt.number):
        raise Conflict(f"{record.key!r} now stands on attempt {attempt.number}, not {request.attempt}")
    if attempt.undoes and state is State.COMPENSATED:
        raise Conflict(f"{record.key!r} is itself a compensation; if it went through, it is committed")
    duplicated = attempt.state is State.COMMITTED and attempt.needs_person
    if attempt.state is state and not duplicated:
        # Remembered, or its resend could settle an attempt that was made since.
        return Plan(ledger.entry(record.key, attempt), Txn(), remember=True)
    if attempt.state is State.IN_FLIGHT and not attempt.pending and now < attempt.deadline:
        wait = (attempt.deadline - now) // 1000 + 1
        raise Conflict(f"{record.key!r} is still in flight, and its worker has {wait} s left to report")
    if attempt.state is not state and not _stronger(state, attempt):
        raise Conflict(f"{record.key!r} is {attempt.state} ({attempt.evidence}), and evidence never weakens")

    update = AttemptUpdate(keys, ctx, snapshot, attempt, now)
    if duplicated:
        update.accept_duplicates()
    if state is State.COMPENSATED:
        update.compensate(Evidence.ATTESTED)
    else:
        findings: dict[State, model.WireFinding] = {
            State.NOT_COMMITTED: model.Absent(),
            State.PARTIAL: model.Partial(),
        }
        update.apply_finding(findings.get(state, model.Committed(request.result)), Evidence.ATTESTED)
    update.set(detail=limits.clip(request.reason))
    plan = update.plan(None, EventKind.RESOLVED, request.reason)
    return Plan(ledger.entry(record.key, update.attempt), plan.txn, remember=True)


def require_same_result(request: Resolve, attempt: Attempt, stored: values.Boxed) -> None:
    """A result is recorded once, so another would be lost without a word. An erased intent keeps none."""
    if request.state is attempt.state is State.COMMITTED and request.result is not None and stored:
        given, kept = (limits.canonical(encoding.visible(it)) for it in (request.result, stored[0]))
        if given != kept:
            raise Conflict(
                f"{request.key!r} is already committed ({attempt.evidence}) with another result, "
                "which cannot be replaced; leave the result out"
            )


def _own_attempt(
    keys: IntentKeys, ctx: RequestContext, request: Extend | ReportState, stored: Stored[Record] | None
) -> tuple[Stored[Record], Attempt]:
    if stored is None or (attempt := stored.record.ticketed(request.ticket)) is None:
        raise NotFound(f"no attempt at {request.key!r} in intent {keys.id!r} has this ticket")
    _require_holder(ctx, request.key, attempt)
    return stored, attempt


def _require_holder(ctx: RequestContext, key: str, attempt: Attempt) -> None:
    ctx.principal.require_grant(attempt.effect.name, attempt.effect.target)
    if attempt.actor != ctx.actor:
        raise Forbidden(f"attempt {attempt.number} at {key!r} was admitted to {attempt.actor!r}")


def _readings(before: Attempt, after: Attempt) -> list[measures.Reading]:
    happened = {
        measures.LANDED: after.revoked_by and after.state in _LANDED and before.state not in _LANDED,
        measures.CORRECTED: before.state in _THOUGHT_ABSENT and after.state not in _THOUGHT_ABSENT,
        measures.FAILED: after.failed and not before.failed,
        measures.HANDED_OVER: after.for_a_person and not before.for_a_person,
    }
    return [measure.of() for measure, did in happened.items() if did]


def _stronger(state: State, attempt: Attempt) -> bool:
    return _STRENGTH.index(state) > _STRENGTH.index(attempt.state)


def _advanced(attempt: Attempt, state: State, evidence: Evidence | None, detail: str, now: int) -> Attempt:
    unknown = state is State.AMBIGUOUS
    return replace(
        attempt,
        state=state,
        evidence=evidence,
        detail=detail,
        failed=False,
        was_partial=state is State.COMPENSATED and attempt.state is State.PARTIAL,
        pending=False,
        needs_person=unknown and not attempt.effect.checkable,
        waiting_for=("a check at the target" if attempt.effect.checkable else "a person") if unknown else "",
        look_at=now if unknown else None,
        since=now if unknown else 0,
    )
