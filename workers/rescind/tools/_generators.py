"""A generator's body has yet to run when it is returned, and must do so within its operation."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from rescind.tools._running import RunningTool


def drain(source: Iterator[Any], items: list[Any], running: RunningTool) -> None:
    for item in source:
        items.append(item)
        running.check_if_overdue()


async def drain_async(source: AsyncIterator[Any], items: list[Any]) -> None:
    async for item in source:
        items.append(item)


def again(items: list[Any], error: BaseException | None = None) -> Iterator[Any]:
    yield from items
    if error:
        raise error


async def again_async(items: list[Any], error: BaseException | None = None) -> AsyncIterator[Any]:
    for item in again(items, error):
        yield item
