"""How many calls a replica takes on at once. What it has no room for is turned away unread."""

from collections import Counter

from rescind_fence.store.turns import Urgency


class Room:
    """Stops, reports and new work each have this much room, so none can crowd out another."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = {urgency: Counter[str]() for urgency in (Urgency.STOP, Urgency.REPORT, Urgency.WORK)}

    def enter(self, urgency: Urgency, tenant: str) -> bool:
        """A tenant may have an equal share, worked out as if one more were about to arrive."""
        taken = self._taken[min(urgency, Urgency.WORK)]
        if taken[tenant] >= max(self._size // (len(taken) + 1), 1):
            return False
        taken[tenant] += 1
        return True

    def leave(self, urgency: Urgency, tenant: str) -> None:
        taken = self._taken[min(urgency, Urgency.WORK)]
        taken[tenant] -= 1
        if not taken[tenant]:
            del taken[tenant]
