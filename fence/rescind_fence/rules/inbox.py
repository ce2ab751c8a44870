"""Whether an inbox request is still valid, and what raising or deciding one writes."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from rescind_fence import limits, timestamps
from rescind_fence.errors import Invalid
from rescind_fence.model import differences
from rescind_fence.model import inbox as model
from rescind_fence.model.differences import Guidance
from rescind_fence.model.groups import GroupFence, Kind, Selector
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import SUSPENSIONS, Relation, Remainder, StopKind, Version
from rescind_fence.model.operations import State
from rescind_fence.model.patches import Patch
from rescind_fence.model.runs import Authority
from rescind_fence.records import fences, groups, history, intents, ledger
from rescind_fence.records import inbox as records
from rescind_fence.transactions import IntentKeys, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Write

M = TypeVar("M", bound=model.InboxRequest)
Decide = model.DecideApproval | model.DecideProposal | model.AnswerQuestion
# After these a key admits no further attempt, so a rejection has nothing left to prevent.
_LANDED = (State.COMMITTED, State.PARTIAL, State.COMPENSATED)
_CHANGES_BYTES = 128 * limits.KIB


def new_id(*unique: object) -> str:
    return limits.digest(*unique)[:12]


def as_it_stands(item: M, snapshot: records.InboxSnapshot, now: int) -> M:
    """True from the instant of a change, whether or not the reconciler has written it down."""
    if item.state not in (model.RequestState.OPEN, model.RequestState.APPROVED):
        return item
    if why := _overtaken(item, snapshot) or _policy_changed(item, snapshot):
        return replace(item, state=model.RequestState.VOID, note=why)
    if item.expires and timestamps.from_date(item.expires) <= now:
        return replace(item, state=model.RequestState.EXPIRED)
    return item


def with_operation(item: M, stored: Stored[ledger.Record] | None) -> M:
    """Attempts at the same key may have been admitted under other approvals, which are not this one's."""
    own = [attempt for attempt in stored.record.attempts if attempt.approval == item.id] if stored else []
    if not (own and isinstance(item, model.Approval)):
        return item
    return replace(item, operation=ledger.entry(item.key, ledger.deciding(own)))


def holdable(item: model.InboxRequest) -> list[str]:
    """The keys of the holds that would keep an approved operation out."""
    names = (item.effect, *item.former_names) if isinstance(item, model.Approval) else ()
    return [Selector(Kind.EFFECT, name).key for name in names]


def with_context(
    keys: IntentKeys, item: M, state: intents.State, version: Version, held: Sequence[GroupFence | None]
) -> M:
    """`state` is as seen from the request's scope, and `version` is the request's own."""
    assert state.head is not None
    latest, erased_at = state.head.current, intents.view(keys, state.head, [], version).erased_at
    proposing = isinstance(item, model.Proposal)
    if erased_at:
        # Earlier versions are rewritten after the latest, and may not have been yet.
        version = latest
    other = version if proposing else latest
    if isinstance(item, model.Proposal) and item.patch and not erased_at:
        other = item.patch.on(version).applied_to(version)
    changes = differences.between(version, other).changes
    shown = tuple(limits.fit(changes, _CHANGES_BYTES))
    holds = [fence.hold for fence in state.fences if fence.hold] + groups.pauses(state.groups)
    exempt = isinstance(item, model.Approval) and item.aftermath
    context = model.InboxContext(
        version.objective,
        latest.version,
        proposed=shown if proposing else (),
        amended=() if proposing else shown,
        omitted=len(changes) - len(shown),
        pauses=tuple(hold for hold in holds if hold.kind in SUSPENSIONS and not exempt),
        last_revocation=state.head.last_revocation,
        observe_only=version.observe_only,
        erased_at=erased_at,
        effect_holds=tuple(fence for fence in held if fence and fence.paused),
    )
    return replace(item, context=context)


def question_id(request: model.Ask) -> str:
    asker = request.authority.mandate.task, request.scope, request.authority.version
    return new_id(asker, request.key, request.text, request.options)


def question(ctx: RequestContext, request: model.Ask, now: int) -> model.Question:
    fields = asked(ctx, request.authority, request.scope, request.text, now)
    fields["id"] = question_id(request)
    return model.Question(
        **fields,
        expires=timestamps.to_date(now + timestamps.from_seconds(request.seconds)),
        options=request.options,
    )


def asked(ctx: RequestContext, authority: Authority, scope: str, text: str, now: int) -> dict[str, Any]:
    """The fields that say who raised a request, for one that a run did."""
    where = {"intent": authority.intent, "version": authority.version, "scope": scope}
    who = {"asked_by": ctx.actor, "task": authority.mandate.task or None}
    return {"id": new_id(ctx.request), "at": timestamps.to_date(now), "text": text, **where, **who}


def proposal(
    fields: dict[str, Any],
    latest: Version,
    patch: Patch | None,
    stop: StopKind | None,
    remainder: Remainder | None = None,
) -> model.Proposal:
    """It is about the latest version, which a run beside an amended scope may not be under."""
    relation = Relation.CANCELLED if stop is StopKind.CANCELLED else None
    if patch:
        relation = differences.between(latest, patch.on(latest).applied_to(latest)).relation
    guidance = (
        differences.GUIDANCE[relation] if relation else Guidance.STOP if stop else Guidance.HUMAN_REQUIRED
    )
    fields = {**fields, "version": latest.version}
    return model.Proposal(
        **fields, patch=patch, stop=stop, remainder=remainder, relation=relation, guidance=guidance
    )


def file(keys: IntentKeys, ctx: RequestContext, made: model.InboxRequest, epoch: int, now: int) -> Txn:
    txn = records.save(keys, None, made, now)
    txn.write(event(keys, ctx, now, EventKind.ASKED, made, epoch))
    return txn


def request_approval(
    keys: IntentKeys,
    ctx: RequestContext,
    made: model.Approval,
    before: Stored[model.Approval] | None,
    epoch: int,
    now: int,
) -> Txn:
    """It takes the place of any earlier request for the very same call, and of no other."""
    txn = records.make_latest(keys, made, before.record if before else None)
    if before and _is_voided_by(made, before.record):
        replaced = replace(before.record, state=model.RequestState.VOID, note=f"{made.id} has replaced it")
        txn.include(close(keys, ctx, before, replaced, EventKind.LAPSED, epoch, now))
    elif before:
        txn.require(records.unchanged(keys, before.record.id, before))
    txn.include(file(keys, ctx, made, epoch, now))
    return txn


def _is_voided_by(made: model.Approval, before: model.Approval) -> bool:
    outdated = before.target_state != made.target_state and not before.used
    return before.state is model.RequestState.OPEN or (
        before.state is model.RequestState.APPROVED and outdated
    )


def lapse(
    keys: IntentKeys, ctx: RequestContext, stored: Stored[Any], snapshot: records.InboxSnapshot, now: int
) -> Txn | None:
    """Write down that an open request is no longer valid."""
    before, after, epoch = stored.record, as_it_stands(stored.record, snapshot, now), snapshot.head.epoch
    if after == before or before.state is not model.RequestState.OPEN:
        return None
    if isinstance(before, model.Approval) and before.hold is not None and not _overtaken(before, snapshot):
        # A new policy is no decision, so the hold passes to a request under that policy.
        again = replace(
            before, id=new_id(before.id), at=timestamps.to_date(now), policy=snapshot.policy.floor
        )
        return request_approval(keys, ctx, again, stored, epoch, now)
    return close(keys, ctx, stored, after, EventKind.LAPSED, epoch, now)


def decidable(item: model.InboxRequest, request: Decide) -> bool:
    # A reviewer who takes back a yes must not be ignored.
    withdrawn = (
        item.state is model.RequestState.APPROVED
        and isinstance(request, model.DecideApproval)
        and not request.yes
        and not (isinstance(item, model.Approval) and item.operation and item.operation.state in _LANDED)
    )
    return item.state is model.RequestState.OPEN or withdrawn


def decided(ctx: RequestContext, item: model.InboxRequest, request: Decide, now: int) -> model.InboxRequest:
    made = replace(item, decided_by=ctx.actor, decided_at=timestamps.to_date(now), note=request.note)
    if isinstance(made, model.Question) and isinstance(request, model.AnswerQuestion):
        if made.options and request.answer not in made.options:
            raise Invalid(f"the answer must be one of {', '.join(map(repr, made.options))}")
        return replace(made, state=model.RequestState.ANSWERED, answer=request.answer)
    if isinstance(made, model.Approval) and isinstance(request, model.DecideApproval):
        if not request.yes:
            return replace(made, state=model.RequestState.REJECTED, approved_by=item.decided_by)
        lasts = timestamps.from_seconds(min(request.seconds or made.lasts, made.lasts))
        return replace(made, state=model.RequestState.APPROVED, expires=timestamps.to_date(now + lasts))
    if isinstance(made, model.Proposal) and isinstance(request, model.DecideProposal):
        if request.yes and not (made.patch or made.stop):
            raise Invalid("this proposal was not understood, so there is nothing to accept; amend the intent")
        return replace(
            made, state=model.RequestState.ACCEPTED if request.yes else model.RequestState.DECLINED
        )
    verbs = {
        model.Approval: "approve or reject",
        model.Question: "answer",
        model.Proposal: "accept or decline",
    }
    raise Invalid(f"{item.id} is of the kind {kind(item)}: {verbs[type(item)]} it")


def close(
    keys: IntentKeys,
    ctx: RequestContext,
    stored: Stored[Any],
    after: model.InboxRequest,
    how: EventKind,
    epoch: int,
    now: int,
) -> Txn:
    txn = records.save(keys, stored, after, now)
    txn.write(event(keys, ctx, now, how, after, epoch))
    return txn


def event(
    keys: IntentKeys,
    ctx: RequestContext,
    now: int,
    how: EventKind,
    item: model.InboxRequest,
    epoch: int,
    **more: Any,
) -> Write:
    details: dict[str, Any] = {"request": item.id, "about": kind(item), "state": item.state}
    if isinstance(item, model.Approval):
        bound = {"key": item.key, "effect": item.effect, "target": item.target, "arguments": item.digest}
        details |= bound | {"policy": item.policy} | ({} if item.hold is None else {"hold": item.hold})
    if item.expires:
        details["expires"] = item.expires
    where = history.Where(item.version, epoch, item.scope)
    reason = item.text if how is EventKind.ASKED else item.note
    return history.append(keys, ctx, now, how, where, reason, **details | more)


def kind(item: model.InboxRequest) -> str:
    return type(item).__name__.lower()


def _overtaken(item: model.InboxRequest, snapshot: records.InboxSnapshot) -> str:
    if isinstance(item, model.Approval) and item.aftermath:
        return ""
    latest = snapshot.head.current.version
    if fences.fate(snapshot.path, item.version) or (
        isinstance(item, model.Proposal) and latest != item.version
    ):
        how = "has ended" if fences.ended(snapshot.path) else f"is now at version {latest}"
        return f"it was about version {item.version}, and the work {how}"
    return ""


def _policy_changed(item: model.InboxRequest, snapshot: records.InboxSnapshot) -> str:
    if isinstance(item, model.Approval) and snapshot.policy.floor > item.policy:
        return f"policy {snapshot.policy.floor} has come into force since it was asked for"
    return ""
