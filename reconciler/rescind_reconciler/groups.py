"""Finishing a group's stop: copies that a dead replica left unmade, and members not yet reached."""

import asyncio

from rescind_fence.groups import actions, current, records
from rescind_fence.operations import records as operations
from rescind_fence.operations.model import State
from rescind_fence.store import index
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Members, one, together
from rescind_fence.tasks import slots
from rescind_reconciler.claims import Claim
from rescind_reconciler.pacing import Pacing

_BATCH = 32


async def copy(store: Store, pacing: Pacing, claim: Claim) -> None:
    if fence := await store.read(store.home, records.original(claim.job.tenant, claim.job.owner)):
        await actions.spread(store, claim.job.tenant, fence)


async def walk(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Give each member its own revocation, and so its sweep. Slots and open operations go first."""
    partition, (_, tenant, group, _) = claim.partition, claim.job
    query = together(records.copies(partition, tenant, [group]), records.walked(partition, tenant, group))
    [fence], (generation, entry) = await store.read(partition, query)
    if fence is None or (stop := fence.last_stop) is None or (generation == stop.generation and not entry):
        return None

    spans = [
        slots.ALL,
        *(index.starting(operations.listing_prefix(s)) for s in (State.IN_FLIGHT, State.AMBIGUOUS)),
        records.members(group),
    ]
    spans = index.resume(spans, index.cursor(entry) if generation == stop.generation else None)
    batch = await store.read(partition, one(Members(partition.intents(tenant), spans, _BATCH), list))
    intents = {found.rpartition("\0")[2] for found in batch}
    await asyncio.gather(*(current.catch_up(store, store.intent(tenant, intent)) for intent in intents))

    more = len(batch) == _BATCH
    reached = stop.generation, batch[-1] if more else ""
    saved = await store.commit(
        partition, records.save_walked(partition, tenant, group, (generation, entry), reached)
    )
    return store.now() if more or not saved else None
