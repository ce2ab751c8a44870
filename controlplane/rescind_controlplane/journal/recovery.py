"""Watches one partition, and reopens it after a change of primary or a loss of data."""

import asyncio
import logging
import time

from rescind_controlplane.journal.jetstream import WriteConflict
from rescind_controlplane.journal.lease import Lease
from rescind_controlplane.journal.restoration import Restoration
from rescind_controlplane.journal.stream import Stream
from rescind_controlplane.journal.writer import JournalWriter
from rescind_fence.actions import deferred_cancels
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.records import recovery as records
from rescind_fence.store.connection import REPLACED
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, Txn, one, positions
from rescind_fence.transactions.steps import Empty, Members, Remove, Span
from rescind_fence.waits import until_set

log = logging.getLogger("rescind.journal")

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 0.05
# After a loss, how long workers have to declare their operations before a retry could be admitted.
_DECLARE_SECONDS = 3.0
_ALL = Span("-", "+")


class PartitionRecovery:
    def __init__(
        self,
        store: Store,
        stream: Stream,
        lease: Lease,
        partition: PartitionKeys,
        writer: JournalWriter,
        *,
        trusting: bool,
    ) -> None:
        self._writer, self._lease = writer, lease
        self._store, self._stream, self._partition, self._trusting = store, stream, partition, trusting
        self.wake = asyncio.Event()
        # Set while it is open, or waits for an admin.
        self.settled = asyncio.Event()
        # Stops that this replica acknowledged without the journal, each with its position in the log.
        self.unjournalled: list[tuple[int, str]] = []
        # Deferred cancels that it acknowledged without the journal. Kept until applied and journalled.
        self.deferred: list[str] = []
        # Those of them that have been copied to the journal since.
        self.copied: set[str] = set()
        self._recovering = 0, 0.0

    async def run(self) -> None:
        last_error = ""
        while True:
            self.wake.clear()
            try:
                await self._check()
                last_error = ""
            except WriteConflict:
                pass
            except RescindError as error:
                self.settled.clear()
                if last_error != (last_error := str(error)):
                    level = logging.INFO if isinstance(error, Unavailable) else logging.ERROR
                    log.log(
                        level, "partition %d cannot be verified yet: %s", self._partition.number, last_error
                    )
            await asyncio.sleep(_RETRY_SECONDS)
            await until_set(self.wake, _POLL_SECONDS if self.settled.is_set() else _RETRY_SECONDS)

    async def _check(self) -> None:
        store, partition = self._store, self._partition
        state = await self._state()
        if state.verified and self._lease.fresh and self._lease.primary(partition.number) != state.identity:
            state = await self._register(state)
        if not state.verified:
            if state.needs_admin and self.settled.is_set():
                # Every request wakes this, and nothing will change until a person acts.
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self.settled.clear()
            if partition is store.home:
                await store.adopt_layout(len(store.partitions))
            await Restoration(store, self._stream, self._lease, partition, trusting=self._trusting).run()
            state = await self._state()
        if state.verified and not await self._lost_a_stop(state) and (state.closed or self.deferred):
            await self._make_waiting_cancels(state.position)
            if state.closed == records.RECOVERING and self._declared(state):
                guards = [*records.still(partition, closed=state.closed), Empty(self._waiting, _ALL)]
                # A later restoration has its own cancels to make, and its own declarations to wait for.
                guards.append(records.in_generation(partition, state.position))
                await store.commit(partition, Txn(guards, records.note(partition, closed="")))
            state = await self._state()
        if state.needs_admin and not self.settled.is_set():
            log.error("partition %d needs an admin: %s", partition.number, state.closed)
        if state.needs_admin or (state.verified and not state.closed):
            self.settled.set()
        else:
            self.settled.clear()

    async def _register(self, state: records.Continuity) -> records.Continuity:
        """Handle a primary that the register does not name: the register is new, or the primary replaced."""
        partition, lease = self._partition, self._lease
        await lease.renew()
        if not lease.primary(partition.number):
            tip = await self._stream.tip(partition.number)
            if positions.generation(tip.position) <= positions.generation(state.position):
                await lease.adopt(partition.number, state.identity)
        if lease.primary(partition.number) != state.identity:
            log.warning("partition %d: %s", partition.number, REPLACED)
            unverify = records.note(partition, primary="")
            txn = Txn(records.still(partition, primary=state.actual), unverify, unlogged=True)
            await self._store.commit(partition, txn, when="either")
        return await self._state()

    async def _state(self) -> records.Continuity:
        return await self._store.read(self._partition, records.continuity(self._partition), "either")

    @property
    def _waiting(self) -> str:
        return records.waiting_cancels(self._partition)

    def _declared(self, state: records.Continuity) -> bool:
        generation = positions.generation(state.position)
        if self._recovering[0] != generation:
            self._recovering = generation, time.monotonic()
        return state.incarnation != generation or time.monotonic() - self._recovering[1] > _DECLARE_SECONDS

    async def _make_waiting_cancels(self, position: int) -> None:
        """Apply deferred cancels, from the journal too, since a restored backup may lack some."""
        store, partition = self._store, self._partition
        await self._make(deferred := list(self.deferred))
        made = await store.read(partition, records.cancels_made(partition))
        journalled = await self._stream.cancels(partition.number, made)
        held = await store.read(partition, one(Members(self._waiting, [_ALL], 256), list))
        await self._make([*(cancel.text for cancel in journalled), *held])
        # Both are kept until the journal has the cancels that they became.
        if (journalled or deferred) and not await self._writer.through((await self._state()).position):
            raise Unavailable("the cancels that were waiting have not been journalled yet")
        # Logged after the cancels, so a Redis that has the cursor has them too.
        cursor = records.note(partition, cancels_made=journalled[-1].cursor) if journalled else []
        if not await store.commit(partition, Txn([records.in_generation(partition, position)], cursor)):
            raise Unavailable("the partition was restored again while its cancels were being made")
        del self.deferred[: len(deferred)]
        self.copied.difference_update(deferred)

    async def _make(self, cancels: list[str]) -> None:
        for cancel in dict.fromkeys(cancels):
            await deferred_cancels.make(self._store, self._partition, cancel)
            await self._store.commit(
                self._partition, Txn(writes=[Remove(self._waiting, cancel)], unlogged=True)
            )

    async def _lost_a_stop(self, state: records.Continuity) -> bool:
        """Close the partition if it lost a stop that this replica acknowledged, which no other can know."""
        store, partition, current = self._store, self._partition, positions.generation(state.position)
        stops = list(self.unjournalled)
        kept = {
            generation: await store.read(partition, records.ending(partition, generation, "kept"))
            for generation in {positions.generation(at) for at, _ in stops}
            if generation < current
        }
        lost = [what for at, what in stops if at > (kept.get(positions.generation(at), at) or 0)]
        if lost:
            # Keep any reason that another replica has recorded.
            why = records.lost_stops(lost, state.closed)
            txn = Txn(records.still(partition, closed=state.closed), records.note(partition, closed=why))
            if not await store.commit(partition, txn):
                return True
            for what in lost:
                log.error("partition %d lost %s", partition.number, what)
        self.unjournalled[: len(stops)] = [
            (at, what) for at, what in stops if positions.generation(at) >= current and at > state.journalled
        ]
        return bool(lost)
