"""A replica's scribes and wardens, and the wait for the journal that comes before a stop's answer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from rescind_controlplane.journal.scribe import Scribe
from rescind_controlplane.journal.stream import Stream
from rescind_controlplane.journal.warden import Warden
from rescind_fence.errors import Unavailable
from rescind_fence.receipts.model import Cancel, Receipt
from rescind_fence.recovery import records, waiting
from rescind_fence.store import codec
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.store import Store, Unverified, touched
from rescind_fence.store.turns import Urgency, queue_as
from rescind_fence.store.txn import Add, Txn
from rescind_fence.wire import Request

# How long a stop waits for the journal, and a cancel for its partition to be verified. In seconds.
_WITNESS, _VERIFY = 2.0, 0.5


class Journal:
    def __init__(self, store: Store, stream: Stream, *, trusting: bool) -> None:
        """`trusting` takes Redis's word where the journal has lost data and proves nothing."""
        self._store, self._stream = store, stream
        self._scribes = {p: Scribe(store, stream, p) for p in store.partitions}
        self._wardens = {p: Warden(store, stream, p, s, trusting=trusting) for p, s in self._scribes.items()}
        store.witness = self._witness
        store.on_unverified = lambda partition: self._wardens[partition].wake.set()

    async def run(self) -> None:
        queue_as(Urgency.REPORT, "")
        async with asyncio.TaskGroup() as loops:
            for partition in self._store.partitions:
                loops.create_task(self._scribes[partition].run())
                loops.create_task(self._wardens[partition].run())

    async def settled(self, seconds: float) -> None:
        """Wait, for so long at most, until each partition is open or needs an admin."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for warden in self._wardens.values():
                    await warden.settled.wait()

    async def _witness(self, origin: Origin, request: Request[Any], act: Callable[[], Awaitable[Any]]) -> Any:
        seen: dict[PartitionKeys, int] = {}
        reset = touched.set(seen)
        try:
            done = await (self._cancel(origin, request, act) if isinstance(request, Cancel) else act())
        finally:
            touched.reset(reset)
        if isinstance(done, Receipt) and not done.cause.epoch:
            return done
        copied = await asyncio.gather(*(self._through(*where) for where in seen.items()))
        for (partition, position), safe in zip(seen.items(), copied, strict=True):
            if not safe:
                self._wardens[partition].unjournalled[position] = _describe(origin, request)
        return done if all(copied) or not hasattr(done, "unjournalled") else replace(done, unjournalled=True)

    async def _through(self, partition: PartitionKeys, position: int) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WITNESS):
                return await self._scribes[partition].through(position)
        return False

    async def _cancel(
        self, origin: Origin, request: Cancel, act: Callable[[], Awaitable[Receipt]]
    ) -> Receipt:
        store, loop = self._store, asyncio.get_running_loop()
        partition, give_up = (
            store.intent(origin.principal.tenant, request.change.intent).partition,
            loop.time() + _VERIFY,
        )
        while True:
            try:
                return await act()
            except Unverified:
                # A version cannot be checked against what may be about to be overwritten.
                if request.change.expected_version is not None:
                    raise
            if loop.time() < give_up:
                await asyncio.sleep(0.02)
                continue
            receipt, text = (
                waiting.receipt(origin, request, store.now()),
                codec.dump(waiting.WaitingCancel(origin, request)),
            )
            held = Txn(writes=[Add(records.waiting_cancels(partition), text)], fleeting=True)
            if await store.commit(partition, held, deadline=origin.deadline, when="unverified"):
                try:
                    await self._stream.add_cancel(partition.number, text)
                except Unavailable:
                    return replace(receipt, unjournalled=True)
                return receipt


def _describe(origin: Origin, request: Request[Any]) -> str:
    about = f" of {request.change.intent!r}" if hasattr(request, "change") else ""
    return f"{request.method}{about} by {origin.principal.actor!r} of the tenant {origin.principal.tenant!r}"
