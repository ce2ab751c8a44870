"""Steps and subprocesses. They run in tasks of their own, so that a pause can let them finish."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

import anyio

from rescind._window import Window

T = TypeVar("T")


class Underway:
    def __init__(self, window: Window) -> None:
        self._window = window
        # Each with whether a gentle stop lets it finish.
        self._tasks: dict[asyncio.Task[Any], bool] = {}
        self._limit: asyncio.Task[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def start(self, work: Coroutine[Any, Any, T], *, may_finish: bool) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = may_finish
        task.add_done_callback(self._ended)
        return task

    def stop(self, *, gently: bool) -> None:
        for task, may_finish in self._tasks.items():
            if not (gently and may_finish) and not task.cancelling():
                task.cancel()
        if gently and self._tasks and not self._limit:
            self._limit = asyncio.create_task(self._stop_late())

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _stop_late(self) -> None:
        await self._window.passed()
        self.stop(gently=False)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled():
            # Its caller may have been cancelled, and then nobody asks.
            task.exception()
        if self._limit and not self._tasks:
            self._limit.cancel()


async def to_the_end(work: asyncio.Future[T]) -> T:
    """Wait for what cannot be interrupted, such as a thread, whoever cancels the wait."""
    with anyio.CancelScope(shield=True):
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
    return work.result()
