"""Finishing a group's stop: copies that a dead replica left unmade, and members not yet reached."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from rescind_fence import scopes, timestamps, tracing
from rescind_fence.actions import group_summaries
from rescind_fence.actions import groups as actions
from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged
from rescind_fence.model.operations import State
from rescind_fence.records import group_summaries as summaries
from rescind_fence.records import groups as records
from rescind_fence.records import intents, operations, task_slots
from rescind_fence.rules import groups as rules
from rescind_fence.rules import sweeps
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Query, Txn, constant, index, queries, together
from rescind_fence.transactions.jobs import Job
from rescind_reconciler.claims import Claim
from rescind_reconciler.pacing import Pacing

log = logging.getLogger("rescind.reconciler")

# Members that are read and written together. A set holds Redis, and the event loop, for a few milliseconds.
_SET = 8
# Members in one step of a job.
_TRIAGED, _WALKED = 32, 256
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
    listed = queries.members(partition.intents(tenant), spans, _TRIAGED)
    query = together(records.copies(partition, tenant, [group]), listed)
    [fence], batch = await store.read(partition, query)
    if fence is None or (stop := fence.last_stop) is None:
        return

    turn = partial(records.triage_turn, stop)
    found = _members(store, tenant, batch)
    await _catch_up(store, pacing, found, sweep=False)
    txn = Txn()
    if phase:
        joined = await read_each(store, [(keys, records.memberships(keys)) for keys in found])
        for keys, memberships in zip(found, joined, strict=True):
            own = () if isinstance(memberships, Damaged) else (m for m in memberships if m.group == group)
            jobs = (intents.reconciliation(keys, membership.epoch) for membership in own)
            txn.write(*(job.bring_forward(partition.jobs, turn(phase)) for job in jobs))
    phase, cursor = (phase, index.cursor(batch[-1])) if len(batch) == _TRIAGED else (phase + 1, "")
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
    batch = await store.read(partition, queries.members(partition.intents(tenant), spans, _WALKED))
    await _catch_up(store, pacing, _members(store, tenant, batch), sweep=True)

    more = len(batch) == _WALKED
    reached = stop.generation, batch[-1] if more else ""
    saved = await store.commit(
        partition, records.save_walked(partition, tenant, group, (generation, entry), reached)
    )
    return store.now() if more or not saved else None


def _members(store: Store, tenant: str, entries: Sequence[str]) -> list[IntentKeys]:
    return [store.intent(tenant, id) for id in dict.fromkeys(index.name_in(entry) for entry in entries)]


async def _catch_up(store: Store, pacing: Pacing, members: Sequence[IntentKeys], *, sweep: bool) -> None:
    """Apply all pending stops. With `sweep`, a member that has nothing open is then done with."""
    while members:
        again: list[IntentKeys] = []
        era = await store.read(members[0].partition, summaries.era(members[0].partition, members[0].tenant))
        for start in range(0, len(members), _SET):
            again += await _apply_stops(store, pacing, members[start : start + _SET], sweep, era)
        # These come last, and so hold up no other. Their sweeps are left to jobs, which assume nothing.
        members, sweep = again, False


async def _apply_stops(
    store: Store, pacing: Pacing, members: Sequence[IntentKeys], sweep: bool, era: int
) -> list[IntentKeys]:
    """Apply each member's oldest pending stop. Returns those that were refused, or have another."""

    def query(keys: IntentKeys) -> Query[tuple[intents.State, sweeps.Leftovers | None]]:
        leftovers: Query[Any] = sweeps.leftovers(keys) if sweep else constant(None)
        return together(intents.state(keys, scopes.ROOT, holds=False), leftovers)

    found = await read_each(store, [(keys, query(keys)) for keys in members])
    stops, again, now = [], [], store.now()
    for keys, member in zip(members, found, strict=True):
        if isinstance(member, Damaged) and sweep:
            # It may be just a task that is damaged.
            again.append(keys)
        elif isinstance(member, Damaged):
            # The group's fence holds it all the same, and the stop is applied when it can next be read.
            log.error("a group's stop goes on past the intent %r: %s", member.name, member.why)
            await group_summaries.remove(store, keys)
        elif stop := rules.apply_stop(keys, member[0], now):
            stops.append(stop)
            if member[1]:
                _sweep(pacing, *stop, member[1])

    await group_summaries.add_to_stops(store, era, stops)
    won = await asyncio.gather(*(store.commit(edit.keys.partition, txn) for edit, txn in stops))
    for (edit, _), applied in zip(stops, won, strict=True):
        if not applied or sum(len(membership.pending) for membership in edit.state.groups) > 1:
            again.append(edit.keys)
    return again


def _sweep(pacing: Pacing, edit: Edit, stop: Txn, found: sweeps.Leftovers) -> None:
    if cause := edit.revocation:
        look_again = edit.now + pacing.slow_backoff(edit.now - timestamps.from_date(cause.at))
        with tracing.continuing("reconcile", cause.traceparent or "", intent=edit.keys.id, epoch=cause.epoch):
            sweeps.finish_with(stop, edit, cause, found, look_again)
