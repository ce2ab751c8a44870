"""Changing a group's fence, and turning a group's stop into each member's own."""

from msgspec.structs import replace

from rescind_fence import moments, scopes
from rescind_fence.errors import Conflict
from rescind_fence.groups import records
from rescind_fence.groups.model import Action, ChangeGroup, GroupEvent, GroupFence
from rescind_fence.groups.records import Membership
from rescind_fence.history.model import Source
from rescind_fence.intents import records as intents
from rescind_fence.intents import rules as intent_rules
from rescind_fence.intents.edit import Edit, source_of
from rescind_fence.intents.model import ENDINGS, REVOKING_EVENTS, Change, Revocation, StopKind
from rescind_fence.store.keys import IntentKeys, PartitionKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Plan, Txn
from rescind_fence.tokens.model import Principal, Role

# When the reconciler takes over the copying, in case the replica that began it has died.
_COPY_WITHIN = 1_000


def change(
    home: PartitionKeys, origin: Origin, request: ChangeGroup, fence: GroupFence | None, now: int
) -> Plan[GroupFence]:
    before = fence or GroupFence(request.selector)
    after = replace(before, generation=before.generation + 1)
    source, at = source_of(origin, request.source), moments.to_date(now)
    event = GroupEvent(
        request.action, after.generation, origin.principal.actor, source, request.reason, at, origin.trace_id
    )

    def stop(kind: StopKind) -> Revocation:
        cause = event.actor, source, event.reason, at, event.trace_id
        group = request.selector.name if request.selector.has_members else None
        made = Revocation(kind, 0, 0, scopes.ROOT, *cause, group=group, generation=event.generation)
        return replace(made, traceparent=origin.traceparent or None)

    if request.action is Action.CANCEL:
        after = replace(after, cancel=stop(StopKind.CANCELLED))
    elif request.action is Action.PAUSE:
        after = replace(after, pause=stop(StopKind.PAUSED), paused=True)
    elif not (before.paused and before.pause and request.which):
        raise Conflict(f"{request.selector} is not paused or held")
    elif not intent_rules.meant(request.which, before.pause.generation, before.pause, now):
        raise Conflict(f"{request.selector} {intent_rules.not_meant(before.pause)}")
    else:
        after = replace(after, paused=False)
    return Plan(
        after, records.save(home, origin.principal.tenant, after, event, now + _COPY_WITHIN), remember=True
    )


def take_in(keys: IntentKeys, state: intents.State, membership: Membership, now: int) -> Txn:
    """Make a member's oldest pending stop a revocation of its own, with an epoch, a receipt and a sweep."""
    stop = membership.pending[0]
    role = Role.OWNER if stop.source == Source.USER else Role.SYSTEM
    origin = Origin(Principal("", keys.tenant, stop.actor, role), "", 0, stop.trace_id)
    edit = Edit(keys, origin, Change(keys.id, reason=stop.reason, source=Source(stop.source)), state, now)
    if (ended := edit.fence.hold) and ended.kind in ENDINGS:
        txn, epoch = Txn([intents.unchanged(keys, state.head)]), ended.epoch
    else:
        revoke = edit.withdraw if stop.kind is StopKind.CANCELLED else edit.revoke
        epoch = revoke(stop.kind, of_group=stop).epoch
        txn = edit.txn(REVOKING_EVENTS[stop.kind])
    records.take_in(keys, txn, membership, stop.generation, epoch)
    return txn
