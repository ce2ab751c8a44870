"""Accepted calls wait here, undecoded, until there is memory and time to serve them."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from msgspec import Struct

from rescind_controlplane.server import service
from rescind_controlplane.server.estimates import MIB, Estimate
from rescind_controlplane.server.load_shedding import LoadShedder
from rescind_fence.errors import Unavailable
from rescind_fence.store.fair_queue import serving_large

# For each pool.
_TOTAL, _EACH_TENANT = 48 * MIB, 32 * MIB

# Bulky requests start until they come to so many bytes, and then the event loop gets a turn.
_BURST = MIB // 16
# Beside other tenants they start at this rate. Most of their cost comes later, in Redis and the journal.
_SHARED_BYTES_A_SECOND = 4 * MIB
# Some JSON is far slower to decode than its size says, so very large requests have a share of the time too.
_VERY_LARGE, _SHARE_OF_TIME = MIB // 4, 0.2
# In seconds: between two bursts while another tenant's stop is served, and for any one request in all.
_GIVE_WAY, _LONGEST_WAIT, _LOOK_EVERY = 0.05, 1.0, 0.002


def overloaded() -> Unavailable:
    return Unavailable(service.OVERLOADED.message, retry_after=service.OVERLOADED.retry_after)


class MemoryBudget:
    def __init__(self, shedder: LoadShedder) -> None:
        self._pools = defaultdict[str, _Pool](_Pool)
        # Stops are paced separately, so that a large one does not wait behind every listing.
        self._paces = {stop: _Pace(shedder) for stop in (False, True)}

    def reserve(
        self, tenant: str, estimate: Estimate | None, seconds: float
    ) -> AbstractAsyncContextManager[None]:
        """Hold memory for a request, from now on. Raises `Unavailable` if none is free within `seconds`."""
        if estimate is None:
            return nullcontext()
        pool, size = self._pools[estimate.pool], min(estimate.bytes, _EACH_TENANT)
        if not estimate.bulk and pool.take(tenant, size):
            return _Held(pool, tenant, size)
        return self._in_turn(pool, tenant, size, estimate, seconds)

    @asynccontextmanager
    async def _in_turn(
        self, pool: "_Pool", tenant: str, size: int, estimate: Estimate, seconds: float
    ) -> AsyncIterator[None]:
        granted = pool.ask(tenant, size)
        try:
            if not granted.done() and not (await asyncio.wait([granted], timeout=seconds))[0]:
                raise overloaded()
            if estimate.bulk:
                await self._paces[estimate.stop].start(tenant, estimate.bulk)
            with serving_large() if estimate.bulk else nullcontext():
                yield
        finally:
            granted.cancel()
            pool.give_back(tenant, 0 if granted.cancelled() else size)


class _Held(Struct):
    pool: "_Pool"
    tenant: str
    size: int

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        self.pool.give_back(self.tenant, self.size)


class _Pool:
    """What is freed goes to the waiting tenant that holds least."""

    def __init__(self) -> None:
        self._held, self._total = defaultdict[str, int](int), 0
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    def take(self, tenant: str, size: int) -> bool:
        """Unless it would have to wait."""
        held = self._held.get(tenant, 0) + size
        if self._waiting or held > _EACH_TENANT or self._total + size > _TOTAL:
            return False
        self._held[tenant] = held
        self._total += size
        return True

    def ask(self, tenant: str, size: int) -> asyncio.Future[None]:
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append((size, granted))
        self._grant()
        return granted

    def give_back(self, tenant: str, size: int) -> None:
        self._held[tenant] -= size
        self._total -= size
        if not self._held[tenant]:
            del self._held[tenant]
        if self._waiting:
            self._grant()

    def _grant(self) -> None:
        while within_share := [tenant for tenant in list(self._waiting) if self._may_have_next(tenant)]:
            tenant = min(within_share, key=lambda tenant: self._held.get(tenant, 0))
            size, granted = self._waiting[tenant][0]
            if self._total + size > _TOTAL:
                return
            self._held[tenant] += size
            self._total += size
            granted.set_result(None)
            # Behind the others that hold as much.
            self._waiting[tenant] = self._waiting.pop(tenant)

    def _may_have_next(self, tenant: str) -> bool:
        waiting = self._waiting[tenant]
        while waiting and waiting[0][1].done():
            waiting.popleft()
        if not waiting:
            del self._waiting[tenant]
        return bool(waiting) and self._held.get(tenant, 0) + waiting[0][0] <= _EACH_TENANT


class _Pace:
    """Spaces out bulky requests: decoding blocks the event loop, which a stop needs several times."""

    def __init__(self, shedder: LoadShedder) -> None:
        self._shedder = shedder
        self._burst, self._ended_at, self._next_burst_at = 0, 0.0, 0.0

    async def start(self, tenant: str, size: int) -> None:
        give_up = time.monotonic() + _LONGEST_WAIT
        while (now := time.monotonic()) < give_up:
            if not (delay := self._delay(tenant, now)):
                break
            await asyncio.sleep(delay)
        if not self._burst:
            # It runs once the caller, and any that start with it, have given up the event loop.
            asyncio.get_running_loop().call_soon(self._end_burst, now)
        self._burst += size

    def _delay(self, tenant: str, now: float) -> float:
        stopping = now < self._ended_at + _GIVE_WAY and self._shedder.has_stop_of_another(tenant)
        if now < self._next_burst_at:
            return max(self._next_burst_at - now, _LOOK_EVERY)
        return _LOOK_EVERY if stopping or self._burst >= _BURST else 0

    def _end_burst(self, began: float) -> None:
        self._ended_at = time.monotonic()
        if self._shedder.is_shared():
            took = self._ended_at - began if self._burst > _VERY_LARGE else 0
            self._next_burst_at = began + max(self._burst / _SHARED_BYTES_A_SECOND, took / _SHARE_OF_TIME)
        self._burst = 0
