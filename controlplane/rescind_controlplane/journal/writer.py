"""Copies one partition's log into the journal, in order. Any number of replicas may do so at once."""

import asyncio
import logging
import time

from rescind_controlplane.journal.jetstream import WriteConflict
from rescind_controlplane.journal.stream import Stream, Tip
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.records import recovery as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, Txn, one, positions, together
from rescind_fence.transactions.steps import AtMost, Logged, Trim
from rescind_fence.waits import until_set

log = logging.getLogger("rescind.journal")

_PAGE_ENTRIES, _PAGE_BYTES = 256, 512 * 1024
# How long ordinary transactions gather into a page; how often to look for those of a replica that died;
# and how often to make sure that the journal still has what it had. All are in seconds.
_GATHER, _POLL, _AUDIT = 0.05, 1.0, 10.0


class JournalWriter:
    def __init__(self, store: Store, stream: Stream, partition: PartitionKeys) -> None:
        self._store, self._stream, self._partition = store, stream, partition
        self._tip: Tip | None = None
        self._audited = 0.0
        self._waiting: list[tuple[int, asyncio.Future[bool]]] = []
        # Set when this replica has logged something, and when a caller is waiting for the copy.
        self.written, self._awaited = asyncio.Event(), asyncio.Event()

    async def through(self, position: int) -> bool:
        """Try once to bring the journal up to a position, and return whether it got there."""
        if self._has(position):
            return True
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.append((position, done))
        self.written.set()
        self._awaited.set()
        return await done

    async def run(self) -> None:
        last_error = ""
        while True:
            await _wait(self.written, _POLL)
            await _wait(self._awaited, _GATHER)
            self.written.clear()
            self._awaited.clear()
            waiting, self._waiting = self._waiting, []
            try:
                await self._copy(waiting)
                last_error = ""
            except RescindError as error:
                self._tip = None
                if last_error != (last_error := str(error)) and not isinstance(error, Unavailable):
                    log.error("%s", last_error)
            finally:
                self._answer(waiting, given_up=True)

    def _has(self, position: int) -> bool:
        # A position in an earlier generation may be among what was lost.
        tip = self._tip.position if self._tip else -1
        return position <= tip and positions.generation(position) == positions.generation(tip)

    def _answer(self, waiting: list[tuple[int, asyncio.Future[bool]]], *, given_up: bool = False) -> None:
        for position, done in waiting:
            if not done.done() and (self._has(position) or given_up):
                done.set_result(self._has(position))

    async def _copy(self, waiting: list[tuple[int, asyncio.Future[bool]]]) -> None:
        if time.monotonic() - self._audited > _AUDIT:
            self._tip = None
        while True:
            try:
                if not await self._page(waiting):
                    return
            except WriteConflict:
                self._tip = None

    async def _page(self, waiting: list[tuple[int, asyncio.Future[bool]]]) -> bool:
        """Copy one page, and return whether there is more."""
        store, partition, fresh = self._store, self._partition, self._tip is None
        if (tip := self._tip) is None:
            tip, self._audited = await self._stream.tip(partition.number), time.monotonic()
        read = Logged(partition.log, tip.position, _PAGE_ENTRIES, _PAGE_BYTES)
        state, entries = await store.read(partition, together(records.continuity(partition), one(read, list)))
        if tip.position > state.position:
            # Redis has gone back without a change of primary. Its next call will see that, and close it.
            store.router.known.seen[partition.number] = tip.position
            raise Unavailable("the journal is ahead of Redis")
        if not fresh and state.journalled > tip.position:
            tip = Tip(state.journalled, state.page)
        after = entries[0][0] - 1 if entries else state.position
        if after > tip.position and not fresh:
            raise WriteConflict
        self._tip = tip
        if state.position > tip.position:
            # With no entries, it marks how far Redis has come: pages have expired, or been lost.
            last = entries[-1][0] if entries else after
            tip = self._tip = await self._stream.append(partition.number, tip, after, last, entries)
        # Also those that came meanwhile, or they would wait for as long as others keep the log full.
        self._answer([*waiting, *self._waiting])
        if tip.position != state.journalled or tip.seq != state.page:
            marks = records.note(partition, journalled=tip.position, page=tip.seq)
            guard = AtMost(partition.continuity, "journalled", tip.position)
            await store.commit(
                partition, Txn([guard], [Trim(partition.log, tip.position), *marks], unlogged=True)
            )
        return tip.position < state.position


async def _wait(event: asyncio.Event, period: float) -> None:
    """Wait until the next tick at most. All writers use the same ticks, and so share calls to Redis."""
    await until_set(event, period - time.monotonic() % period)
