"""What a caller does about a refusal: stop, give up, or wait until it is worth trying again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rescind._connection.wakeups import wait_or_poll
from rescind._errors import Ambiguous, Refused
from rescind._run.slots import yielding_slot
from rescind._run.state import RunState
from rescind._shared.backoff import backoff
from rescind_fence.errors import Unavailable
from rescind_fence.model.refusals import Decision, NextAction, ReasonCode


async def await_gate(
    state: RunState,
    key: str,
    first: Decision,
    enquire: Callable[[], Awaitable[Decision | None]],
    give_up: float,
) -> None:
    """Returns when it is time for another try, and otherwise raises what the refusal means."""
    state.raise_if_fatal(first)
    if not worth_waiting(key, first) or time.monotonic() >= give_up:
        give_up_on(key, first)
    pauses, stopped = backoff(), asyncio.Event()
    if first.reason_code == ReasonCode.STATE_UNREADABLE:
        # It is the reader that has to be asked again, and each refusal is in the history.
        await wait_or_poll(stopped, give_up - time.monotonic())
        return
    with yielding_slot(state) as before_wait:
        while (left := give_up - time.monotonic()) > 0 and not state.token.revoked:
            if first.awaits:
                before_wait(stopped.set)
            await wait_or_poll(stopped, min(next(pauses), left))
            try:
                refusal = await enquire()
            except Unavailable:
                continue
            # An enquiry files no request for approval, so one that has become necessary needs an admission.
            if refusal is None or not worth_waiting(key, refusal) or refusal.awaits != first.awaits:
                return


def give_up_on(key: str, refusal: Decision) -> NoReturn:
    if refusal.reason_code == ReasonCode.OPERATION_UNRESOLVED:
        raise Ambiguous(key, f"an earlier attempt is {refusal.current}") from Refused(refusal)
    raise Refused(refusal)


def worth_waiting(key: str, refusal: Decision) -> bool:
    own_key_is_stuck = refusal.required_next_action == NextAction.ASK_A_PERSON and refusal.keys == (key,)
    return refusal.retryable and not own_key_is_stuck
