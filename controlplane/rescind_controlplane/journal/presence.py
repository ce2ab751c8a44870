"""A replica's traces in Redis: a timestamp on each partition once a second, and its id while it runs.

They show afterwards whether Redis is as it was last seen, and who could have answered a stop.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from rescind_fence.errors import RescindError
from rescind_fence.records import recovery as records
from rescind_fence.requests import Priority
from rescind_fence.rules.recovery import REPLICA_REMEMBERED
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store, Unverified
from rescind_fence.transactions import PartitionKeys, Txn, one
from rescind_fence.transactions.steps import Add, Prune, Remove, Unexpired

_SECONDS = 1.0
_MOST_REPLICAS = 1000


class LastStamp(NamedTuple):
    primary: str
    # A time no later than the write: `stamp` on Redis's clock, and `began` on this replica's.
    stamp: int
    began: float


class Presence:
    def __init__(
        self, store: Store, id: str, lifetime: float, clock: Callable[[], float], holds: Callable[[int], bool]
    ) -> None:
        self._store, self._id, self._lifetime, self._clock = store, id, lifetime, clock
        self._holds = holds
        self._reached: dict[int, tuple[str, float]] = {}
        self._key = store.home.key("replicas")
        # This replica's latest stamp on each partition.
        self.stamps: dict[int, LastStamp] = {}
        # The replicas seen at the last read, when that was, and whether `newly_seen` has yet to return them.
        self._present: list[str] = []
        self._looked, self._new = 0.0, False
        self._left = False

    async def run(self, on_stamped: Callable[[], None]) -> None:
        queue_as(Priority.REPORT, "")
        while not self._left:
            await asyncio.gather(self._announce(), *map(self.stamp, self._store.partitions))
            on_stamped()
            await asyncio.sleep(_SECONDS)

    def last_seen(self, id: str) -> float:
        return self._looked if id in self._present else 0

    def newly_seen(self) -> list[str]:
        new, self._new = self._new, False
        return self._present if new else []

    async def leave(self) -> None:
        self._left = True
        with contextlib.suppress(RescindError):
            gone = Txn(writes=[Remove(self._key, self._id)], unlogged=True)
            await self._store.commit(self._store.home, gone, when="either")

    def is_recent(self, latest: LastStamp) -> bool:
        return self._clock() - latest.began < _SECONDS

    def reaches(self, partition: int, primary: str) -> bool:
        """Whether this replica has lately reached that primary, even if the partition is unverified there."""
        identity, at = self._reached.get(partition, ("", 0.0))
        return identity == primary and self._clock() - at < 3 * _SECONDS

    async def stamp(self, partition: PartitionKeys) -> None:
        store, known, number = self._store, self._store.router.known, partition.number
        began, now = self._clock(), store.now()
        # Without a lease, a replica that has left may have been promoted unseen.
        writes = records.stamp(
            partition, known.online.get(number, ()), now + REPLICA_REMEMBERED, forgetting=self._holds(number)
        )
        with contextlib.suppress(RescindError):
            with contextlib.suppress(Unverified):
                await store.commit(partition, Txn(writes=writes, unlogged=True))
                self.stamps[number] = LastStamp(known.primary[number], now, began)
            self._reached[number] = known.primary[number], began

    async def _announce(self) -> None:
        store = self._store
        writes = [Add(self._key, self._id, store.now() + int(self._lifetime * 1000)), Prune(self._key)]
        with contextlib.suppress(RescindError):
            await store.commit(store.home, Txn(writes=writes, unlogged=True), when="either")
            self._present = await store.read(
                store.home, one(Unexpired(self._key, _MOST_REPLICAS), list), "either"
            )
            self._looked, self._new = self._clock(), True
