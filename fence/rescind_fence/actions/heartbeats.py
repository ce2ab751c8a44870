"""Renews a process's leases, and tells it of the stops that it may have missed."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import msgspec

from rescind_fence import limits, timestamps
from rescind_fence.actions.registry import serves
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import NO_REVOCATIONS, Changes, Cursor, Heartbeat, HeartbeatReply, Since, Watch
from rescind_fence.records import changes, groups, intents
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, RequestContext
from rescind_fence.transactions.steps import Equals, Keep
from rescind_fence.transactions.txn import Txn, each, together

_MISSED_PER_PARTITION = 200
# How long a copy of a group's fence may have taken from being dated to being written.
_SLOW_COPY = 10_000
# For the ids of changed intents, in one answer.
_CHANGES_BYTES = 64 * limits.KIB

Watches = list[tuple[IntentKeys, Watch]]


@serves(Heartbeat)
async def heartbeat(store: Store, ctx: RequestContext, request: Heartbeat) -> HeartbeatReply:
    watched: dict[PartitionKeys, Watches] = defaultdict(list)
    for watch in request.watches:
        keys = store.intent(ctx.tenant, watch.intent)
        watched[keys.partition].append((keys, watch))

    async def beat(partition: PartitionKeys, watches: Watches) -> HeartbeatReply:
        try:
            return await _beat(store, ctx, request, partition, watches)
        except Unavailable:
            # The rest of a list must not be resent until it times out, while other leases wait.
            if len(watched) == 1 and request.renews:
                raise
            return HeartbeatReply([], [], False, tuple({watch.lease for _, watch in watches}))

    replies = await asyncio.gather(*(beat(*group) for group in watched.items()))
    missed = [item for reply in replies for item in reply.missed]
    carried = limits.fit(missed)
    return HeartbeatReply(
        [lease for reply in replies for lease in reply.lost_leases],
        carried,
        more=len(carried) < len(missed) or any(reply.more for reply in replies),
        unheard=tuple(lease for reply in replies for lease in reply.unheard),
        changes={lease: found for reply in replies for lease, found in (reply.changes or {}).items()},
    )


async def _beat(
    store: Store, ctx: RequestContext, request: Heartbeat, partition: PartitionKeys, watches: Watches
) -> HeartbeatReply:
    key = partition.lease(ctx.tenant, ctx.actor, request.session)
    lifetime = timestamps.from_seconds(request.lease_seconds)
    leases = list({watch.lease for _, watch in watches})
    renewals = {
        lease: Txn([Equals(key, None, lease)], [Keep(key, lease, lifetime)], unlogged=True)
        for lease in (leases if request.renews else ())
    }
    followed = [lease for lease in leases if lease in request.since]
    listed = [(keys, watch) for keys, watch in watches if watch.epoch < NO_REVOCATIONS]
    progress = (
        changes.progress(partition, ctx.tenant)
        if followed
        else groups.changed_at(partition, ctx.tenant).map(lambda at: changes.Progress(0, None, 0, at))
    )
    # In one read, so that the cursor is never ahead of the epochs.
    query = together(progress, each([intents.epoch(keys) for keys, _ in listed]))
    renewed, (reached, epochs) = await asyncio.gather(
        asyncio.gather(*(store.commit(partition, txn, deadline=ctx.deadline) for txn in renewals.values())),
        store.read(partition, query),
    )
    quiet_for = store.now() - reached.groups_changed_at
    missed, more = await _revocations(store, partition, listed, epochs)
    # A run that has heard no answer since an older change has lost its lease, and stopped for that.
    if listed and quiet_for < 2 * lifetime + _SLOW_COPY:
        missed += await _group_stops(store, partition, listed)
    cursor = _cursor(reached, quiet_for)
    found, room = {}, _CHANGES_BYTES // max(len(request.since), 1)
    for lease in followed:
        changed = await _changed(store, partition, ctx.tenant, request.since[lease], cursor)
        fits = not changed or len(msgspec.json.encode(changed)) <= room
        found[lease] = Changes(cursor, changed if fits else None)
    lost = [lease for lease, kept in zip(renewals, renewed, strict=True) if not kept]
    return HeartbeatReply(lost, missed, more, changes=found)


async def _revocations(
    store: Store, partition: PartitionKeys, listed: Watches, epochs: list[int | None]
) -> tuple[list[tuple[str, Revocation]], bool]:
    """Those that the process has not heard of, and whether there may be more."""
    wanted: list[tuple[IntentKeys, int]] = []
    for (keys, watch), epoch in zip(listed, epochs, strict=True):
        unseen = range(watch.epoch + 1, (epoch or 0) + 1)
        wanted += ((keys, at) for at in unseen[: _MISSED_PER_PARTITION - len(wanted)])
    found = await store.read(partition, each([intents.revocation(*w) for w in wanted])) if wanted else []
    missed = [(keys.id, made) for (keys, _), made in zip(wanted, found, strict=True) if made]
    return missed, len(wanted) == _MISSED_PER_PARTITION


async def _group_stops(
    store: Store, partition: PartitionKeys, listed: Watches
) -> list[tuple[str, Revocation]]:
    """Told as they are. Applying them here would hold up the renewal behind a write for each intent."""
    joined = await store.read(partition, each([groups.memberships(keys) for keys, _ in listed]))
    return [
        (keys.id, stop)
        for (keys, _), memberships in zip(listed, joined, strict=True)
        for membership in memberships
        for stop in membership.pending
    ]


def _cursor(reached: changes.Progress, quiet_for: int) -> Cursor | None:
    # Two changes to groups can bear the same time, so a time tells them apart only once both have arrived.
    if reached.announced is None or quiet_for < _SLOW_COPY:
        return None
    return Cursor(reached.generation, reached.announced, reached.noted, reached.groups_changed_at)


async def _changed(
    store: Store, partition: PartitionKeys, tenant: str, since: Since, new: Cursor | None
) -> list[str] | None:
    """None if any intent may have been stopped, or if it would cost more to say which."""
    if (old := since.cursor) is None or new is None:
        return None
    if old == new:
        return []
    events = new.announced - old.announced
    if 0 < events <= since.most and new == old._replace(announced=new.announced, noted=old.noted + events):
        # Damaged topics must not cost anyone a lease.
        with suppress(RescindError):
            return await store.read(partition, changes.between(partition, tenant, old, new))
    return None
