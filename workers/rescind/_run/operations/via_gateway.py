"""Performing an effect through a gateway, with the same results and errors as performing it here."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from rescind._connection.calls import encode, may_have_applied, new_id
from rescind._effects.effect import Effect
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._run.operations import holds
from rescind._run.state import RunState
from rescind._shared.backoff import backoff
from rescind._values import Encoded, for_a_hook
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.model.findings import Absent, Committed, CommittedUnrecorded, Pending, Unknown
from rescind_fence.model.gateways import Delegate, Delegated, GatewayCall, Purpose
from rescind_fence.model.intents import Level
from rescind_fence.model.refusals import Decision, ReasonCode, refuse

# How long a clean-up waits for a gateway, as a call does by default.
_REGISTER_SECONDS = 30
_RESENT = "a gateway may have had an earlier copy of the call, and the latest was turned down"


async def perform(
    state: RunState, effect: Effect[..., Any], order: GatewayCall, wait: float
) -> tuple[str | None, Any]:
    """Gives the operation's key, which may be the gateway's choice, and its result."""
    give_up = time.monotonic() + wait
    Delegate(new_id(), order).check()
    gated = effect._spec.authority.exceeds(Level.PROPOSE)
    if gated and order.key is None:
        order = replace(order, key=(await _obtain(state, order, Purpose.NAME, give_up)).key)
    tries = _Tries(state, order, order.key if gated else None)
    while True:
        state.require()
        state.window.effect_began(effect._spec.timeout)
        # As for a local effect: once it may have begun, its end is waited for.
        task = state.effects.adopt(state.session.effects.spawn(tries.make()))
        with anyio.CancelScope(shield=True):
            ended = await asyncio.shield(task)
        if isinstance(ended, RescindError):
            raise ended
        key, finding = ended.key or order.key or effect.name, ended.finding
        if ended.refusal:
            try:
                await holds.wait(state, key, ended.refusal, partial(_enquire, state, order), give_up)
            except Refused as refused:
                if tries.in_doubt:
                    raise Ambiguous(key, f"{_RESENT}: {refused}") from refused
                raise
        elif isinstance(finding, Committed):
            return ended.key, effect._restore_result(key, Encoded.read(finding.result, ended.exact))
        elif isinstance(finding, Pending):
            return ended.key, Pending(for_a_hook("the handle", Encoded.read(finding.handle, ended.exact)))
        elif isinstance(finding, Absent):
            raise NotCommitted(ended.detail)
        elif isinstance(finding, CommittedUnrecorded):
            raise ResultLost(f"{key!r} has committed, but {finding.detail}")
        else:
            raise Ambiguous(key, finding.detail if finding else "its gateway said nothing of it")


async def register_cleanup(state: RunState, order: GatewayCall) -> None:
    await _obtain(state, order, Purpose.REGISTER, time.monotonic() + _REGISTER_SECONDS)


class _Tries:
    """One call's, and what they leave in the run's list of unresolved keys."""

    def __init__(self, state: RunState, order: GatewayCall, key: str | None) -> None:
        self._state, self._order, self._key = state, order, key
        # A copy went unanswered, so the refusal of a later one does not show that nothing happened.
        self.in_doubt = False

    async def make(self) -> Delegated | RescindError:
        unresolved, key = self._state.token._unresolved, self._key
        # By another call, which a refusal of this one says nothing about.
        listed_before = key in unresolved and not self.in_doubt
        if key:
            unresolved[key] = None
        try:
            ended = await _send_and_follow(self._state, Delegate(new_id(), self._order), self._doubt)
            failure = ended.problem.error() if ended.problem else None
        except RescindError as error:
            ended, failure = Delegated(), error
        finally:
            self._state.window.effect_ended()
        if ended.refusal and ended.refusal.awaits:
            # The gate found the key free, and what it waits for holds back every copy.
            self.in_doubt = False
        if failure and self.in_doubt and not isinstance(failure, Invalid):
            ended, failure = Delegated(finding=Unknown(f"{_RESENT}: {failure}")), None
        if key := ended.key or key:
            if isinstance(ended.finding, Unknown | Pending):
                unresolved[key] = None
            elif ended.finding or not (listed_before or self.in_doubt):
                unresolved.pop(key, None)
        return failure or ended

    def _doubt(self) -> None:
        self.in_doubt = self._key is not None


async def _send_and_follow(state: RunState, request: Delegate, on_resend: Callable[[], None]) -> Delegated:
    """Raises just what shows that the latest copy was not acted on."""
    caller = state.session.caller
    try:
        # Not resent on silence: a copy that reached another gateway would be told to wait for this one.
        ended = await caller.send(request, encode(request), new_id(), caller.timeout, on_resend)
        while ended.going_on_at:
            request = replace(request, follow=ended.going_on_at)
            ended = await caller.call(request, resend_after=caller.timeout / 2)
    except RescindError as error:
        if not (request.follow or may_have_applied(error)):
            raise
        return Delegated(finding=Unknown(f"no word came from its gateway: {error}"))
    return ended


async def _ask(state: RunState, order: GatewayCall, purpose: Purpose) -> Delegated:
    """For what performs nothing, and is safe to repeat."""
    request = Delegate(new_id(), order, purpose)
    answer = await state.session.caller.call(request)
    while answer.going_on_at:
        answer = await state.session.caller.call(replace(request, follow=answer.going_on_at))
    if answer.problem:
        raise answer.problem.error()
    if answer.finding:
        return Delegated(refusal=refuse(ReasonCode.NO_GATEWAY, "its gateway stopped answering"))
    return answer


async def _obtain(state: RunState, order: GatewayCall, purpose: Purpose, give_up: float) -> Delegated:
    """Waits for a gateway. A registration also outlasts an outage, as a local one does."""
    pauses = backoff()
    while True:
        state.require()
        try:
            answer = await _ask(state, order, purpose)
        except Unavailable as error:
            if purpose is Purpose.REGISTER:
                continue
            raise Unavailable(
                f"the gate did not answer, so the effect was not called: {error.__cause__ or error}"
            ) from None
        if answer.refusal is None:
            return answer
        if answer.refusal.reason_code != ReasonCode.NO_GATEWAY or time.monotonic() >= give_up:
            state.refuse(answer.refusal)
        await asyncio.sleep(min(next(pauses), give_up - time.monotonic()))


async def _enquire(state: RunState, order: GatewayCall) -> Decision | None:
    return (await _ask(state, order, Purpose.ENQUIRE)).refusal
