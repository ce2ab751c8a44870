"""Making one call for each of many items, so that trouble with one does not keep back the rest."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import TypeVar

from rescind._connection.connected import Connected
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.tokens import Hello

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# So many in a row without an answer are an outage, even if the control plane still answers `Hello`.
_UNANSWERED = 128


async def each(
    client: Connected, items: Iterable[K], work: Callable[[K], Awaitable[T]], at_once: int
) -> dict[K, T | RescindError]:
    """In the items' order. In an outage it leaves out the rest, which would each only wait it out."""
    order = list(dict.fromkeys(items))
    remaining, done = iter(order), dict[K, T | RescindError]()
    unanswered, outage = 0, False

    async def work_through() -> None:
        nonlocal unanswered, outage
        for item in remaining:
            if outage:
                return
            try:
                done[item] = await work(item)
            except RescindError as error:
                done[item] = error
            unanswered = unanswered + 1 if isinstance(done[item], Unavailable) else 0
            # One damaged value, or one partition that is away, also goes unanswered.
            if unanswered and not outage and len(done) < len(order):
                outage = unanswered >= _UNANSWERED or not await _answers(client) or outage

    await asyncio.gather(*(work_through() for _ in range(at_once)))
    return {item: done[item] for item in order if item in done}


async def _answers(client: Connected) -> bool:
    try:
        await client._call(Hello())
    except RescindError:
        return False
    return True
