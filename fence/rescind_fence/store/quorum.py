"""How many replicas a primary must hear from, judged by those that it has been seen to have."""

from rescind_fence.store.topology import Address

# On request, Sentinel promotes one replica while the primary is still at work, and takes a second or so
# to move the others. Until then they would confirm writes that the new primary never gets.
_MISSED_SECONDS = 3.0


class Quorum:
    def __init__(self, *, under_sentinel: bool) -> None:
        self._under_sentinel = under_sentinel
        self._primary: Address | None = None
        # Replicas that are online, and the most that have been.
        self._online = self._most = 0
        # How many there were before one left, and until when that still counts.
        self._before, self._missed_until = 0, 0.0

    def follow(self, primary: Address | None) -> None:
        if primary != self._primary:
            self._primary, self._online, self._missed_until = primary, 0, 0.0

    def see(self, online: int, now: float) -> None:
        if online < self._online and self._under_sentinel:
            self._before, self._missed_until = self._expected(now), now + _MISSED_SECONDS
        self._online, self._most = online, max(self._most, online)

    def size(self, now: float) -> int:
        """Of three replicas or more, half: a split must not leave two primaries enough of them each."""
        half = (self._most + 1) // 2 if self._most > 2 else 0
        return max(self._expected(now), half)

    def _expected(self, now: float) -> int:
        return max(self._online, self._before if now < self._missed_until else 0)
