"""Publishes the outbox, so that an event is delivered even if its writer died before it could say so."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from rescind_fence.errors import Unavailable
from rescind_fence.store.store import Announcement, Store
from rescind_fence.transactions import PartitionKeys, Txn, one
from rescind_fence.transactions.steps import Acknowledge, Entries
from rescind_reconciler.claims import until_tick

# Returns once the broker has them all, and raises `Unavailable` otherwise.
Publish = Callable[[Sequence[Announcement]], Awaitable[None]]

_FEW, _BATCH = 16, 128
# Writers publish for themselves, so with nothing to relay it looks once in so many polls.
_IDLE = 5


async def relay(store: Store, publish: Publish, poll: int) -> None:
    turn = asyncio.Lock()

    async def in_turn(announcements: Sequence[Announcement]) -> None:
        """A full batch from every partition at once would hold the event loop for a tenth of a second."""
        async with turn if len(announcements) > _FEW else contextlib.nullcontext():
            await publish(announcements)

    while True:
        relayed = await asyncio.gather(*(_relay_batch(store, in_turn, p) for p in store.partitions))
        if _BATCH not in relayed:
            await asyncio.sleep(until_tick(poll if any(relayed) else _IDLE * poll))


async def _relay_batch(store: Store, publish: Publish, partition: PartitionKeys) -> int:
    with contextlib.suppress(Unavailable):
        if entries := await store.read(partition, one(Entries(partition.outbox, _BATCH), list)):
            await publish(
                [Announcement(topic, int(at), record) for _, (_, topic, _, at, _, record) in entries]
            )
            await store.commit(
                partition, Txn(writes=[Acknowledge(partition.outbox, id) for id, _ in entries], unlogged=True)
            )
        return len(entries)
    return 0
