"""Makes the clocks of this process wrong, for the SDK and for asyncio alike."""

import time

from rescind_controlplane.devtools.chaos.logs import now


class Skew:
    def __init__(self) -> None:
        self._since = self._reading = now()
        self._rate, self._wall = 1.0, time.time() - now()
        time.monotonic = self._monotonic
        time.time = lambda: self._monotonic() + self._wall
        time.time_ns = lambda: int(time.time() * 1e9)

    def set(self, rate: float, step: float) -> None:
        """Both clocks run at this rate from now on, and the wall clock jumps by so many seconds."""
        self._reading, self._since, self._rate = self._monotonic(), now(), rate
        self._wall += step

    def _monotonic(self) -> float:
        return self._reading + (now() - self._since) * self._rate
