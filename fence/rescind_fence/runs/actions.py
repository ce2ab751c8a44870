"""Opening, checking, keeping alive and closing runs."""

import asyncio
from collections import defaultdict
from functools import partial

from rescind_fence import limits, moments
from rescind_fence.groups import current
from rescind_fence.groups import records as groups
from rescind_fence.intents import records as intents
from rescind_fence.intents.model import Revocation
from rescind_fence.refusals import Decision
from rescind_fence.runs import records, rules
from rescind_fence.runs.model import CheckRun, CloseRun, Heartbeat, NoteLearned, Opened, OpenRun, Pulse, Watch
from rescind_fence.runs.rules import Situation
from rescind_fence.store.keys import IntentKeys, PartitionKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Equals, Keep, Txn, each, together

_MISSED_PER_PARTITION = 200


async def open_run(store: Store, origin: Origin, request: OpenRun) -> Opened:
    keys = store.intent(origin.principal.tenant, request.intent)
    query = together(
        intents.state(keys, request.scope),
        intents.past_version(keys, request.version),
        records.lease(keys.partition.lease(keys.tenant, origin.principal.actor, request.session)),
        records.run(keys, origin.request),
    )
    decide = partial(rules.open_run, keys, origin, request)
    return await store.transact(
        keys.partition,
        partial(current.read, store, keys, query),
        decide,
        origin,
        once=Opened,
        essential=False,
    )


async def check(store: Store, origin: Origin, request: CheckRun) -> Decision | None:
    actor, authority = origin.principal.actor, request.authority
    keys = store.intent(origin.principal.tenant, authority.intent)
    standing = await current.read(store, keys, records.standing(keys, actor, authority, request.scope))
    return rules.judge(actor, authority, standing)


async def note_learned(store: Store, origin: Origin, request: NoteLearned) -> None:
    keys = store.intent(origin.principal.tenant, request.name.intent)
    load = partial(situation, store, keys, request.name.run)
    decide = partial(rules.note_learned, keys, origin, request)
    await store.transact(keys.partition, load, decide, origin, once=type(None))


async def close(store: Store, origin: Origin, request: CloseRun) -> Revocation | None:
    keys = store.intent(origin.principal.tenant, request.name.intent)
    load = partial(situation, store, keys, request.name.run)
    return await store.transact(keys.partition, load, partial(rules.close, keys, origin, request), origin)


async def situation(store: Store, keys: IntentKeys, run: str) -> Situation:
    stored, epoch = await current.read(store, keys, together(records.run(keys, run), intents.epoch(keys)))
    if stored is None or epoch is None:
        return Situation(None)
    authority = stored.record.authority
    if epoch == authority.epoch:
        return Situation(stored, epoch)
    query = together(intents.epoch(keys), intents.revocations_after(keys, authority.scope, authority.epoch))
    epoch, revocations = await store.read(keys.partition, query)
    return Situation(stored, epoch or 0, revocations[0] if revocations else None)


async def heartbeat(store: Store, origin: Origin, request: Heartbeat) -> Pulse:
    watched: dict[PartitionKeys, list[tuple[IntentKeys, Watch]]] = defaultdict(list)
    for watch in request.watches:
        keys = store.intent(origin.principal.tenant, watch.intent)
        watched[keys.partition].append((keys, watch))
    pulses = await asyncio.gather(*(_beat(store, origin, request, *group) for group in watched.items()))
    missed = [item for pulse in pulses for item in pulse.missed]
    carried = limits.fit(missed)
    return Pulse(
        [lease for pulse in pulses for lease in pulse.lost_leases],
        carried,
        more=len(carried) < len(missed) or any(pulse.more for pulse in pulses),
    )


async def _beat(
    store: Store,
    origin: Origin,
    request: Heartbeat,
    partition: PartitionKeys,
    watches: list[tuple[IntentKeys, Watch]],
) -> Pulse:
    key = partition.lease(origin.principal.tenant, origin.principal.actor, request.session)
    lifetime = moments.from_seconds(request.lease_seconds)
    leases = list({watch.lease for _, watch in watches})
    renewals = [Txn([Equals(key, None, lease)], [Keep(key, lease, lifetime)]) for lease in leases]
    renewed, epochs, any_group_stop = await asyncio.gather(
        asyncio.gather(*(store.commit(partition, txn, deadline=origin.deadline) for txn in renewals)),
        store.read(partition, each([intents.epoch(keys) for keys, _ in watches])),
        store.read(partition, groups.ever_stopped(partition, origin.principal.tenant)),
    )
    wanted: list[tuple[IntentKeys, int]] = []
    for (keys, watch), epoch in zip(watches, epochs, strict=True):
        unseen = range(watch.epoch + 1, (epoch or 0) + 1)
        wanted += ((keys, at) for at in unseen[: _MISSED_PER_PARTITION - len(wanted)])
    found = await store.read(partition, each([intents.revocation(*w) for w in wanted])) if wanted else []
    missed = [
        (keys.id, revocation) for (keys, _), revocation in zip(wanted, found, strict=True) if revocation
    ]
    if any_group_stop:
        # Told as they are. Taking them in here would hold up the renewal behind a write for each intent.
        joined = await store.read(partition, each([groups.memberships(keys) for keys, _ in watches]))
        for (keys, _), memberships in zip(watches, joined, strict=True):
            missed += ((keys.id, stop) for membership in memberships for stop in membership.pending)
    return Pulse(
        [lease for lease, kept in zip(leases, renewed, strict=True) if not kept],
        missed,
        more=len(wanted) == _MISSED_PER_PARTITION,
    )
