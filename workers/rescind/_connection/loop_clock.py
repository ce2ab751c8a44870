"""A clock that stands still while the event loop is blocked, so that a block does not use up timeouts."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from rescind._shared.background import until_done

_TICK_SECONDS = 0.1
# A timer that is no later than this shows a busy loop rather than a blocked one.
_SLACK_SECONDS = 0.1


class LoopClock:
    """May be read from any thread. To it, a frozen process and a blocked loop are the same."""

    def __init__(self) -> None:
        # The seconds stalled up to the last tick, and when the next will be late. One value, for threads.
        self._reading = 0.0, float("inf")
        self._timer: asyncio.TimerHandle | None = None

    @property
    def stalled(self) -> float:
        """For how many seconds in all the loop has been blocked, a block that is going on included."""
        before, late_from = self._reading
        return before + max(time.monotonic() - late_from, 0)

    def now(self) -> float:
        (before, late_from), now = self._reading, time.monotonic()
        return (now if now < late_from else late_from) - before

    def start(self) -> None:
        self._reading = self.stalled, time.monotonic() + _TICK_SECONDS + _SLACK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.start)

    def stop(self) -> None:
        self._reading = self.stalled, float("inf")
        if self._timer:
            self._timer.cancel()

    async def wait(
        self,
        future: asyncio.Future[Any],
        seconds: float,
        worth_waiting: Callable[[], bool] = lambda: True,
        since: tuple[float, float] | None = None,
    ) -> None:
        """Until the future is done, or `seconds` have passed. Time lost is made up while `worth_waiting`.

        They count from now, or from `since`: a reading of the monotonic clock, and one of this.
        """
        real, own = since or (time.monotonic(), self.now())
        await until_done(future, real + seconds - time.monotonic())
        while not future.done() and (left := own + seconds - self.now()) > 0 and worth_waiting():
            await until_done(future, left)
