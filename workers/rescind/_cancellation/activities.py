"""Steps and subprocesses. They run in tasks of their own, so that a pause can let them finish."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import anyio

from rescind._cancellation.stop_window import Window

T = TypeVar("T")
# A value, or an error. `SystemExit` would take the event loop down if a task ended with it.
Ended = tuple[Any, BaseException | None]


class Piece(NamedTuple):
    task: asyncio.Task[Ended]
    scope: anyio.CancelScope
    # Whether a gentle stop lets it.
    may_finish: bool


class Underway:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._pieces: dict[asyncio.Task[Ended], Piece] = {}
        self._limit: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._pieces)

    def start(self, work: Callable[[], Awaitable[Any]], *, may_finish: bool) -> Piece:
        scope = anyio.CancelScope()

        async def run() -> Ended:
            try:
                with scope:
                    return (None, None) if scope.cancel_called else (await work(), None)
            except BaseException as error:
                return None, error
            return None, None

        piece = Piece(asyncio.create_task(run()), scope, may_finish)
        self._pieces[piece.task] = piece
        piece.task.add_done_callback(self._ended)
        return piece

    def stop(self, *, gently: bool) -> None:
        for piece in self._pieces.values():
            if not (gently and piece.may_finish):
                piece.scope.cancel()
        if gently and self._pieces and not self._limit:
            self._limit = asyncio.create_task(self._stop_late())

    async def wait(self) -> None:
        while self._pieces:
            await asyncio.wait(self._pieces)

    async def _stop_late(self) -> None:
        await self._window.passed()
        self.stop(gently=False)

    def _ended(self, task: asyncio.Task[Ended]) -> None:
        del self._pieces[task]
        if self._limit and not self._pieces:
            self._limit.cancel()


async def to_the_end(work: asyncio.Future[T]) -> T:
    """Wait for what cannot be interrupted, such as a thread, whoever cancels the wait."""
    with anyio.CancelScope(shield=True):
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
    return work.result()


def unwrap(ended: Ended) -> Any:
    value, error = ended
    if error is not None:
        raise error
    return value
