"""Tasks that belong to a client rather than to whoever called it.

An effect and its report must survive their caller's cancellation, including the native kind that goes
through anyio's shields. A task group would also wrap the user's own exceptions in exception groups.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("rescind")


class Tasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.adopt(asyncio.create_task(work))

    def adopt(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for those there are now and any that they start."""
        loop = asyncio.get_running_loop()
        until = None if timeout is None else loop.time() + timeout
        while self._tasks and (until is None or loop.time() < until):
            await asyncio.wait(self._tasks, timeout=None if until is None else until - loop.time())

    async def cancel(self, timeout: float = 3) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait(timeout)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("a background task failed", exc_info=error)


class Delayed:
    """Makes calls after a delay. Those that are added in one pass of the event loop share a timer.

    It starts in the next pass, so however long the first took, the tasks that it woke run before the calls.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: list[Callable[[], object]] = []

    def add(self, call: Callable[[], object]) -> None:
        if not self._calls:
            asyncio.get_running_loop().call_soon(self._start)
        self._calls.append(call)

    def _start(self) -> None:
        calls, self._calls = self._calls, []

        def make() -> None:
            for call in calls:
                call()

        asyncio.get_running_loop().call_later(self._seconds, make)


async def until_done(future: asyncio.Future[Any], seconds: float | None = None) -> None:
    """`asyncio.wait` for one future, at less cost. Cancelling this leaves the future alone."""
    loop = future.get_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def wake(_: object = None) -> None:
        if not woken.done():
            woken.set_result(None)

    timer = None if seconds is None else loop.call_later(seconds, wake)
    future.add_done_callback(wake)
    try:
        await woken
    finally:
        future.remove_done_callback(wake)
        if timer:
            timer.cancel()
