"""The store's clock as seen from here, so that deadlines do not depend on this machine's being right."""

import math
import time

from rescind_fence import limits

# Far more than two working clocks drift apart.
_DRIFT = 2e-4


class StoreClock:
    """Bounds on the offset from the local monotonic clock. Each answer narrows them; time widens them."""

    def __init__(self) -> None:
        self._low, self._high = -math.inf, math.inf
        self._at = time.monotonic()

    def observe(self, store_time: int, asked_at: float) -> None:
        """The store's clock read `store_time` at some moment between `asked_at` and now."""
        now = time.monotonic()
        low, high = store_time - now * 1000, store_time + 1 - asked_at * 1000
        known_low, known_high = self._bounds(now)
        if low > known_high or high < known_low:
            # One of the clocks has jumped.
            self._low, self._high = low, high
        else:
            self._low, self._high = max(low, known_low), min(high, known_high)
        self._at = now

    def earliest(self) -> int:
        """Milliseconds that the store's clock has certainly reached."""
        now = time.monotonic()
        return int(max(now * 1000 + self._bounds(now)[0], 0))

    def latest(self) -> int:
        """Milliseconds that it has certainly not passed."""
        now = time.monotonic()
        return int(min(now * 1000 + self._bounds(now)[1], limits.LARGEST_NUMBER))

    def _bounds(self, now: float) -> tuple[float, float]:
        slack = (now - self._at) * 1000 * _DRIFT
        return self._low - slack, self._high + slack
