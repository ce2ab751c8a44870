"""Steps and subprocesses. They run in tasks of their own, so that a pause can let them finish."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import anyio

from rescind._cancellation.stop_window import StopWindow

T = TypeVar("T")
# A value, or an error. `SystemExit` would take the event loop down if a task ended with it.
Ended = tuple[Any, BaseException | None]


class Activity(NamedTuple):
    task: asyncio.Task[Ended]
    scope: anyio.CancelScope
    # Whether a pause or a drain lets it finish within the stop window.
    may_finish: bool


class Activities:
    """The steps and subprocesses that one run has under way."""

    def __init__(self, window: StopWindow) -> None:
        self._window = window
        self._running: dict[asyncio.Task[Ended], Activity] = {}
        self._limit: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Callable[[], Awaitable[Any]], *, may_finish: bool) -> Activity:
        scope = anyio.CancelScope()

        async def run() -> Ended:
            try:
                with scope:
                    return (None, None) if scope.cancel_called else (await work(), None)
            except BaseException as error:
                return None, error
            return None, None

        activity = Activity(asyncio.create_task(run()), scope, may_finish)
        self._running[activity.task] = activity
        activity.task.add_done_callback(self._ended)
        return activity

    def stop(self, *, gently: bool) -> None:
        for activity in self._running.values():
            if not (gently and activity.may_finish):
                activity.scope.cancel()
        if gently and self._running and not self._limit:
            self._limit = asyncio.create_task(self._stop_late())

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def _stop_late(self) -> None:
        await self._window.passed()
        self.stop(gently=False)

    def _ended(self, task: asyncio.Task[Ended]) -> None:
        del self._running[task]
        if self._limit and not self._running:
            self._limit.cancel()


async def wait_uninterrupted(work: asyncio.Future[T]) -> T:
    """Wait for what cannot be interrupted, such as a thread, whoever cancels the wait."""
    with anyio.CancelScope(shield=True):
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
    return work.result()


async def capture(start: Callable[[], Awaitable[Any]]) -> Ended:
    """Gives the error as a value, since a task or a crossing between loops would replace some exceptions."""
    try:
        return await start(), None
    except BaseException as error:
        return None, error


def unwrap(ended: Ended) -> Any:
    value, error = ended
    if error is not None:
        raise error
    return value
