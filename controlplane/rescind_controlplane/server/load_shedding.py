"""Load shedding: limits the calls, and their bytes, that a replica serves at once. The rest are refused."""

import time

from rescind_fence import limits
from rescind_fence.requests import Priority

# Above a cancel with the longest reason, even if every character of that is escaped.
LARGE = 48 * limits.KIB
_BYTES = 32 * limits.KIB * limits.KIB
# Each tenant may hold this much of large stops, whatever the others hold.
_ASSURED_BYTES = limits.KIB * limits.KIB
_RECENT_SECONDS = 5


class LoadShedder:
    """Stops, reports and new work each have `size` slots, so that none can crowd out another.

    Within each, the bytes of large and small calls are limited apart. A small stop takes only a slot.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        # By tenant. The bytes of small calls come first.
        self._taken: dict[Priority, dict[str, int]] = {priority: {} for priority in Priority}
        self._bytes: dict[Priority, list[dict[str, int]]] = {priority: [{}, {}] for priority in Priority}
        self._taken[Priority.BACKGROUND] = self._taken[Priority.WORK]
        self._bytes[Priority.BACKGROUND] = self._bytes[Priority.WORK]
        # The latest tenant to call, and when a different one last did.
        self._latest, self._changed_at = "", -float(_RECENT_SECONDS)

    def enter(self, priority: Priority, tenant: str, size: int = 0) -> bool:
        """Take a slot if the tenant is under its equal share, which leaves space for one more tenant."""
        if tenant != self._latest:
            self._latest, self._changed_at = tenant, time.monotonic() if self._latest else self._changed_at
        taken = self._taken[priority]
        own = taken.get(tenant, 0)
        if (own and own >= self._size // (len(taken) + 1)) or not self.hold(priority, tenant, size):
            return False
        taken[tenant] = own + 1
        return True

    def leave(self, priority: Priority, tenant: str, size: int = 0) -> None:
        _subtract(self._taken[priority], tenant, 1)
        self.release(priority, tenant, size)

    def hold(self, priority: Priority, tenant: str, size: int) -> bool:
        """Take bytes without a slot. A tenant that holds none is let in until the whole limit is reached."""
        if _is_free(priority, size):
            return True
        held = self._bytes[priority][size > LARGE]
        own = held.get(tenant, 0)
        full = own >= _BYTES // (len(held) + 1) or sum(held.values()) >= _BYTES
        if full and not (priority is Priority.STOP and own < _ASSURED_BYTES):
            return False
        held[tenant] = own + size
        return True

    def release(self, priority: Priority, tenant: str, size: int) -> None:
        if not _is_free(priority, size):
            _subtract(self._bytes[priority][size > LARGE], tenant, size)

    def is_shared(self) -> bool:
        """Whether more than one tenant has called lately."""
        return time.monotonic() - self._changed_at < _RECENT_SECONDS

    def has_stop_of_another(self, tenant: str) -> bool:
        return any(other != tenant for other in self._taken[Priority.STOP])


def _is_free(priority: Priority, size: int) -> bool:
    return not size or (priority is Priority.STOP and size <= LARGE)


def _subtract(counts: dict[str, int], tenant: str, amount: int) -> None:
    counts[tenant] -= amount
    if not counts[tenant]:
        del counts[tenant]
