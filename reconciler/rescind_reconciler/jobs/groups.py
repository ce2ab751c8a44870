"""Finishing a group's stop: copies that a dead replica left unmade, and members not yet reached."""

import logging
from functools import partial

from rescind_fence.actions import current_state
from rescind_fence.actions import groups as actions
from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.model.operations import State
from rescind_fence.records import groups as records
from rescind_fence.records import intents, operations, task_slots
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Txn, constant, index, queries, together
from rescind_fence.transactions.jobs import Job
from rescind_reconciler.claims import Claim, a_few_at_a_time
from rescind_reconciler.pacing import Pacing

log = logging.getLogger("rescind.reconciler")

_BATCH = 32
# What cannot wait for the walk, most urgent first. Each is in a partition's listing of a tenant.
_URGENT = [
    task_slots.ALL,
    index.starting(operations.OPEN_IRREVERSIBLE),
    index.starting(operations.listing_prefix(State.IN_FLIGHT)),
    # Last, since it has every failed call too, and those need nothing.
    index.starting(operations.listing_prefix(State.AMBIGUOUS)),
]


async def copy(store: Store, pacing: Pacing, claim: Claim) -> None:
    if fence := await store.read(store.home, records.original(claim.job.tenant, claim.job.owner)):
        await actions.spread(store, claim.job.tenant, fence)


async def triage(store: Store, pacing: Pacing, claim: Claim) -> None:
    """Bring a stop to the members that hold slots or have open operations, and put their sweeps in front."""
    partition, (_, tenant, group, place) = claim.partition, claim.job
    phase, cursor = int(place.partition(".")[0]), place.partition(".")[2]
    spans = index.resume([_URGENT[phase]], cursor or None)
    query = together(
        records.copies(partition, tenant, [group]), queries.members(partition.intents(tenant), spans, _BATCH)
    )
    [fence], batch = await store.read(partition, query)
    if fence is None or (stop := fence.last_stop) is None:
        return

    turn = partial(records.triage_turn, stop)
    members = [store.intent(tenant, intent) for intent in {entry.rpartition("\0")[2] for entry in batch}]
    found = await a_few_at_a_time(partial(_catch_up, store), members)
    txn = Txn()
    for keys, joined in zip(members, found, strict=True):
        sweeps = (intents.reconciliation(keys, m.epoch) for m in joined if m.group == group and phase)
        txn.write(*(job.bring_forward(partition.jobs, turn(phase)) for job in sweeps))
    phase, cursor = (phase, index.cursor(batch[-1])) if len(batch) == _BATCH else (phase + 1, "")
    if phase < len(_URGENT):
        txn.write(Job("triage", tenant, group, f"{phase}.{cursor}").schedule(partition.jobs, turn(phase) + 1))
    await store.commit(partition, txn)


async def walk(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Give each member its own revocation, and so its sweep."""
    partition, (_, tenant, group, _) = claim.partition, claim.job
    query = together(records.copies(partition, tenant, [group]), records.walked(partition, tenant, group))
    [fence], (generation, entry) = await store.read(partition, query)
    if fence is None or (stop := fence.last_stop) is None or (generation == stop.generation and not entry):
        return None

    spans = index.resume(
        [records.members(group)], index.cursor(entry) if generation == stop.generation else None
    )
    batch = await store.read(partition, queries.members(partition.intents(tenant), spans, _BATCH))
    members = [store.intent(tenant, found.rpartition("\0")[2]) for found in batch]
    await a_few_at_a_time(partial(_catch_up, store), members)

    more = len(batch) == _BATCH
    reached = stop.generation, batch[-1] if more else ""
    saved = await store.commit(
        partition, records.save_walked(partition, tenant, group, (generation, entry), reached)
    )
    return store.now() if more or not saved else None


async def _catch_up(store: Store, keys: IntentKeys) -> list[records.Membership]:
    found = await unless_damaged(keys.id, current_state.read_with_groups(store, keys, constant(None)))
    if isinstance(found, Damaged):
        # The group's fence holds it all the same, and the stop is applied when it can next be read.
        log.error("a group's stop goes on past the intent %r: %s", found.name, found.why)
        return []
    return found[0]
