"""How far behind the reconciler is, over all tenants."""

import asyncio
import time
from collections import defaultdict, deque
from typing import NamedTuple

from rescind_fence.records import recovery as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, each, one, together
from rescind_fence.transactions.jobs import BAND, Lane
from rescind_fence.transactions.steps import Due, Overdue, Queued

# Of one partition. With more lanes due than this, the count of checks is a lower bound.
_LANES = 128
# Looks that are remembered for one partition. Past that, the age that they give is only too low.
_LOOKS = 256


class Backlog(NamedTuple):
    waiting: int
    oldest_seconds: float


class JournalLag:
    """The log's entries carry no time, so their age counts from the first look that found them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # How far each partition had come, and when.
        self._looks: dict[int, deque[tuple[int, float]]] = defaultdict(deque)

    async def look(self) -> Backlog:
        found = await asyncio.gather(*map(self._of, self._store.partitions))
        return Backlog(sum(waiting for waiting, _ in found), max(age for _, age in found))

    async def _of(self, partition: PartitionKeys) -> Backlog:
        reads = together(records.continuity(partition), one(Queued(partition.log), list[int]))
        state, (waiting, _) = await self._store.read(partition, reads, "either")
        looks, now = self._looks[partition.number], time.monotonic()
        if not waiting or (looks and looks[-1][0] > state.position):
            looks.clear()
        while looks and looks[0][0] <= state.journalled:
            looks.popleft()
        if waiting and len(looks) < _LOOKS:
            looks.append((state.position, now))
        return Backlog(waiting, now - looks[0][1] if looks else 0)


async def by_queue(store: Store) -> dict[str, Backlog]:
    found = await asyncio.gather(*(_of(store, partition) for partition in store.partitions))
    backlogs = {}
    for queue in found[0]:
        parts = [part for queues in found for part in queues[queue]]
        oldest = max((age for _, age in parts), default=0)
        backlogs[queue] = Backlog(sum(count for count, _ in parts), oldest / 1000)
    return backlogs


async def _of(store: Store, partition: PartitionKeys) -> dict[str, list[list[int]]]:
    lanes = await store.read(partition, one(Due(partition.lanes, BAND, _LANES), list), "either")
    reads = [Queued(partition.outbox), Overdue(partition.jobs, BAND)]
    reads += (Overdue(Lane.parse(lane).queue(partition), BAND) for lane, _ in lanes)
    outbox, jobs, *checks = await store.read(partition, each([one(r, list[int]) for r in reads]), "either")
    return {"events": [outbox], "sweeps": [jobs], "checks": checks}
