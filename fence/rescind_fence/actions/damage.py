"""Going on past records that cannot be read, in work that covers many."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from rescind_fence.transactions.codec import Unreadable
from rescind_fence.wire import Page

T = TypeVar("T")


class Damaged(Struct, frozen=True):
    name: str
    why: str


async def unless_damaged(name: str, work: Awaitable[T]) -> T | Damaged:
    """Any other error is raised, since trying again may get past it."""
    try:
        return await work
    except Unreadable as error:
        return Damaged(name, str(error))


def page_of(
    found: Iterable[T | Damaged | None], cursor: str | None, fits: Callable[[T], bool] = lambda _: True
) -> Page[T]:
    """What is damaged is named whatever the filter, since there is no telling whether it fits."""
    items: list[T] = []
    names: list[str] = []
    for each in found:
        if isinstance(each, Damaged):
            names.append(each.name)
        elif each is not None and fits(each):
            items.append(each)
    return Page(items, cursor, tuple(dict.fromkeys(names)))
