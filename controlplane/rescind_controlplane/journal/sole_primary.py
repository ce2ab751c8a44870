"""Holding back an answer that would be false if a partition had a second primary at work."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rescind_controlplane.journal.lease import Lease
from rescind_fence.errors import Unavailable
from rescind_fence.records import recovery as records
from rescind_fence.store.script import Command
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, together

T = TypeVar("T")

# How long a request waits for a lease that is being renewed, in seconds.
_RENEWAL = 1.5


class SolePrimary:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store, self._lease = store, lease

    async def on_one_primary(self, answer: Callable[[], Awaitable[T]]) -> T:
        """Serve the request again if a primary changed meanwhile, as the checks were of the old one."""
        known = self._store.router.known
        while True:
            moves, found = known.moves, await answer()
            if moves == known.moves:
                return found

    async def under_lease(self, partition: PartitionKeys, admit: Callable[[], Awaitable[T]]) -> T:
        if not self._lease.holds(partition.number):
            await self._wait_for_lease(partition)
        admission = await admit()
        # Redis may have taken any time to answer.
        if not self._lease.holds(partition.number):
            await self._wait_for_lease(partition)
        return admission

    async def confirm(self, journalled: dict[PartitionKeys, bool], wait: float = _RENEWAL) -> None:
        """Raises unless what these partitions have said binds every primary that they have or will have."""
        unsure = [p for p, safe in journalled.items() if not (safe and self._lease.holds(p.number))]
        await asyncio.gather(*(self._confirm(p, journalled[p], wait) for p in unsure))

    async def _confirm(self, partition: PartitionKeys, journalled: bool, wait: float) -> None:
        lease = self._lease
        held = (journalled or lease.renewing) and await lease.wait_until_held(partition.number, wait)
        if held and journalled:
            return
        # A lease that is being renewed and does not hold is on another primary.
        if (held or not lease.renewing) and await self._every_replica_confirms(partition):
            return
        raise Unavailable(
            f"neither NATS nor all of Redis's replicas confirm that partition {partition.number} "
            f"has no other primary{f': {lease.problem}' if lease.problem else ''}",
            result_unknown=True,
        )

    async def _every_replica_confirms(self, partition: PartitionKeys) -> bool:
        """If every Redis replica confirms a write, none was promoted, and each has all earlier writes."""
        store, number = self._store, partition.number
        query = together(records.continuity(partition), records.last_stamp(partition))
        state, stamp = await store.read(partition, query, "either")
        online = store.router.known.online[number]
        # Any other may stand in for a primary that is still at work.
        entry = self._lease.register.of(number)
        same = state.identity == state.verified_on or (entry.alone and state.identity == entry.primary)
        restarted = stamp.unbroken and state.identity != state.actual
        if not ((same or restarted) and set(stamp.replicas) <= set(online)):
            return False
        # A replica confirms a connection's own writes, so there has to be one.
        order = Command.of(0, (), (), records.note(partition, confirmed=store.now()), when="either")
        with contextlib.suppress(Unavailable):
            await store.router.send(partition, order, essential=True, confirmations=len(online))
            return state.identity not in store.router.known.replaced.get(number, ())
        return False

    async def _wait_for_lease(self, partition: PartitionKeys) -> None:
        lease = self._lease
        # If it is Redis that is away or unverified, this says so.
        await self._store.read(partition, records.last_stamp(partition))
        if not await lease.wait_until_held(partition.number, _RENEWAL):
            why = lease.problem or "its primary is being confirmed"
            raise Unavailable(
                f"partition {partition.number} admits nothing without a lease from NATS: {why}",
                result_unknown=True,
            )
