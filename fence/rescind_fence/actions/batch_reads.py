"""Reading something of many intents, with one read for each partition."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, each
from rescind_fence.transactions.codec import Unreadable

T = TypeVar("T")


async def read_each(store: Store, reads: Sequence[tuple[IntentKeys, Query[T]]]) -> list[T | Damaged]:
    """The answers in order. A damaged record spoils its own answer and no other."""
    places: dict[PartitionKeys, list[int]] = defaultdict(list)
    for position, (keys, _) in enumerate(reads):
        places[keys.partition].append(position)
    answers: dict[int, T | Damaged] = {}

    async def read(partition: PartitionKeys, positions: list[int]) -> None:
        try:
            found = await store.read(partition, each([reads[n][1] for n in positions]))
            answers.update(zip(positions, found, strict=True))
        except Unreadable:
            for n in positions:
                answers[n] = await unless_damaged(reads[n][0].id, store.read(partition, reads[n][1]))

    await asyncio.gather(*(read(*place) for place in places.items()))
    return [answers[position] for position in range(len(reads))]
