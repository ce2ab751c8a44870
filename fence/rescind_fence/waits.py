"""Waiting to be woken, for a loop that looks again in any case."""

import asyncio
import contextlib


async def until_set(event: asyncio.Event, at_most: float) -> None:
    """Returns quietly when the seconds are up, and leaves the event as it is."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await event.wait()
