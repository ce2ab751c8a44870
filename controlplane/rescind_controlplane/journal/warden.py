"""Sees one partition from a change of primary until it is open again."""

import asyncio
import contextlib
import logging
import time

from rescind_controlplane.journal.restoration import Restoration
from rescind_controlplane.journal.scribe import Scribe
from rescind_controlplane.journal.stream import Overtaken, Stream
from rescind_fence.errors import NotFound, RescindError, Unavailable
from rescind_fence.intents import actions as intents
from rescind_fence.recovery import records
from rescind_fence.recovery.records import Continuity
from rescind_fence.recovery.waiting import WaitingCancel
from rescind_fence.store import codec, positions
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Empty, Members, Remove, Span, Txn, one

log = logging.getLogger("rescind.journal")

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 0.05
# After a loss, how long workers have to declare their operations before a retry could be admitted.
_DECLARE_SECONDS = 3.0
_ALL = Span("-", "+")


class Warden:
    def __init__(
        self, store: Store, stream: Stream, partition: PartitionKeys, scribe: Scribe, *, trusting: bool
    ) -> None:
        self._scribe = scribe
        self._store, self._stream, self._partition, self._trusting = store, stream, partition, trusting
        self.wake = asyncio.Event()
        # Set while it is open, or waits for an admin.
        self.settled = asyncio.Event()
        # Stops that this replica acknowledged without the journal, by position.
        self.unjournalled: dict[int, str] = {}
        self._recovering = 0, 0.0

    async def run(self) -> None:
        complaint = ""
        while True:
            self.wake.clear()
            try:
                await self._tend()
                complaint = ""
            except Overtaken:
                pass
            except RescindError as error:
                self.settled.clear()
                if complaint != (complaint := str(error)):
                    level = logging.INFO if isinstance(error, Unavailable) else logging.ERROR
                    log.log(
                        level, "partition %d cannot be verified yet: %s", self._partition.number, complaint
                    )
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self.settled.is_set() else _RETRY_SECONDS):
                    await self.wake.wait()

    async def _tend(self) -> None:
        store, partition = self._store, self._partition
        state = await self._state()
        if not state.verified:
            if state.needs_admin and self.settled.is_set():
                # Every request wakes this, and nothing will change until a person acts.
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self.settled.clear()
            if partition is store.home:
                await store.adopt_layout(len(store.partitions))
            await Restoration(store, self._stream, partition, trusting=self._trusting).run()
            state = await self._state()
        if state.verified and not await self._lost_a_stop(state) and state.closed:
            await self._make_waiting_cancels()
            if state.closed == records.RECOVERING and self._declared(state):
                guards = [*records.still(partition, closed=state.closed), Empty(self._waiting, _ALL)]
                await store.commit(partition, Txn(guards, records.note(partition, closed="")))
            state = await self._state()
        if state.needs_admin and not self.settled.is_set():
            log.error("partition %d needs an admin: %s", partition.number, state.closed)
        (
            self.settled.set
            if state.needs_admin or (state.verified and not state.closed)
            else self.settled.clear
        )()

    async def _state(self) -> Continuity:
        return await self._store.read(self._partition, records.continuity(self._partition), "either")

    @property
    def _waiting(self) -> str:
        return records.waiting_cancels(self._partition)

    def _declared(self, state: Continuity) -> bool:
        generation = positions.generation(state.position)
        if self._recovering[0] != generation:
            self._recovering = generation, time.monotonic()
        return state.incarnation != generation or time.monotonic() - self._recovering[1] > _DECLARE_SECONDS

    async def _make_waiting_cancels(self) -> None:
        """From the journal too, since a backup may have been restored over those that Redis was holding."""
        store, partition = self._store, self._partition
        journalled = await self._stream.cancels(partition.number)
        held = await store.read(partition, one(Members(self._waiting, [_ALL], 256), list))
        for cancel in dict.fromkeys([*(text for _, text in journalled), *held]):
            with contextlib.suppress(NotFound):
                await intents.cancel(store, *codec.parser(WaitingCancel)(cancel).to_make())
            await store.commit(partition, Txn(writes=[Remove(self._waiting, cancel)], fleeting=True))
        # Kept there until the journal has the cancels that they became.
        if journalled:
            position = (await self._state()).position
            if not await self._scribe.through(position):
                raise Unavailable("the cancels that were waiting have not been journalled yet")
            await self._stream.drop_cancels(partition.number, journalled[-1][0])

    async def _lost_a_stop(self, state: Continuity) -> bool:
        """Nobody but the replica that acknowledged it can know."""
        store, partition = self._store, self._partition
        for position, what in list(self.unjournalled.items()):
            generation = positions.generation(position)
            if generation == positions.generation(state.position):
                if position <= state.journalled:
                    del self.unjournalled[position]
                continue
            if position > (await store.read(partition, records.ending(partition, generation, "kept")) or 0):
                why = f"{what} was acknowledged without the journal, and has been lost. Make it again, then: "
                await store.commit(
                    partition,
                    Txn(writes=records.note(partition, closed=why + "rescind recover --accept-loss")),
                )
                log.error("partition %d lost %s", partition.number, what)
                del self.unjournalled[position]
                return True
            del self.unjournalled[position]
        return False
