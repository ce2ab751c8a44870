"""Performing an effect through a gateway, with the same results and errors as performing it here."""

import asyncio
import time
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from rescind._calls import may_have_applied, new_id
from rescind._effects import Effect
from rescind._errors import Ambiguous, NotCommitted, ResultLost
from rescind._holder import Holder
from rescind._refusals import await_gate
from rescind_fence.errors import RescindError
from rescind_fence.operations.delegation import Delegate, Delegated, Order
from rescind_fence.operations.model import Absent, Committed, CommittedUnrecorded, Pending, Unknown
from rescind_fence.refusals import Decision


async def perform(
    holder: Holder, effect: Effect[..., Any], order: Order, wait: float
) -> tuple[str | None, Any]:
    """Gives the operation's key, which may be the gateway's choice, and its result."""
    give_up = time.monotonic() + wait
    Delegate(new_id(), order).check()
    while True:
        holder.require()
        holder.window.effect_began(effect._spec.timeout)
        # As for a local effect: once it may have begun, its end is waited for.
        task = holder.effects.adopt(holder.session.effects.spawn(_see_through(holder, order)))
        with anyio.CancelScope(shield=True):
            ended = await asyncio.shield(task)
        if isinstance(ended, RescindError):
            raise ended
        key, finding = ended.key or order.key or effect.name, ended.finding
        if ended.refusal:
            await await_gate(holder, key, ended.refusal, partial(_enquire, holder, order), give_up)
        elif isinstance(finding, Committed):
            return ended.key, effect._restore_result(finding.result)
        elif isinstance(finding, Pending):
            return ended.key, finding
        elif isinstance(finding, Absent):
            raise NotCommitted(ended.detail)
        elif isinstance(finding, CommittedUnrecorded):
            raise ResultLost(f"{key!r} has committed, but {finding.detail}")
        else:
            raise Ambiguous(key, finding.detail if finding else "its gateway said nothing of it")


async def _see_through(holder: Holder, order: Order) -> Delegated | RescindError:
    caller, request = holder.session.caller, Delegate(new_id(), order)
    ended = Delegated(order.key)
    try:
        # Not resent on silence: a copy that reached another gateway would be told to wait for this one.
        ended = await caller.call(request, resend_after=caller.timeout)
        while ended.going_on_at:
            request = replace(request, follow=ended.going_on_at)
            news = await caller.call(request, resend_after=caller.timeout / 2)
            ended = replace(news, key=news.key or ended.key)
    except RescindError as error:
        if not (request.follow or may_have_applied(error)):
            return error
        ended = Delegated(ended.key, finding=Unknown(f"no word came from its gateway: {error}"))
    finally:
        holder.window.effect_ended()
    if key := ended.key or order.key:
        if isinstance(ended.finding, Unknown):
            holder.token._unresolved[key] = None
        elif ended.finding:
            holder.token._unresolved.pop(key, None)
    return ended.problem.error() if ended.problem else ended


async def _enquire(holder: Holder, order: Order) -> Decision | None:
    return (await holder.session.caller.call(Delegate(new_id(), order, enquiry=True))).refusal
