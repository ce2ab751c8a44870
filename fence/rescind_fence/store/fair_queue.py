"""A fair queue for Redis commands: each priority and each tenant gets a share of every round trip."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

from rescind_fence.requests import Priority

T = TypeVar("T")


# Steps that one tenant may put into a round trip. All tenants together may put twice as many.
_ALLOWANCE = {Priority.STOP: 2048, Priority.REPORT: 512, Priority.WORK: 512, Priority.BACKGROUND: 512}

# A request is several round trips, at most `_GAP` apart. While another tenant is in the middle of one,
# background work waits: for `_PATIENCE` at a time, and for two thirds of the time at most. In seconds.
_GAP, _PATIENCE = 0.004, 0.1
# Otherwise it takes as many steps as the rest of its round, or these. A new request waits for that round.
_LEAST_SHARE = 128

# Heavy load gives way to a tenant with no more stops than this under way: for so many seconds at a time,
# and for half of the time at most.
_FEW = 4
_WAY = 0.05


@dataclass(eq=False)
class _Stop:
    over: bool = False


_current: ContextVar[tuple[Priority, str]] = ContextVar("turn", default=(Priority.WORK, ""))
_stop: ContextVar[_Stop | None] = ContextVar("stop", default=None)
_large: ContextVar[bool] = ContextVar("large", default=False)


def queue_as(priority: Priority, tenant: str) -> None:
    """Applies to the rest of this task, and to the tasks that it starts."""
    _current.set((priority, tenant))


def current_priority() -> Priority:
    return _current.get()[0]


@contextmanager
def serving_stop() -> Iterator[None]:
    """A stop is under way between its commands too, and while it waits for the journal."""
    reset = _stop.set(stop := _Stop())
    try:
        yield
    finally:
        stop.over = True
        _stop.reset(reset)


@contextmanager
def serving_large() -> Iterator[None]:
    """For a request whose commands carry many bytes, however few steps they have."""
    reset = _large.set(True)
    try:
        yield
    finally:
        _large.reset(reset)


class FairQueue(Generic[T]):
    """Each priority has a share of every round, so none starves, and within one the tenants alternate."""

    def __init__(self) -> None:
        self._waiting: dict[Priority, dict[str, deque[tuple[T, int]]]] = {
            priority: {} for priority in Priority
        }
        # When each tenant last had a command that somebody was waiting for.
        self._active: dict[str, float] = {}
        # Those of them that were in the latest round, whose gap begins only when that has ended.
        self._served: list[str] = []
        # New work of large requests, which is kept apart so that it can give way.
        self._large: dict[str, deque[tuple[T, int]]] = {}
        self._stops = defaultdict[str, set[_Stop]](set)
        # How long load may yet give way; when the latest round began, and whether it did so.
        self._credit, self._began, self._gave_way = _WAY, 0.0, False
        # The same for background work.
        self._patience, self._bulk_waited = _PATIENCE, False

    def __bool__(self) -> bool:
        return any(self._waiting.values()) or bool(self._large)

    @property
    def has_stops(self) -> bool:
        return bool(self._stops)

    def add(self, item: T, steps: int) -> None:
        priority, tenant = _current.get()
        tenants = self._large if priority is Priority.WORK and _large.get() else self._waiting[priority]
        tenants.setdefault(tenant, deque()).append((item, steps))
        if stop := _stop.get():
            self._stops[tenant].add(stop)

    def next_round(self, now: float) -> list[T]:
        """May be empty while load is giving way."""
        self._active.update(dict.fromkeys(self._served, now))
        self._served = []
        self._active = {tenant: at for tenant, at in self._active.items() if now - at < _GAP}
        took, self._began = now - self._began, now
        taken, favoured = [], self._favoured(took)
        for tenants, priority, held in (
            (self._waiting[Priority.STOP], Priority.STOP, self._stops.keys() - favoured),
            (self._waiting[Priority.REPORT], Priority.REPORT, set[str]()),
            # Work of no tenant is housekeeping, such as relaying the events that a crowd has made.
            (self._waiting[Priority.WORK], Priority.WORK, {""}),
            (self._large, Priority.WORK, self._large.keys() - favoured),
        ):
            self._served += filter(None, tenants)
            taken += _share(tenants, _ALLOWANCE[priority], held if favoured else ())
        self._active.update(dict.fromkeys(self._served, now))
        return [item for item, _ in taken + self._background(took, taken, favoured)]

    def _background(
        self, took: float, beside: list[tuple[T, int]], favoured: set[str]
    ) -> list[tuple[T, int]]:
        bulk = self._waiting[Priority.BACKGROUND]
        change = -took if self._bulk_waited else 2 * took
        self._patience = min(max(self._patience + change, -_PATIENCE), _PATIENCE)
        in_the_way = bool(bulk and self._active.keys() - bulk.keys())
        self._bulk_waited = in_the_way and self._patience > 0
        if self._bulk_waited:
            return []
        most = _ALLOWANCE[Priority.BACKGROUND]
        allowance = most if in_the_way else min(max(sum(steps for _, steps in beside), _LEAST_SHARE), most)
        taken = _share(bulk, allowance, bulk.keys() - favoured if favoured else ())
        # A turn that it gave up for a stop is still owed, or the two waits could alternate for good.
        self._bulk_waited = in_the_way and not taken
        return taken

    def _favoured(self, took: float) -> set[str]:
        """The tenants whose stops go ahead of other tenants' heavy load in this round."""
        for tenant in list(self._stops):
            self._stops[tenant] = {stop for stop in self._stops[tenant] if not stop.over}
            if not self._stops[tenant]:
                del self._stops[tenant]
        few = {tenant for tenant, stops in self._stops.items() if len(stops) <= _FEW}
        self._credit = min(max(self._credit + (-took if self._gave_way else took), -_WAY), _WAY)
        self._gave_way = self._credit > 0 and bool(few and (self._stops.keys() | self._large.keys()) - few)
        return few if self._gave_way else set()

    def take_all(self) -> list[T]:
        every = *self._waiting.values(), self._large
        queues = [tenants.pop(tenant) for tenants in every for tenant in list(tenants)]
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
