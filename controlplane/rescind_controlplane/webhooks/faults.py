"""A fault in notifications must not take down a replica, which also serves stops."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

log = logging.getLogger("rescind.webhooks")

_REST_SECONDS = 5


@asynccontextmanager
async def contained(message: str, *arguments: object) -> AsyncIterator[None]:
    """Log any error, and rest before the caller tries again."""
    try:
        yield
    except Exception:
        log.exception(message, *arguments)
        await asyncio.sleep(_REST_SECONDS)
