"""How far behind the reconciler is, over all tenants."""

import asyncio
from typing import NamedTuple

from rescind_fence.store.agenda import BAND, Lane
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Due, Overdue, Queued, each, one

# Of one partition. With more lanes due than this, the count of checks is a lower bound.
_LANES = 128


class Backlog(NamedTuple):
    waiting: int
    oldest_seconds: float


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
    reads = [Queued(partition.log), Queued(partition.outbox), Overdue(partition.chores, BAND)]
    reads += (Overdue(Lane.parse(lane).queue(partition), BAND) for lane, _ in lanes)
    log, outbox, chores, *checks = await store.read(
        partition, each([one(r, list[int]) for r in reads]), "either"
    )
    return {"journal": [log], "events": [outbox], "sweeps": [chores], "checks": checks}
