"""The commit gate. Everything that it relies on is also a guard on the transaction that admits.

So the usual admission needs no read. It is decided on `GateSnapshot.plain`, which assumes that nothing is in
the way. If a guard then fails, the real snapshot is read and the request is decided again.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, limits, measures, scopes
from rescind_fence.errors import Forbidden
from rescind_fence.model.budgets import pot_for
from rescind_fence.model.erasure import ERASED
from rescind_fence.model.findings import Committed, CommittedUnrecorded
from rescind_fence.model.groups import GroupFence, Kind, Selector
from rescind_fence.model.history import EventKind
from rescind_fence.model.operations import Admission, Admit, EffectSpec, State
from rescind_fence.model.refusals import Decision, NextAction, ReasonCode, refuse
from rescind_fence.model.runs import Authority
from rescind_fence.model.tokens import UNDO
from rescind_fence.records import budgets, fences, groups, history, ledger, plain_receipts, runs, shared_names
from rescind_fence.records import operations as records
from rescind_fence.records.call_links import Links
from rescind_fence.records.intents import UNSWEPT
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.requests import Role
from rescind_fence.rules import budgets as budget_rules
from rescind_fence.rules import call_outcomes, predecessors
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules.gate_conditions import Clearance, Conditions
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn, index
from rescind_fence.transactions.steps import Append, Empty, Guard, Put, Span, Write

# How many predecessors, or unswept revocations, one decision looks at. With that many, it refuses.
VIEW = 2 * limits.NAMED_KEYS
# How long after an attempt's timeout its holder has to report, before the reconciler steps in.
REPORT_GRACE = 500

ALL_UNSWEPT = index.starting(index.join(UNSWEPT, ""))
_LANDED = (State.PARTIAL, State.COMMITTED, State.COMPENSATED)
Indexed = Sequence[tuple[str, Stored[Record]]]


class GateSnapshot(Struct, frozen=True):
    authorization: runs.RunAuthorization
    operation: Stored[Record] | None = None
    result: tuple[Any] | None = None
    # The records of the keys in `replaces`, in order.
    replaced: Sequence[Stored[Record] | None] = ()
    # Revocations that the reconciler has yet to sweep.
    unswept: Sequence[str] = ()
    # The fences on this effect and on this worker's labels.
    holds: Sequence[GroupFence | None] = ()
    # The pots that the run draws on.
    balances: Sequence[budgets.PotBalance] = ()
    # Flagged predecessors in overlapping scopes, each with its index member.
    predecessors: Indexed = ()
    # What the sweeps would flag in overlapping scopes.
    unflagged: Indexed = ()
    conditions: Conditions = Conditions()
    # The latest operations that gave one of the names in `replaces`, if the request shares them.
    same_name: Indexed = ()
    # The key's operation in an erased intent that had this conversation before.
    erased: Record | None = None
    links: Stored[Links] | None = None

    @classmethod
    def plain(cls, actor: str, request: Admit, conditions: Conditions) -> "GateSnapshot":
        authorization = runs.assume_authorized(actor, request.authority)
        return cls(authorization, replaced=[None] * len(request.replaces), conditions=conditions)


def unflagged_spans(scope: str, unswept: Sequence[str]) -> list[Span]:
    revocations = map(index.split, unswept)
    return [span for _, revoked, epoch, _ in revocations for span in records.unflagged(revoked, epoch, scope)]


def beyond_authority(authority: Authority, effect: EffectSpec) -> Decision | None:
    level, ceiling, delegated = effect.authority, authority.ceiling, authority.mandate.effects
    if delegated is not None and not any(name in delegated for name in effect.names):
        return refuse(
            ReasonCode.NOT_DELEGATED, f"this task was not given the effect {effect.name!r}", effect.name
        )
    if level.exceeds(ceiling):
        message = f"the effect needs {level} authority, and this run has no more than {ceiling}"
        return refuse(ReasonCode.ABOVE_CEILING, message, level, ceiling)
    if effect.name.endswith(UNDO) and not authority.mandate.undoes:
        return refuse(ReasonCode.NOT_DELEGATED, "a compensation is performed when an owner asks for an undo")
    return None


def holder_of(ctx: RequestContext, named: str | None) -> str:
    if named is not None and ctx.principal.role is not Role.GATEWAY:
        raise Forbidden("a gateway acts for another's run, and nothing else does")
    return named or ctx.actor


class Gate:
    """Decides one request to admit an operation."""

    def __init__(self, keys: IntentKeys, ctx: RequestContext, request: Admit) -> None:
        self.keys, self.ctx, self.request = keys, ctx, request
        # Whose run it is. The attempt is the caller's, who alone may report on it.
        self.actor = holder_of(ctx, request.holder)
        # The record that its last decision to admit would write.
        self.admitted: Record | None = None
        self.arguments = limits.document("the arguments", request.arguments, limits.ARGUMENTS_BYTES)
        self.fingerprint = ledger.call_fingerprint(
            request.effect, request.arguments, request.idempotency_key or ""
        )

    @property
    def holdable(self) -> list[str]:
        labels = [Selector(Kind.LABEL, label).key for label in self.request.authority.labels]
        return [Selector(Kind.EFFECT, name).key for name in self.request.effect.names] + labels

    def recognise(self, fingerprint: str, declared: EffectSpec) -> bool:
        """Take a stored call's fingerprint if it is this call's under another name, and say if that is news.

        Its result and its idempotency key follow from that. Either side may be the one that was renamed.
        """
        request, effect = self.request, self.request.effect
        names = {*effect.names, *(declared.names if effect.name in declared.names else ())}
        same = (
            ledger.call_fingerprint(
                replace(effect, name=name), request.arguments, request.idempotency_key or ""
            )
            for name in names
            if self.ctx.principal.granted(name, effect.target)
        )
        if fingerprint == self.fingerprint or len(names) == 1 or fingerprint not in same:
            return False
        self.fingerprint = fingerprint
        return True

    def clearance(self, snapshot: GateSnapshot, now: int) -> Clearance:
        return Clearance(self.keys, self.ctx, self.request, snapshot.conditions, now)

    def refusal(self, snapshot: GateSnapshot, clearance: Clearance) -> Decision | None:
        record, request = snapshot.operation.record if snapshot.operation else None, self.request
        if refusal := self.unauthorized(snapshot) or beyond_authority(request.authority, request.effect):
            return refusal
        if snapshot.erased:
            return self._erased_key(snapshot.erased)
        if record and (refusal := self._key(record)):
            return refusal
        if record and record.deciding.state is State.COMMITTED:
            return None
        refusal = _held(snapshot) or clearance.prohibition() or self._obstacle(snapshot)
        return refusal or clearance.suspension(snapshot.authorization.fences)

    def decide(self, snapshot: GateSnapshot, now: int) -> Plan[Admission]:
        record = snapshot.operation.record if snapshot.operation else None
        plan = self._decide(snapshot, record, now)
        if not (self.request.link and snapshot.authorization.binding):
            return plan
        asked = self.keys, self.actor, self.request, self.fingerprint
        return call_outcomes.with_link(*asked, snapshot.links, record, plan)

    def _decide(self, snapshot: GateSnapshot, record: Record | None, now: int) -> Plan[Admission]:
        clearance = self.clearance(snapshot, now)
        if snapshot.operation and record and (own := record.ticketed(self.ctx.request)):
            if own.reported or own.state in _LANDED:
                return self._used(snapshot, snapshot.operation, own, now)
            return self._resent(snapshot, own, clearance)
        attempt = self.new_attempt(len(record.attempts) + 1 if record else 1, now, **clearance.grounds())
        if refusal := self.refusal(snapshot, clearance):
            return self._refuse(snapshot, attempt, refusal, clearance)
        if snapshot.operation and record and record.deciding.state is State.COMMITTED:
            return self._replay(snapshot, snapshot.operation, attempt, now)
        if snapshot.erased and not self._erased_key(snapshot.erased):
            answer = Admission(recorded=CommittedUnrecorded("its result was erased"))
            return Plan(answer, Txn(self._authorized()))

        keys, key = self.keys, self.request.key
        self.admitted = ledger.with_attempts(
            replace(record, undoing=False, unheard=False) if record else Record(key, ()), [attempt]
        )
        txn = records.save(keys, snapshot.operation, self.admitted)
        txn.include(self._cleared(snapshot, clearance))
        self._acknowledge(txn, snapshot, attempt, now)
        # Legal, since earlier work may never have got that far, but it is also what a misspelling looks like.
        unknown = [
            named for named, found in zip(self.request.replaces, snapshot.replaced, strict=True) if not found
        ]
        if self.request.shares_names:
            unknown = []
            txn.write(*shared_names.add(keys, self.request, snapshot.same_name))
        grounds = {"policy": snapshot.conditions.policy.governing, "approval": attempt.approval}
        grounds |= {"candidate": self.request.candidate, "state": attempt.reference, "undoes": attempt.undoes}
        grounds |= {
            "checks": attempt.checks,
            "final": self.request.final,
            "would_refuse": attempt.would_refuse,
        }
        notes = {name: value for name, value in (*grounds.items(), ("replaces_nothing", unknown)) if value}
        txn.write(
            Put(keys.values, records.arguments_field(key, attempt), self.arguments),
            *plain_receipts.save_sentence(keys, self.request, self.fingerprint),
            *fences.use(keys, attempt.scope),
            self._event(
                EventKind.ADMITTED, attempt, now, attempt=attempt.number, arguments=self.fingerprint, **notes
            ),
        )
        txn.measure(measures.ADMITTED.of())
        return Plan(self.admission(attempt), txn)

    def unauthorized(self, snapshot: GateSnapshot) -> Decision | None:
        return run_rules.judge(self.actor, self.request.authority, snapshot.authorization)

    def _cleared(self, snapshot: GateSnapshot, clearance: Clearance) -> Txn:
        """Guards for all that an admission relies on."""
        txn = Txn(
            [*self._authorized(), *groups.not_held(self.keys, self.holdable), *self._no_obstacle(snapshot)]
        )
        txn.include(clearance.admitted())
        return txn

    def _obstacle(self, snapshot: GateSnapshot) -> Decision | None:
        return budget_rules.shortfall(snapshot.balances) or self._predecessors(snapshot)

    def _key(self, record: Record) -> Decision | None:
        attempt, key = record.deciding, record.key
        secrets = {attempt.secrets, self.request.secrets} - {"", ERASED}
        state, same = attempt.state, attempt.fingerprint == self.fingerprint and len(secrets) < 2
        if attempt.failed:
            # Another attempt would hide from the receipt what this one may have done.
            message = f"{key!r} failed, and may have changed something first; a new call needs a new key"
            return refuse(ReasonCode.KEY_FAILED, message, keys=(key,))
        if state is State.COMPENSATED or record.to_be_undone:
            since = (
                "was then undone" if state is State.COMPENSATED else "an owner has asked for it to be undone"
            )
            return refuse(ReasonCode.KEY_COMPENSATED, f"{key!r} committed and {since}", keys=(key,))
        if state is State.COMMITTED and same:
            return None
        may_repeat = state is State.NOT_FOUND and same and attempt.effect.idempotent
        if attempt.unresolved and not may_repeat:
            return predecessors.unresolved(
                ReasonCode.OPERATION_UNRESOLVED if same else ReasonCode.PREDECESSOR_UNRESOLVED, [record]
            )
        if state is not State.NOT_COMMITTED and not same:
            message = f"{key!r} was used with another effect or other arguments, and is {state}"
            return refuse(
                ReasonCode.KEY_CONFLICT, message, self.fingerprint, attempt.fingerprint, keys=(key,)
            )
        if len(record.attempts) >= limits.ATTEMPTS:
            return refuse(
                ReasonCode.TOO_MANY_ATTEMPTS, f"{key!r} has had {limits.ATTEMPTS} attempts", keys=(key,)
            )
        return None

    def _erased_key(self, record: Record) -> Decision | None:
        """None if this call committed. It is not tried again: the target would get a new idempotency key."""
        if (refusal := self._key(record)) or record.deciding.state is State.COMMITTED:
            return refusal
        message = f"{record.key!r} may have taken effect before the conversation was erased"
        return refuse(
            ReasonCode.OPERATION_UNRESOLVED, message, keys=(record.key,), action=NextAction.ASK_A_PERSON
        )

    def _predecessors(self, snapshot: GateSnapshot) -> Decision | None:
        flagged = [stored.record for _, stored in snapshot.predecessors]
        named = predecessors.named(self.request, snapshot.replaced, snapshot.same_name)
        unflagged = [stored.record for _, stored in snapshot.unflagged]
        waiting = [record for record in flagged + unflagged if record.unresolved()]
        if snapshot.operation and snapshot.operation.record.unresolved():
            # Repeating what was not found adds no new outcome, and two such must not block each other.
            waiting = [record for record in waiting if record.deciding.state is not State.NOT_FOUND]
        if waiting := waiting + [record for record in named if record.unresolved()]:
            return predecessors.unresolved(ReasonCode.PREDECESSOR_UNRESOLVED, waiting)
        if refusal := predecessors.unacknowledged(self.request, flagged, named):
            return refusal
        if VIEW in (len(snapshot.predecessors), len(snapshot.unswept), len(snapshot.unflagged)):
            return refuse(
                ReasonCode.PREDECESSOR_UNRESOLVED, "the reconciler is behind with this intent's changes"
            )
        return None

    def _no_obstacle(self, snapshot: GateSnapshot) -> list[Guard]:
        keys, request, mandate = self.keys, self.request, self.request.authority.mandate
        found = [*snapshot.predecessors, *snapshot.unflagged]
        seen = [member for member, _ in found]
        return [
            *budgets.affords(keys, mandate.accounts, pot_for(mandate.speculative)),
            Empty(keys.index, ALL_UNSWEPT, snapshot.unswept),
            *(Empty(keys.index, span, seen) for span in unflagged_spans(request.scope, snapshot.unswept)),
            *(
                Empty(keys.index, span, seen)
                for span in index.overlapping(records.PREDECESSOR, request.scope)
            ),
            *(records.unchanged(keys, stored.record.key, stored) for _, stored in found),
            *(
                records.unchanged(keys, *pair)
                for pair in zip(request.replaces, snapshot.replaced, strict=True)
            ),
            *(shared_names.none_but(keys, request, snapshot.same_name) if request.shares_names else ()),
        ]

    def _acknowledge(self, txn: Txn, snapshot: GateSnapshot, where: Attempt, now: int) -> None:
        for stored in {stored.record.key: stored for _, stored in snapshot.predecessors}.values():
            if stored.record.key in self.request.after:
                self._acknowledge_one(txn, stored, where, now)

    def _acknowledge_one(self, txn: Txn, stored: Stored[Record], where: Attempt, now: int) -> Record:
        # Work in a narrower scope speaks only for itself, so its siblings are still told.
        record, late = stored.record, stored.record.unacknowledged()
        if late and all(scopes.covers(self.request.scope, attempt.scope) for attempt in late):
            saved = records.save(self.keys, stored, record := replace(record, acknowledged=True))
            txn.require(*saved.guards)
            event = self._event(EventKind.ACKNOWLEDGED, where, now, predecessor=stored.record.key)
            txn.write(*saved.writes, event)
        return record

    def _refuse(
        self, snapshot: GateSnapshot, where: Attempt, refusal: Decision, clearance: Clearance
    ) -> Plan[Admission]:
        answer, now = Admission(refusal=refusal), clearance.now
        if refusal.reason_code == ReasonCode.INTENT_MISSING:
            return Plan(answer)
        # Guarded, or "no impact" could be said of a request whose other copy has just been admitted.
        txn = Txn([records.unchanged(self.keys, self.request.key, snapshot.operation)])
        if refusal.reason_code == ReasonCode.PREDECESSOR_COMMITTED:
            # Kept even so, which lets a caller work through more than one request can name.
            txn.require(*self._authorized())
            self._acknowledge(txn, snapshot, where, now)
        if refusal.reason_code == ReasonCode.KEY_COMPENSATED and snapshot.operation:
            txn.write(*self._heard(snapshot.operation, snapshot.operation.record))
        txn.write(self._event(EventKind.REFUSED, where, now, **refusal.details()))
        txn.measure(*_readings(refusal))
        if refusal.revocation and not snapshot.operation:
            txn.write(*plain_receipts.save_stopped(self.keys, self.request))
        if (left := self._left_by(refusal, clearance)).writes:
            txn.write(*plain_receipts.save_asked_sentence(self.keys, self.request))
            txn.include(left)
            txn.require(*self._authorized())
        return Plan(answer, txn, remember=True)

    def _left_by(self, refusal: Decision, clearance: Clearance) -> Txn:
        return clearance.refused(refusal, self.request.authority.epoch)

    def _replay(
        self, snapshot: GateSnapshot, stored: Stored[Record], where: Attempt, now: int
    ) -> Plan[Admission]:
        txn = Txn([*self._authorized(), records.unchanged(self.keys, self.request.key, stored)])
        # Whoever is handed the result knows that it committed.
        known = stored.record
        if all(late.fingerprint == self.fingerprint for late in known.unacknowledged()):
            known = self._acknowledge_one(txn, stored, where, now)
        txn.write(*self._heard(stored, known))
        txn.write(self._event(EventKind.REPLAYED, where, now))
        if not snapshot.result:
            return Plan(Admission(recorded=CommittedUnrecorded(stored.record.deciding.detail)), txn)
        result, exact = encoding.split(snapshot.result[0])
        return Plan(Admission(recorded=Committed(result), exact=exact), txn)

    def _heard(self, stored: Stored[Record], record: Record) -> list[Write]:
        """The caller is being told how it ended, so a like call after this one is a new operation."""
        return (
            records.save(self.keys, stored, replace(record, unheard=False)).writes if record.unheard else []
        )

    def _resent(self, snapshot: GateSnapshot, own: Attempt, clearance: Clearance) -> Plan[Admission]:
        """The first answer was lost, so the effect has not started. Fences and policy get another say."""
        now, refusal = clearance.now, self._refusal_of_resend(snapshot, clearance)
        if not refusal and (own.state is not State.IN_FLIGHT or now >= own.deadline):
            refusal = refuse(ReasonCode.ADMISSION_LAPSED, "the admission lapsed before its answer arrived")
        if not refusal:
            return Plan(self.admission(own))
        return Plan(Admission(own.number, refusal=refusal), self._again(own, refusal, now), remember=True)

    def _refusal_of_resend(self, snapshot: GateSnapshot, clearance: Clearance) -> Decision | None:
        refusal = self.unauthorized(snapshot) or _held(snapshot) or clearance.prohibition()
        return refusal or clearance.suspension(snapshot.authorization.fences)

    def _used(
        self, snapshot: GateSnapshot, stored: Stored[Record], own: Attempt, now: int
    ) -> Plan[Admission]:
        """A resend whose first answer did arrive. It is never admitted, and has nothing to withdraw."""
        refusal = self.unauthorized(snapshot) or self._key(stored.record)
        if not refusal and stored.record.deciding.state is State.COMMITTED:
            return self._replay(snapshot, stored, own, now)
        refusal = refusal or refuse(ReasonCode.ADMISSION_LAPSED, "this admission has been reported on")
        return Plan(Admission(refusal=refusal), self._again(own, refusal, now))

    def _again(self, own: Attempt, refusal: Decision, now: int) -> Txn:
        txn = Txn(writes=[self._event(EventKind.REFUSED, own, now, resent=True, **refusal.details())])
        txn.measure(*_readings(refusal))
        return txn

    def _authorized(self) -> list[Guard]:
        return runs.still_authorized(self.keys, self.actor, self.request.authority, self.request.scope)

    def admission(self, attempt: Attempt) -> Admission:
        key = ledger.idempotency_key(self.keys.tenant, self.keys.id, self.request.key, attempt)
        return Admission(attempt.number, key)

    def new_attempt(self, number: int, now: int, **grounds: Any) -> Attempt:
        request, authority = self.request, self.request.authority
        attempt = Attempt(
            number=number,
            ticket=self.ctx.request,
            run=authority.run,
            actor=self.ctx.actor,
            version=authority.version,
            epoch=authority.epoch,
            scope=request.scope,
            effect=request.effect,
            fingerprint=self.fingerprint,
            admitted_at=now,
            chosen_idempotency_key=request.idempotency_key,
            secrets=request.secrets,
            former_stems=request.former_stems,
            task=authority.mandate.task,
            cleanup=authority.mandate.cleanup,
            undoes=authority.mandate.undoes,
            **grounds,
        )
        return replace(attempt, look_at=attempt.deadline + REPORT_GRACE)

    def _event(self, kind: EventKind, where: Attempt, now: int, /, **details: Any) -> Append:
        request = self.request
        details = (
            run_rules.named(request.authority) | {"key": request.key, "effect": request.effect.name} | details
        )
        details |= {"holder": request.holder} if request.holder else {}
        details |= {"target": request.effect.target} | ({"cleanup": True} if where.cleanup else {})
        return history.append(self.keys, self.ctx, now, kind, where, **details)


def _readings(refusal: Decision) -> list[measures.Reading]:
    stale = refusal.revocation or refusal.reason_code in (ReasonCode.LEASE_LOST, ReasonCode.RUN_ENDED)
    return [measures.REFUSED.of(1, refusal.reason_code), *([measures.STALE.of()] if stale else [])]


def _held(snapshot: GateSnapshot) -> Decision | None:
    for fence in snapshot.holds:
        if fence and fence.paused and fence.pause:
            return refuse(
                ReasonCode.HELD, f"{fence.selector} was {fence.pause.describe()}", current=str(fence.selector)
            )
    return None
