"""Whose orders go to Redis next. A round trip is kept short, so that nobody waits long behind it."""

import math
from collections import deque
from collections.abc import Collection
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

# A tenant with more stops than this waiting gives way to one with fewer: for so many seconds at a time,
# and for half of the time at most.
_FEW = 4
_WAY = 0.025
# After its last order, a stop still waits for the journal.
_STOP_GAP = 0.008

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
        # When each tenant with few stops last had one, or None if that was in the latest round.
        self._stopping: dict[str, float | None] = {}
        self._gave_way = -math.inf

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def add(self, item: T, steps: int) -> None:
        urgency, tenant = _current.get()
        self._waiting[urgency].setdefault(tenant, deque()).append((item, steps))

    def next_round(self, now: float) -> list[T]:
        """May be empty while bulk, or a crowd of stops, is giving way."""
        self._active = {tenant: at for tenant, at in self._active.items() if now - at < _GAP}
        taken, bulk = [], self._waiting[Urgency.BACKGROUND]
        giving_way = self._giving_way(now)
        for urgency in (Urgency.STOP, Urgency.REPORT, Urgency.WORK):
            self._active.update((tenant, now) for tenant in self._waiting[urgency] if tenant)
            skipped = giving_way if urgency is Urgency.STOP else ()
            taken += _share(self._waiting[urgency], _ALLOWANCE[urgency], skipped)
        if bulk and (now >= self._rested or self._active.keys() <= bulk.keys()):
            share = _share(bulk, _ALLOWANCE[Urgency.BACKGROUND], giving_way)
            self._rested = now + min(_REST * sum(steps for _, steps in share), _LONGEST_REST)
            taken += share
        return [item for item, _ in taken]

    def _giving_way(self, now: float) -> Collection[str]:
        """A stop is several round trips, and would otherwise share each with another tenant's crowd."""
        stops = self._waiting[Urgency.STOP]
        crowds = {tenant for tenant, queue in stops.items() if tenant and len(queue) > _FEW}
        last = {tenant: now if at is None else at for tenant, at in self._stopping.items()}
        self._stopping = {tenant: at for tenant, at in last.items() if now - at < _STOP_GAP}
        self._stopping |= {tenant: None for tenant in stops if tenant and tenant not in crowds}
        if not crowds or self._stopping.keys() <= crowds:
            return ()
        if now - self._gave_way >= 2 * _WAY:
            self._gave_way = now
        return crowds if now - self._gave_way < _WAY else ()

    def take_all(self) -> list[T]:
        queues = [tenants.pop(tenant) for tenants in self._waiting.values() for tenant in list(tenants)]
        return [item for queue in queues for item, _ in queue]


def _share(
    tenants: dict[str, deque[tuple[T, int]]], allowance: int, skipped: Collection[str] = ()
) -> list[tuple[T, int]]:
    """A tenant with more to come goes to the back."""
    taken, shared = [], 2 * allowance
    for tenant in [tenant for tenant in tenants if tenant not in skipped]:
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
