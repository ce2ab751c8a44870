"""How far behind the reconciler is, over all tenants."""

import asyncio

from rescind_fence import measures
from rescind_fence.measures import Reading
from rescind_fence.recovery import actions as recovery
from rescind_fence.store.agenda import BAND, Lane
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Due, Overdue, Queued, each, one

# Of one partition. With more lanes due than this, the count of checks is a lower bound.
_LANES = 128


async def measure(store: Store) -> list[Reading]:
    found = await asyncio.gather(*(_of(store, partition) for partition in store.partitions))
    partitions = await recovery.status(store)
    readings = [measures.CLOSED.of(sum(bool(p.closed) or not p.verified for p in partitions))]
    for queue in found[0]:
        parts = [part for queues in found for part in queues[queue]]
        readings.append(measures.BACKLOG.of(sum(count for count, _ in parts), queue))
        readings.append(measures.BACKLOG_AGE.of(max((age for _, age in parts), default=0) / 1000, queue))
    return readings


async def _of(store: Store, partition: PartitionKeys) -> dict[str, list[list[int]]]:
    lanes = await store.read(partition, one(Due(partition.lanes, BAND, _LANES), list), "either")
    reads = [Queued(partition.log), Queued(partition.outbox), Overdue(partition.chores, BAND)]
    reads += (Overdue(Lane.parse(lane).queue(partition), BAND) for lane, _ in lanes)
    log, outbox, chores, *checks = await store.read(
        partition, each([one(r, list[int]) for r in reads]), "either"
    )
    return {"journal": [log], "events": [outbox], "sweeps": [chores], "checks": checks}
