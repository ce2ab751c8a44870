"""The function that carries out a tool call: running it, and what the way that it ended means."""

import asyncio
import inspect
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

from rescind._cancellation.activities import capture, unwrap
from rescind._effects.invoke import describe, in_thread, is_async
from rescind._errors import NotCommitted, Revoked
from rescind._run.operations import perform
from rescind.tools import _advice, _failures, _subagents
from rescind.tools._running import RunningTool, current
from rescind_fence.model.findings import Finding


class Handled(Exception):
    """A failure that its framework has made a `result` of. Its cause is the tool's own error."""

    def __init__(self, text: str, result: Any) -> None:
        super().__init__(text)
        self.result = result


@dataclass
class Body:
    """A wrapper gives the gate one of these, to say what it knows of the tool."""

    function: Callable[[], Any]
    # The framework runs it in a thread, though `function` is async.
    threaded: bool = False
    # Its result reaches the model even if the run has been stopped meanwhile.
    outlasts_run: bool = False
    # From its result to what is kept for a replay.
    record: Callable[[Any], Any] = lambda result: result
    # Runs it, if it is plain.
    thread: Callable[[Callable[[], Any]], Awaitable[Any]] = in_thread
    # For a generator that failed after some items: gives those again, and then the error.
    yielded: Callable[[BaseException], Any] | None = None

    def __call__(self) -> Any:
        return self.function()

    async def run(self, running: RunningTool, loop: asyncio.AbstractEventLoop) -> tuple[Any, Any]:
        """On the caller's loop. Gives the result, and what to record."""

        return unwrap(await on(loop, capture(lambda: self._run(running))))  # type: ignore[no-any-return]

    async def look(self, running: RunningTool) -> Any:
        """For a tool that changes nothing, which is cancelled with its caller."""
        outer = current.set(running)
        try:
            _subagents.watch()
            value = await self._start()
            return await value if inspect.isawaitable(value) else value
        finally:
            current.reset(outer)

    async def _run(self, running: RunningTool) -> tuple[Any, Any]:
        current.set(running)
        _subagents.watch()
        value = await self._start()
        while inspect.isawaitable(value):
            value = await (value if self.threaded else running.cancellable(lambda: value))  # noqa: B023
        if inspect.isgenerator(value) or inspect.isasyncgen(value) or isinstance(value, map | filter):
            return await self._drain(value, running)
        if isinstance(value, BaseException | type) and not _is_ours(value):
            # An effect that returns one has slipped. A tool may well hand an error to its model so.
            return value, repr(value)
        return value, value if isinstance(value, Finding) else self._recorded(value)

    async def _start(self) -> Any:
        return self.function() if is_async(self.function) else await self.thread(self.function)

    async def _drain(self, source: Any, running: RunningTool) -> tuple[Any, Any]:
        items: list[Any] = []
        again = _again_async if inspect.isasyncgen(source) else _again
        try:
            if inspect.isasyncgen(source):
                await running.cancellable(lambda: _drain_async(source, items))
            else:
                await self.thread(lambda: _drain(source, items, running))
        except Exception as error:
            if items and not isinstance(error, Revoked):
                self.yielded = partial(again, items)
            raise
        return again(items), self._recorded(items)

    def _recorded(self, result: Any) -> Any:
        try:
            return result if _has_iterator(result) else self.record(result)
        except Exception:
            # The call has succeeded all the same. Whether this can be stored is for the ledger to say.
            return result


def _is_ours(value: BaseException | type) -> bool:
    return getattr(value, "__module__", "").startswith("rescind")


def _has_iterator(result: Any) -> bool:
    """Serialising one would use it up, and the caller would get it empty."""
    waiting, seen = [result], set()
    while waiting:
        if isinstance(value := waiting.pop(), str | bytes | int | float | None) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Iterator):
            return True
        if isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif is_dataclass(value) or hasattr(value, "model_dump"):
            waiting += getattr(value, "__dict__", {}).values()
    return False


def verdict(
    error: BaseException, harmless: tuple[type[BaseException], ...], *, strict: bool
) -> BaseException:
    """What the operation raises for a tool's exception. The exception itself leaves it unknown."""
    own = error.__cause__ if isinstance(error, Handled) and error.__cause__ else error
    nested = any(frame.f_globals is vars(perform) for frame, _ in traceback.walk_tb(own.__traceback__))
    if isinstance(own, NotCommitted) and not (nested or _advice.is_the_tools(own)):
        return own
    if _failures.harmless(own, harmless):
        return _Harmless(describe(own))
    if not strict and _failures.answered(error):
        return perform.Failed(describe(own))
    # It speaks of an operation within this one.
    return RuntimeError(describe(error)) if isinstance(error, NotCommitted) else error


class _Harmless(NotCommitted):
    pass


def is_answer(error: BaseException) -> bool:
    """Whether this stands for an exception that comes out of the gate as itself."""
    return isinstance(error, _Harmless | perform.Failed)


async def on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Any]) -> Any:
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def _drain(source: Iterator[Any], items: list[Any], running: RunningTool) -> None:
    """A generator's body has yet to run when it is returned, and must do so within its operation."""
    for item in source:
        items.append(item)
        running.check_if_overdue()


async def _drain_async(source: AsyncIterator[Any], items: list[Any]) -> None:
    async for item in source:
        items.append(item)


def _again(items: list[Any], error: BaseException | None = None) -> Iterator[Any]:
    yield from items
    if error:
        raise error


async def _again_async(items: list[Any], error: BaseException | None = None) -> AsyncIterator[Any]:
    for item in _again(items, error):
        yield item
