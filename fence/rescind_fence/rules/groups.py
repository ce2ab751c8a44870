"""Changing a group's fence, turning a group's stop into each member's own, and accounting for a member."""

from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.errors import Conflict
from rescind_fence.model.groups import Action, ChangeGroup, GroupEvent, GroupFence
from rescind_fence.model.history import Source
from rescind_fence.model.intents import ENDINGS, REVOKING_EVENTS, WITHDRAWALS, Change, Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.model.receipts import MemberOutcome
from rescind_fence.model.tokens import Principal
from rescind_fence.records import groups as records
from rescind_fence.records import intents, recovery
from rescind_fence.records.fences import Fence
from rescind_fence.records.ledger import FOR_A_PERSON, UNSETTLED, Bucket
from rescind_fence.records.receipts import Tally
from rescind_fence.records.runs import RunState
from rescind_fence.requests import Role
from rescind_fence.rules import intents as intent_rules
from rescind_fence.rules import receipts
from rescind_fence.rules.intent_edit import Edit, source_of
from rescind_fence.transactions import IntentKeys, PartitionKeys, Plan, RequestContext, Txn

# When the reconciler takes over the copying, in case the replica that began it has died.
_COPY_WITHIN = 1_000
_LIVE = RunState.RUNNING, RunState.BLOCKED


def change(
    home: PartitionKeys,
    ctx: RequestContext,
    request: ChangeGroup,
    found: tuple[GroupFence | None, int],
    now: int,
) -> Plan[GroupFence]:
    before, floor = found[0] or GroupFence(request.selector), found[1]
    # Other partitions may have copies of changes that this one lost, and would refuse their numbers.
    made = after(ctx, request, before, max(before.generation, floor) + 1, now)
    who = ctx.actor, source_of(ctx, request.source), request.reason
    event = GroupEvent(request.action, made.generation, *who, timestamps.to_date(now), ctx.trace_id)
    txn = records.save(home, ctx.tenant, before.generation, made, event, now + _COPY_WITHIN)
    txn.require(recovery.at_floor(home, floor))
    return Plan(made, txn, remember=True)


def after(
    ctx: RequestContext, request: ChangeGroup, before: GroupFence, generation: int, now: int
) -> GroupFence:
    fence = replace(before, generation=generation)
    who = ctx.actor, source_of(ctx, request.source), request.reason

    def stop(kind: StopKind) -> Revocation:
        cause = *who, timestamps.to_date(now), ctx.trace_id
        group = request.selector.name if request.selector.has_members else None
        made = Revocation(kind, 0, 0, scopes.ROOT, *cause, group=group, generation=generation)
        return replace(made, traceparent=ctx.traceparent or None)

    if request.action is Action.CANCEL:
        return replace(fence, cancel=stop(StopKind.CANCELLED))
    if request.action is Action.PAUSE:
        return replace(fence, pause=stop(StopKind.PAUSED), paused=True)
    if not (before.paused and before.pause and request.which):
        raise Conflict(f"{request.selector} is not paused or held")
    if not intent_rules.meant(request.which, before.pause.generation, before.pause, now):
        raise Conflict(f"{request.selector} {intent_rules.not_meant(before.pause)}")
    return replace(fence, paused=False)


def apply_stop(keys: IntentKeys, state: intents.State, now: int) -> tuple[Edit, Txn] | None:
    """Make a member's oldest pending stop a revocation of its own, with an epoch, a receipt and a sweep."""
    if not (behind := [membership for membership in state.groups if membership.pending]):
        return None
    membership = min(behind, key=lambda membership: membership.pending[0].at)
    stop = membership.pending[0]
    role = Role.OWNER if stop.source == Source.USER else Role.SYSTEM
    ctx = RequestContext(Principal("", keys.tenant, stop.actor, role), "", 0, stop.trace_id)
    edit = Edit(keys, ctx, Change(keys.id, reason=stop.reason, source=Source(stop.source)), state, now)
    if (ended := edit.fence.hold) and ended.kind in ENDINGS and not ended.idle:
        txn, epoch = Txn([intents.unchanged(keys, state.head)]), ended.epoch
    else:
        revoke = edit.withdraw if stop.kind is StopKind.CANCELLED else edit.revoke
        epoch = revoke(stop.kind, of_group=stop).epoch
        txn = edit.txn(REVOKING_EVENTS[stop.kind])
    records.apply_stop(keys, txn, membership, stop.generation, epoch)
    return edit, txn


class Account(NamedTuple):
    """What a member had done by its group's stop, or by whatever had ended it before."""

    id: str
    cause: Revocation
    tally: Tally
    # The fence of the whole intent, as it is now.
    root: list[Fence]

    @property
    def eventful(self) -> bool:
        """A receipt that left it out would miss something."""
        tally = self.tally
        # The run that reported an ending is not stopped by it.
        live = sum(tally.runs[state] for state in _LIVE) > bool(self.cause.run)
        cleaning = tally.cleanups.pending or tally.cleanups.failed or tally.cleanups.done
        return bool(tally.count(*Bucket) or tally.unproven or live or cleaning)

    @property
    def reopened(self) -> bool:
        cause, hold = self.cause, self.root[0].hold
        if hold is None or hold.kind not in ENDINGS:
            return cause.kind in ENDINGS
        # One ending can replace another with no reopening. A withdrawal makes a version, as a reopening does.
        return cause.kind in ENDINGS and hold.version - (hold.kind in WITHDRAWALS) > cause.version

    def ended_before(self, stop: Revocation) -> bool:
        return not self.cause.is_group_stop(stop)

    def runs(self, stop: Revocation) -> dict[RunState, int]:
        """A stop takes no credit for runs that were over before it."""
        earlier = self.ended_before(stop)
        return {state: n for state, n in self.tally.runs.items() if state in _LIVE or not earlier}

    def line(self, *, resumed: bool) -> MemberOutcome:
        cause, tally = self.cause, self.tally
        return MemberOutcome(
            intent=self.id,
            outcome=receipts.outcome(cause, tally),
            counts={state: tally.count(*(b for b in Bucket if b.state is state)) for state in State},
            needs_person=tally.count(*FOR_A_PERSON),
            certain=not (tally.count(*UNSETTLED) or tally.unproven),
            fenced=not tally.observed,
            stop=cause.kind,
            epoch=cause.epoch,
            actor=cause.actor,
            at=cause.at,
            reopened_since=self.reopened,
            resumed_since=resumed and cause.kind is StopKind.PAUSED,
        )
