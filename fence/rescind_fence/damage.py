"""Going on past an intent whose records cannot be read, in work that covers many."""

from collections.abc import Awaitable
from typing import TypeVar

from msgspec import Struct

from rescind_fence.store.codec import Unreadable

T = TypeVar("T")


class Damaged(Struct, frozen=True):
    intent: str
    why: str


async def unless_damaged(intent: str, work: Awaitable[T]) -> T | Damaged:
    """Any other error is raised, since trying again may get past it."""
    try:
        return await work
    except Unreadable as error:
        return Damaged(intent, str(error))
