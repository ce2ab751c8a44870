"""Waiting at the gate, for a call that may be held back by another's request for approval."""

import time
from collections.abc import Awaitable, Callable

from rescind._run.refusals import await_gate
from rescind._run.state import RunState
from rescind_fence.errors import Unavailable
from rescind_fence.model.inbox import Approval, GetInboxRequest, RequestState
from rescind_fence.model.refusals import Decision, ReasonCode, refuse


async def wait(
    state: RunState,
    key: str,
    refusal: Decision,
    enquire: Callable[[], Awaitable[Decision | None]],
    give_up: float,
) -> None:
    """As `await_gate`. In a conversation a rejection cancels no scope, so it is here that it ends a call."""
    await await_gate(state, key, refusal, enquire, give_up)
    if refusal.reason_code != ReasonCode.HELD_FOR_APPROVAL or not refusal.awaits:
        return
    state.require()
    try:
        found = await state.session.caller.call(GetInboxRequest(state.intent, refusal.awaits))
    except Unavailable as error:
        raise Unavailable(f"the gate did not answer, so the effect was not called: {error}") from None
    assert isinstance(found, Approval)
    if verdict := await outcome(found, refusal, enquire, give_up):
        state.refuse(verdict)


async def outcome(
    found: Approval, refusal: Decision, enquire: Callable[[], Awaitable[Decision | None]], give_up: float
) -> Decision | None:
    """The refusal that ends a call which has waited behind this request, or None for another try."""
    if found.state is RequestState.OPEN and time.monotonic() >= give_up:
        # One more try could come just after a rejection, and pass.
        return refusal
    # Where the rejection did cancel the scope, the next try is told that.
    if found.state is RequestState.REJECTED and not ((after := await enquire()) and after.revocation):
        return behind_rejected(found.effect, found.id)
    return None


def behind_rejected(effect: str, request: object) -> Decision:
    message = f"it was held for a call of {effect!r}, which a reviewer has rejected (request {request})"
    return refuse(ReasonCode.HELD_CALL_REJECTED, message)
