"""Going on past an intent whose records cannot be read, in work that covers many."""

import re
from collections.abc import Awaitable
from typing import TypeVar

from msgspec import Struct

from rescind_fence.errors import RescindError, Unavailable

T = TypeVar("T")

# The store gives damage no class of its own.
_DAMAGE = re.compile("a stored record is |a value stored .* is damaged")


class Damaged(Struct, frozen=True):
    intent: str
    why: str


async def unless_damaged(intent: str, work: Awaitable[T]) -> T | Damaged:
    """Any other error is raised, since trying again may get past it."""
    try:
        return await work
    except RescindError as error:
        if type(error) in (RescindError, Unavailable) and _DAMAGE.match(str(error)):
            return Damaged(intent, str(error))
        raise
