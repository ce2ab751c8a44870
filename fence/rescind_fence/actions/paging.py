"""Loading the records that a listing names, without reading far more than a page can carry."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec

from rescind_fence import limits

E = TypeVar("E")
T = TypeVar("T")

# Two pages' worth, so that a filter has something to drop.
_BYTES = 1024 * limits.KIB
# A step shares its round trip with stops, so it is kept to about this.
_STEP_BYTES = 128 * limits.KIB
_FIRST_STEP, _LONGEST_STEP = 4, 64


async def leading(entries: Sequence[E], load: Callable[[E], Awaitable[T]]) -> list[T]:
    """What `load` gives for the first entries: all of them if they are small, and at least one."""

    async def together(some: Sequence[E]) -> list[T]:
        return await asyncio.gather(*map(load, some))

    return await leading_in_batches(entries, together)


async def leading_in_batches(
    entries: Sequence[E],
    load: Callable[[Sequence[E]], Awaitable[list[T]]],
    enough: Callable[[], bool] = lambda: False,
) -> list[T]:
    found: list[T] = []
    step, left = _FIRST_STEP, _BYTES
    while len(found) < len(entries) and left > 0 and not enough():
        batch = await load(entries[len(found) : len(found) + step])
        sizes = [len(msgspec.json.encode(item)) for item in batch]
        found, left = found + batch, left - sum(sizes)
        step = min(max(_STEP_BYTES // max(sizes), 1), _LONGEST_STEP)
    return found
