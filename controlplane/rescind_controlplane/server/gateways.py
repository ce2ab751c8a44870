"""Passes a worker's call to a gateway. The gateway then comes to the gate itself, as any caller does."""

import msgspec
from msgspec.structs import force_setattr

from rescind_fence import wire
from rescind_fence.actions import runs
from rescind_fence.actions.registry import serves
from rescind_fence.model.effect_checks import Question
from rescind_fence.model.findings import Unknown
from rescind_fence.model.gateways import Delegate, Delegated, ForwardedCall, Purpose
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.model.runs import CheckRun
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext
from rescind_reconciler.checks.check import Ask

_LONGEST_ANSWER_SECONDS = 5


@serves(Delegate, asks=True)
async def delegate(store: Store, ctx: RequestContext, request: Delegate, ask: Ask) -> Delegated:
    order, principal = request.order, ctx.principal
    principal.require_use(order.effect, order.target)
    # These are only passed on, and can be 24 times as large decoded. In place, since callers hold the order.
    for name in ("arguments", "exact"):
        force_setattr(order, name, msgspec.Raw(msgspec.json.encode(getattr(order, name))))
    refusal = None if request.follow else await runs.check(store, ctx, CheckRun(order.authority, order.scope))
    seconds = min(max(ctx.deadline - store.now(), 0) / 3000, _LONGEST_ANSWER_SECONDS)
    forwarded = ForwardedCall(request, principal.actor, seconds, refusal)
    reply = await ask(
        principal.tenant, Question(wire.FORMAT, order.effect, order.target, forwarded=forwarded)
    )
    if reply and reply.delegated:
        return reply.delegated
    if request.follow or (reply and request.purpose is Purpose.PERFORM):
        return Delegated(finding=Unknown("its gateway stopped answering"))
    message = f"no gateway that has {order.effect!r} on {order.target!r} is connected and has room"
    return Delegated(refusal=refusal or refuse(ReasonCode.NO_GATEWAY, message))
