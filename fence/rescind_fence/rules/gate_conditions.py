"""The gate's further conditions: policy, competence, constraints, candidate, state, approval and holds."""

from datetime import timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, limits, scopes, timestamps
from rescind_fence.model import call_keys
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.inbox import Approval, RequestState
from rescind_fence.model.intents import Version
from rescind_fence.model.notes import Constraint, Resource
from rescind_fence.model.operations import Admit
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.policy import rulebook
from rescind_fence.policy.rulebook import Rulebook, Ruling
from rescind_fence.records import artifacts, effect_holds, fences, history, inbox, inbox_waits, intent_marks
from rescind_fence.records import policy as policy_records
from rescind_fence.rules import inbox as inbox_rules
from rescind_fence.rules import notes
from rescind_fence.transactions import IntentKeys, RequestContext, Stored, Txn

_APPROVAL = ReasonCode.APPROVAL_REQUIRED


class EffectivePolicy(Struct, frozen=True):
    """The policy over one version of an intent. It seldom changes, so a replica may assume it."""

    in_force: policy_records.InForce = policy_records.InForce()
    # None while the tenant has no policy.
    version: Version | None = None
    rules: Rulebook = Rulebook()
    # Competence is never exempt, so it is the latest policy's.
    latest: Rulebook = Rulebook()

    @property
    def governing(self) -> int:
        return self.in_force.governing(self.version) if self.version else 0


class CandidateCheck(Struct, frozen=True):
    view: artifacts.View
    # Why it cannot be committed; and why a check that policy asks for does not stand.
    fault: str
    unverified: str


class Conditions(Struct, frozen=True):
    """What a clearance is decided on. The defaults are those of a plain admission."""

    policy: EffectivePolicy = EffectivePolicy()
    holds: effect_holds.EffectHolds = ()
    approval: Stored[Approval] | None = None
    resource: Stored[Resource] | None = None
    candidate: CandidateCheck | None = None
    # A digest of the secrets of the call that the approval was asked for.
    approval_secrets: str = ""


def call_digest(request: Admit) -> str:
    """What an approval is found by. An undo that is asked for again has a new run id, and so a new request.

    Answers show it, so secrets are compared apart: guesses at one could be tested on a digest.
    """
    held, effect = request.authority, request.effect
    where = request.scope, held.version, held.run if held.mandate.undoes else None
    if stem := call_keys.stem_of(request.key):
        # Like tool calls have keys of their own, and share a request. The stem stands for their arguments.
        call = stem, held.mandate.task, request.without_generated
        return limits.digest(call, effect.name, effect.target, request.idempotency_key, where)
    arguments = request.without_generated or encoding.visible_arguments(request.arguments)
    return limits.digest(request.key, effect.name, effect.target, arguments, request.idempotency_key, where)


def call_digests(request: Admit) -> list[str]:
    """Its own, and then those under former names, so that a rename neither asks twice nor forgets a no."""
    former = request.effect.former_names
    keys = [call_keys.key(stem) for stem in request.former_stems] or [request.key] * len(former)
    earlier = (
        replace(request, key=key, effect=replace(request.effect, name=name))
        for name, key in zip(former, keys, strict=False)
    )
    return [call_digest(request), *map(call_digest, earlier)]


def rulings(policy: EffectivePolicy, ctx: RequestContext, request: Admit) -> tuple[Ruling, Decision | None]:
    """The policy's answer, and competence's."""
    if policy.version is None:
        return rulebook.default_ruling(request.effect.authority), None
    bound = request.state is not None and (request.state.found is not None or bool(request.state.unreadable))
    facts = rulebook.facts(
        request.effect, request.arguments, request.scope, request.authority.intent, policy.version, bound
    )
    unfit = rulebook.uncertified(policy.latest, facts, _worker_class(ctx, request))
    return rulebook.rule(policy.rules, facts), unfit


def _worker_class(ctx: RequestContext, request: Admit) -> str | None:
    """That of whoever decided on the call: the run's holder, or the process that performs a clean-up."""
    return ctx.principal.worker_class if request.authority.mandate.cleanup else request.authority.worker_class


class Clearance:
    """Checks one request against its conditions, and builds the guards and writes that follow."""

    def __init__(
        self, keys: IntentKeys, ctx: RequestContext, request: Admit, conditions: Conditions, now: int
    ) -> None:
        self.keys, self.ctx, self.request = keys, ctx, request
        self.conditions, self.now = conditions, now
        self.ruling, self._unfit = rulings(conditions.policy, ctx, request)
        self.needs_approval = bool(self.ruling.approval) or request.hold is not None
        # Clean-up and undo have no candidate to verify, and must not wait on the work that they follow.
        self._is_cleanup = request.authority.mandate.cleanup

    def prohibition(self) -> Decision | None:
        """A refusal that no approval would lift."""
        return (
            self._denied()
            or self._uncertified()
            or self._withheld()
            or self._stale_state()
            or self._unproven()
        )

    def suspension(self, path: list[fences.Fence]) -> Decision | None:
        """A refusal that waits for a person. It comes last, so nobody is asked about a doomed call."""
        return self._unapproved() or self._held(path)

    def admitted(self) -> Txn:
        keys, request, conditions = self.keys, self.request, self.conditions
        txn = self._observation()
        txn.require(
            policy_records.still(keys, conditions.policy.in_force),
            *effect_holds.none_but(keys, request.scope, conditions.holds),
        )
        if conditions.candidate:
            txn.require(*artifacts.as_seen(keys, conditions.candidate.view))
        if self.needs_approval and conditions.approval:
            txn.require(*inbox.in_date(keys, conditions.approval))
            if call_keys.stem_of(request.key) and not conditions.approval.record.used:
                used = replace(conditions.approval.record, key=request.key, used=True)
                txn.include(inbox.save(keys, conditions.approval, used, self.now))
        if conditions.policy.version and not self._is_cleanup:
            txn.write(*intent_marks.set_denial(keys, None))
        if request.final:
            txn.write(intent_marks.set_final(keys, request.authority.version, request.key))
        return txn

    def refused(self, refusal: Decision, epoch: int) -> Txn:
        """What a refusal leaves behind: a request for approval, the status's reason, or a new state."""
        keys, authority, policy = self.keys, self.request.authority, self.conditions.policy
        if refusal.reason_code == ReasonCode.STALE_STATE_REFERENCE:
            return self._observation()
        if inbox_waits.policy_in(refusal.awaits or "") and not self._is_cleanup:
            denial = intent_marks.Denial(authority.version, policy.in_force.latest, refusal.message)
            return Txn(writes=intent_marks.set_denial(keys, denial))
        if refusal.reason_code != _APPROVAL or self._current_approval():
            return Txn()
        txn = inbox_rules.request_approval(
            keys, self.ctx, self._request(), self.conditions.approval, epoch, self.now
        )
        txn.require(policy_records.still(keys, policy.in_force))
        if self.request.secrets != self.conditions.approval_secrets:
            txn.write(inbox.save_secrets(keys, call_digest(self.request), self.request.secrets))
        return txn

    def grounds(self) -> dict[str, Any]:
        """What the attempt remembers of its clearance."""
        state, approval = self.request.state, self.conditions.approval
        return {
            "reference": state.expected.reference if state else None,
            "state_bound": bool(state and state.found),
            "approval": approval.record.id if approval and self.needs_approval else "",
            "checks": () if self._is_cleanup else self.ruling.checks,
            "worker_class": _worker_class(self.ctx, self.request),
        }

    def _denied(self) -> Decision | None:
        if not self.ruling.denial:
            return None
        policy = self.conditions.policy
        message = f"{self.request.effect.name!r} under policy {policy.governing}: {self.ruling.denial}"
        awaits = inbox_waits.for_policy(policy.in_force.latest)
        return refuse(ReasonCode.BLOCKED_BY_POLICY, message, current=policy.governing, awaits=awaits)

    def _uncertified(self) -> Decision | None:
        if self._unfit is None or self._unfit.reason_code == ReasonCode.NOT_CERTIFIED:
            return self._unfit
        return replace(self._unfit, awaits=inbox_waits.for_policy(self.conditions.policy.in_force.latest))

    def _withheld(self) -> Decision | None:
        effect, now = self.request.effect.name, timestamps.to_date(self.now)
        names = set(self.request.effect.names)
        for _, hold in self.conditions.holds:
            if isinstance(hold, Constraint) and names.intersection(hold.withholds) and hold.in_force(now):
                message = f"{hold.actor!r} has withheld {effect!r}: {limits.clip(hold.text)}"
                return refuse(ReasonCode.WITHHELD, message, current=hold.id)
        return None

    def _stale_state(self) -> Decision | None:
        if (state := self.request.state) is None:
            return None
        expected, found = state.expected, state.found
        if state.unreadable:
            return refuse(
                ReasonCode.STATE_UNREADABLE, f"{expected.resource!r} could not be read: {state.unreadable}"
            )
        if found is None or found == expected:
            return None
        message = (
            f"{found.resource!r} is at {found.reference!r}, and this was reasoned on {expected.reference!r}"
        )
        if found.resource != expected.resource:
            message += f" of {expected.resource!r}"
        return refuse(
            ReasonCode.STALE_STATE_REFERENCE, f"{message}. Read it again", expected.reference, found.reference
        )

    def _unproven(self) -> Decision | None:
        candidate, checks = self.conditions.candidate, self.ruling.checks
        if candidate and candidate.fault:
            return refuse(ReasonCode.CANDIDATE_INVALID, candidate.fault, self.request.candidate)
        if self._is_cleanup or not checks or (candidate and not candidate.unverified):
            return None
        lack = candidate.unverified if candidate else "there is no candidate; pass one with `candidate=`"
        return refuse(
            ReasonCode.VERIFICATION_REQUIRED, f"policy requires verification, and {lack}", ", ".join(checks)
        )

    def _unapproved(self) -> Decision | None:
        if not self.needs_approval:
            return None
        found = self._current_approval() or self._request()
        if found.state is RequestState.REJECTED:
            why = f" ({found.note!r})" if found.note else ""
            return refuse(
                ReasonCode.APPROVAL_REJECTED,
                f"{found.decided_by!r} rejected {found.key!r}{why}",
                current=found.id,
            )
        if found.state is RequestState.APPROVED:
            shown = encoding.visible_arguments(self.request.arguments)
            if limits.canonical(shown) == limits.canonical(found.arguments):
                return None
            message = f"request {found.id} was approved with other generated values; call it with those"
            return refuse(_APPROVAL, message, current=found.id)
        return refuse(_APPROVAL, f"{found.text}; request {found.id} waits for a reviewer", awaits=found.id)

    def _held(self, path: list[fences.Fence]) -> Decision | None:
        for _, hold in self.conditions.holds:
            if isinstance(hold, Approval) and not self._is_cleanup:
                # Any other reason for it to be void is left to the reconciler, which is the safe side.
                above = [fence for fence in path if scopes.covers(fence.scope, hold.scope)]
                if fences.fate(above, hold.version) is None:
                    message = (
                        f"the work is held until {hold.key!r} is approved or rejected (request {hold.id})"
                    )
                    return refuse(ReasonCode.HELD_FOR_APPROVAL, message, keys=(hold.key,), awaits=hold.id)
        if len(self.conditions.holds) == effect_holds.VIEW:
            return refuse(
                ReasonCode.HELD,
                f"{effect_holds.VIEW} holds and constraints apply here; lift those that have expired",
            )
        return None

    def _current_approval(self) -> Approval | None:
        """The latest request for this call, unless it is spent, is out of date or holds too little."""
        if self.conditions.approval is None or self.conditions.approval_secrets != self.request.secrets:
            return None
        found = self.conditions.approval.record
        if found.policy != self.conditions.policy.governing or found.state is RequestState.VOID:
            return None
        spent = found.used and found.key != self.request.key
        if found.state is not RequestState.REJECTED and (spent or found.target_state != self._target_state()):
            return None
        if found.state is RequestState.APPROVED and found.expires and found.decided_at:
            # A request that came from an earlier policy may allow longer than this one does.
            until = min(found.expires, found.decided_at + timedelta(seconds=self.ruling.lasts))
            return found if self.now < timestamps.from_date(until) else None
        return None if found.state is RequestState.OPEN and self._hold() != found.hold else found

    def _target_state(self) -> StateRef | None:
        state = self.request.state
        return state.found if state and state.binds_approval else None

    def _hold(self) -> str | None:
        """A new request never holds less than the open one that it replaces."""
        stored = self.conditions.approval
        held = stored.record.hold if stored and stored.record.state is RequestState.OPEN else None
        return min((hold for hold in (held, self.request.hold) if hold is not None), key=len, default=None)

    def _request(self) -> Approval:
        request, why = self.request, self.ruling.approval or "its run asked for an approval"
        arguments = encoding.visible_arguments(request.arguments)
        if omitted := [".".join(map(str, path)) or "all" for path in encoding.omissions(arguments)]:
            why += f"; the arguments are not shown in full ({limits.clip(', '.join(omitted))})"
        if state := self._target_state():
            why += f"; its target is at {state.reference!r}"
            before = self.conditions.approval.record if self.conditions.approval else None
            if before and not before.used and before.target_state not in (None, state):
                why += f", and has changed since request {before.id}, which no longer counts"
        asked = inbox_rules.asked(self.ctx, request.authority, request.scope, why, self.now)
        asked["asked_by"] = request.holder or asked["asked_by"]
        return Approval(
            **asked,
            key=request.key,
            effect=request.effect.name,
            target=request.effect.target,
            level=request.effect.authority,
            arguments=arguments,
            digest=call_digest(request),
            candidate=request.candidate,
            policy=self.conditions.policy.governing,
            lasts=self.ruling.lasts,
            hold=self._hold(),
            aftermath=self._is_cleanup,
            target_state=state,
            former_names=request.effect.former_names,
        )

    def _observation(self) -> Txn:
        if (state := self.request.state) is None or state.found is None:
            return Txn()
        authority, stored = self.request.authority, self.conditions.resource
        author = notes.Authorship(
            self.ctx, history.Where(authority.version, authority.epoch, self.request.scope), self.now
        )
        return notes.record(
            self.keys, author, stored, notes.observed(author, stored.record if stored else None, state.found)
        )
