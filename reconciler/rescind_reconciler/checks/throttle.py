"""How much may be asked of a target, and whose turn it is. Pure: time is an argument, in milliseconds."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rescind_fence.transactions.jobs import Lane
from rescind_reconciler.pacing import Limit

_SECOND = 1_000
# A check may fail this often in a row before it is taken for the target's trouble and not one case's.
_TOLERATED = 3
_FIRST_REST = 100
_LONGEST_REST = 5_000


class Throttle:
    """One tenant's target. Failures are counted by effect, so a broken check slows none but itself."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._ends: deque[int] = deque()
        self._under_way: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._rests_until: dict[str, int] = {}

    def room(self, now: int) -> int:
        # A check reaches its target at some time before it ends, so it counts for a second from its end.
        return min(self._limit.at_once, self._limit.a_second - self._recent(now)) - self._under_way.total()

    def room_for(self, effect: str, now: int) -> int:
        if self._failures[effect] < _TOLERATED:
            return self.room(now)
        # One at a time, with a rest between, until one succeeds.
        resting = self._under_way[effect] or now < self._rests_until[effect]
        return 0 if resting else min(1, self.room(now))

    def idle(self, now: int) -> bool:
        """Nothing is under way or remembered, so another replica could take over without breaking a limit."""
        rested = all(now >= until + _LONGEST_REST for until in self._rests_until.values())
        return rested and not self._recent(now) and not self._under_way.total()

    def start(self, effect: str) -> None:
        self._under_way[effect] += 1

    def end(self, effect: str, answered: bool | None, now: int) -> None:
        """`answered` is None if the target was not asked after all."""
        self._under_way[effect] -= 1
        self._ends.append(now)
        if answered:
            del self._failures[effect]
            self._rests_until.pop(effect, None)
        elif answered is not None:
            self._failures[effect] += 1
            if (excess := self._failures[effect] - _TOLERATED) >= 0:
                self._rests_until[effect] = now + min(_FIRST_REST << min(excess, 16), _LONGEST_REST)

    def _recent(self, now: int) -> int:
        """How many ended in the last second."""
        while self._ends and self._ends[0] <= now - _SECOND:
            self._ends.popleft()
        return len(self._ends)


class Candidate(NamedTuple):
    turn: int
    lane: Lane
    # Its place in the caller's own list.
    position: int


def share_out(
    candidates: Sequence[Candidate],
    throttles: Mapping[tuple[str, str], Throttle],
    busy: Mapping[str, int],
    room: int,
    now: int,
) -> list[int]:
    """Which to start. Each slot goes to the tenant with least under way, for its most urgent."""
    waiting: dict[str, deque[Candidate]] = {}
    for candidate in sorted(candidates):
        waiting.setdefault(candidate.lane.tenant, deque()).append(candidate)
    load, chosen = Counter(busy), list[int]()
    by_target, by_lane = Counter[tuple[str, str]](), Counter[Lane]()
    while waiting and len(chosen) < room:
        tenant = min(waiting, key=load.__getitem__)
        _, lane, position = waiting[tenant].popleft()
        if not waiting[tenant]:
            del waiting[tenant]
        throttle = throttles[lane.owner]
        if by_target[lane.owner] < throttle.room(now) and by_lane[lane] < throttle.room_for(lane.effect, now):
            chosen.append(position)
            load[tenant] += 1
            by_target[lane.owner] += 1
            by_lane[lane] += 1
    return chosen
