"""The stop window: the time that a stopped run has left to end.

It counts from the stop, or from the end or timeout of any effect that is still under way.
"""

import asyncio
import time
from collections.abc import Callable

_LOOK_EVERY = 0.1


class StopWindow:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # Told how long effects may now keep the run busy: 0 once the last has ended.
        self.on_busy: Callable[[float], None] | None = None
        self._effects = 0
        self._busy_until = self._opened = 0.0

    @property
    def end(self) -> float:
        return max(self._opened, self._busy_until) + self.seconds

    @property
    def left(self) -> float:
        return max(self.end - time.monotonic(), 0)

    @property
    def is_open(self) -> bool:
        return self._opened > 0

    def open(self) -> None:
        self._opened = self._opened or time.monotonic()

    def effect_began(self, timeout: float) -> None:
        self._effects += 1
        self.busy_for(max(timeout, self._busy_until - time.monotonic()))

    def effect_ended(self) -> None:
        self._effects -= 1
        if not self._effects:
            self.busy_for(0)

    def busy_for(self, seconds: float) -> None:
        self._busy_until = time.monotonic() + seconds
        if self.on_busy:
            self.on_busy(seconds)

    async def passed(self) -> None:
        """Open the window if it is not open yet, and wait until it has run out."""
        self.open()
        while left := self.left:  # noqa: ASYNC110 (its end moves, and few runs are waited for)
            await asyncio.sleep(min(left, _LOOK_EVERY))
