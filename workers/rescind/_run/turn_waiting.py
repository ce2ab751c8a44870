"""What a turn waits for before it can work: its place and its briefing. The HTTP API shares this."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from rescind._connection.connected import Call
from rescind._shared.backoff import backoff
from rescind_fence.model.briefings import Briefing, ReadBriefing
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Authority
from rescind_fence.model.turns import Started, StartTurn

# How long a turn waits for the run before it to end. A frozen or dead one never will.
_LINGER_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 0.25


def waits(started: Started) -> bool:
    return started.refusal is not None and started.refusal.reason_code == ReasonCode.TURN_QUEUED


async def keep_place(
    ask: Callable[[StartTurn], Awaitable[Started | None]], request: StartTurn, started: Started
) -> Started:
    """Ask until it is this turn's time, or `ask` gives up with None. Asking is what keeps its place."""
    pauses = backoff(0.01, _LONGEST_POLL_SECONDS)
    while waits(started):
        await asyncio.sleep(next(pauses))
        if (answer := await ask(replace(request, turn=started.turn))) is None:
            break
        started = answer
    return started


async def read_briefing(
    call: Call, authority: Authority, wait: float, check: Callable[[], Awaitable[object]]
) -> Briefing:
    """Wait up to `wait` seconds for interrupted work to settle. `check` raises if this turn is stopped."""
    began, pauses = time.monotonic(), backoff(0.01, _LONGEST_POLL_SECONDS)
    while True:
        waited = time.monotonic() - began
        found = await call(ReadBriefing(authority, waited < wait, waited < min(wait, _LINGER_SECONDS)))
        if not (found.settling or found.stopping):
            return found
        await asyncio.sleep(min(next(pauses), wait - waited))
        await check()
