"""Makes changes that race for one record take turns, since n of them would otherwise make n² attempts.

This only saves work. It orders one process's attempts, and the guards still decide what is applied.
"""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import current_priority
from rescind_fence.transactions import Txn
from rescind_fence.transactions.keys import tombstone_over

# They share their round trips with other tenants' stops, and must keep those short.
_STOPS_AT_ONCE = 8
_arrivals = itertools.count()
_NO_WAIT = nullcontext()


@dataclass
class Contender:
    """One change, through all of its attempts."""

    # What it races for. With none, it does not wait.
    subject: Hashable = None
    # It goes ahead of those that are waiting.
    first: bool = False
    lost: bool = False
    arrival: int = field(default_factory=_arrivals.__next__)

    def lose(self, txn: Txn) -> None:
        self.lost = True
        if self.subject is None and txn.guards:
            # All of an intent's keys are one subject.
            intents = (tombstone_over(guard.key) for guard in txn.guards)
            self.subject = next(filter(None, intents), txn.guards[0].key)


@dataclass
class _Queue:
    # How many may try at once.
    width: int = 1
    trying: int = 0
    waiting: list[tuple[bool, int, int, asyncio.Future[None]]] = field(default_factory=list)

    def advance(self) -> None:
        while self.waiting and self.trying < self.width:
            if not (turn := heapq.heappop(self.waiting)[-1]).done():
                self.trying += 1
                turn.set_result(None)


class Contention:
    """Each priority has its own queue for a subject, so a stop waits for nothing but other stops of it."""

    def __init__(self) -> None:
        self._queues: dict[tuple[Hashable, Priority], _Queue] = {}

    def turn(self, contender: Contender, seconds: float) -> AbstractAsyncContextManager[None]:
        """For one attempt. After so long it is made without a turn, and the store judges its deadline."""
        contender.lost = False
        return _NO_WAIT if contender.subject is None else self._turn(contender, seconds)

    @asynccontextmanager
    async def _turn(self, contender: Contender, seconds: float) -> AsyncIterator[None]:
        name = contender.subject, (priority := current_priority())
        queue = self._queues.setdefault(name, _Queue())
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A wait that ran out leaves its entry, which the same contender's next one must not tie with.
        heapq.heappush(queue.waiting, (not contender.first, contender.arrival, next(_arrivals), turn))
        queue.advance()
        try:
            if not turn.done():
                await asyncio.wait([turn], timeout=seconds)
                turn.cancel()
            yield
        finally:
            turn.cancel()
            if not turn.cancelled():
                queue.trying -= 1
                # Each win lets one more in and each loss halves them, so losses are no more than wins.
                queue.width = max(queue.width // 2, 1) if contender.lost else queue.width + 1
                if priority is Priority.STOP:
                    queue.width = min(queue.width, _STOPS_AT_ONCE)
                queue.advance()
                if not queue.trying:
                    del self._queues[name]
