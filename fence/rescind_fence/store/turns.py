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

_current: ContextVar[tuple[Urgency, str]] = ContextVar("turn", default=(Urgency.WORK, ""))


def queue_as(urgency: Urgency, tenant: str) -> None:
    """Applies to the rest of this task, and to the tasks that it starts."""
    _current.set((urgency, tenant))


class Turns(Generic[T]):
    """Each urgency has a share of every round, so none starves, and within one the tenants alternate."""

    def __init__(self) -> None:
        self._waiting: dict[Urgency, dict[str, deque[tuple[T, int]]]] = {urgency: {} for urgency in Urgency}

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def add(self, item: T, steps: int) -> None:
        urgency, tenant = _current.get()
        self._waiting[urgency].setdefault(tenant, deque()).append((item, steps))

    def next_round(self) -> list[T]:
        taken = []
        for urgency, tenants in self._waiting.items():
            shared = 2 * _ALLOWANCE[urgency]
            for tenant in list(tenants):
                if shared <= 0:
                    break
                queue, own = tenants.pop(tenant), _ALLOWANCE[urgency]
                while queue and own > 0:
                    item, steps = queue.popleft()
                    taken.append(item)
                    own, shared = own - steps, shared - steps
                if queue:
                    tenants[tenant] = queue
        return taken

    def take_all(self) -> list[T]:
        taken = []
        while self:
            taken += self.next_round()
        return taken
