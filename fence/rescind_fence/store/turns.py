"""Whose orders go to Redis next. A round trip is kept short, so that nobody waits long behind it."""

from collections import deque
from contextvars import ContextVar
from enum import IntEnum
from typing import Generic, TypeVar

T = TypeVar("T")


class Urgency(IntEnum):
    STOP = 0
    # The truth about work under way, and the heartbeats that keep it alive.
    REPORT = 1
    WORK = 2
    # Bulk that nobody is waiting on step by step: sweeps, batches, large listings.
    BACKGROUND = 3


# Steps that one tenant may put into a round trip. All tenants together may put twice as many.
_ALLOWANCE = {Urgency.STOP: 2048, Urgency.REPORT: 512, Urgency.WORK: 512, Urgency.BACKGROUND: 192}

# A request is several round trips with short gaps between. While another tenant is in the middle of one,
# bulk rests for this long for each step that it took. Both are in seconds.
_GAP = 0.004
_REST = 0.0001
_LONGEST_REST = 0.03

_current: ContextVar[tuple[Urgency, str]] = ContextVar("turn", default=(Urgency.WORK, ""))


def queue_as(urgency: Urgency, tenant: str) -> None:
    """Applies to the rest of this task, and to the tasks that it starts."""
    _current.set((urgency, tenant))


def current_urgency() -> Urgency:
    return _current.get()[0]


class Turns(Generic[T]):
    """Each urgency has a share of every round, so none starves, and within one the tenants alternate."""

    def __init__(self) -> None:
        self._waiting: dict[Urgency, dict[str, deque[tuple[T, int]]]] = {urgency: {} for urgency in Urgency}
        # When each tenant last had an order that somebody was waiting for; and when bulk has rested.
        self._active: dict[str, float] = {}
        self._rested = 0.0

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def add(self, item: T, steps: int) -> None:
        urgency, tenant = _current.get()
        self._waiting[urgency].setdefault(tenant, deque()).append((item, steps))

    def next_round(self, now: float) -> list[T]:
        """May be empty while bulk is giving way."""
        self._active = {tenant: at for tenant, at in self._active.items() if now - at < _GAP}
        taken, bulk = [], self._waiting[Urgency.BACKGROUND]
        for urgency in (Urgency.STOP, Urgency.REPORT, Urgency.WORK):
            self._active.update((tenant, now) for tenant in self._waiting[urgency] if tenant)
            taken += _share(self._waiting[urgency], _ALLOWANCE[urgency])
        if bulk and (now >= self._rested or self._active.keys() <= bulk.keys()):
            share = _share(bulk, _ALLOWANCE[Urgency.BACKGROUND])
            self._rested = now + min(_REST * sum(steps for _, steps in share), _LONGEST_REST)
            taken += share
        return [item for item, _ in taken]

    def take_all(self) -> list[T]:
        queues = [tenants.pop(tenant) for tenants in self._waiting.values() for tenant in list(tenants)]
        return [item for queue in queues for item, _ in queue]


def _share(tenants: dict[str, deque[tuple[T, int]]], allowance: int) -> list[tuple[T, int]]:
    """A tenant with more to come goes to the back."""
    taken, shared = [], 2 * allowance
    for tenant in list(tenants):
        if shared <= 0:
            break
        queue, own = tenants.pop(tenant), allowance
        while queue and own > 0:
            item, steps = queue.popleft()
            taken.append((item, steps))
            own, shared = own - steps, shared - steps
        if queue:
            tenants[tenant] = queue
    return taken
