"""Connecting while the rest of a deployment is still starting."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from rescind_fence.errors import Forbidden, Unavailable

T = TypeVar("T")

log = logging.getLogger("rescind")

ConnectWithin = Annotated[
    float, typer.Option(min=0, help="Seconds to keep trying at start, if the connection fails or is refused.")
]

_PAUSE_SECONDS = 0.5


async def retrying(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Retry for so long. That includes a refusal, since a new token or NATS user may not exist yet."""
    give_up, last_error = time.monotonic() + seconds, ""
    while True:
        try:
            return await attempt()
        except (Unavailable, Forbidden) as error:
            if not time.monotonic() < give_up:
                raise
            if last_error != (last_error := str(error)):
                log.warning("still trying: %s", error)
        await asyncio.sleep(_PAUSE_SECONDS)
