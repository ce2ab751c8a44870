"""Calling users' functions, async or plain."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any

from rescind._cancellation.activities import Ended, unwrap, wait_uninterrupted
from rescind._effects.effect import Call


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def invoke(
    function: Callable[..., Any],
    first: object,
    bound: inspect.BoundArguments,
    before_call: Callable[[], None] = lambda: None,
) -> Any:
    """Call `before_call` and then at once the function. A thread runs on if this is cancelled."""

    def call() -> Any:
        before_call()
        return function(first, *bound.args, **bound.kwargs)

    value = call() if is_async(function) else await in_thread(call)
    # A wrapper that returns a coroutine, by design or for want of an `await`, has done nothing yet.
    while inspect.isawaitable(value) and not isinstance(value, Call):
        value = await value
    return value


async def call_uninterrupted(call: Callable[[], Any], function: Callable[..., Any]) -> Any:
    """If `function` is plain, outlast any cancellation: a thread that still runs has not stopped."""
    value = (
        call() if is_async(function) else unwrap(await wait_uninterrupted(asyncio.create_task(_thread(call))))
    )
    while inspect.isawaitable(value):
        value = await value
    return value


async def in_thread(call: Callable[[], Any]) -> Any:
    return unwrap(await _thread(call))


async def _thread(call: Callable[[], Any]) -> Ended:
    """A thread of its own: in a shared pool, an admitted effect could queue behind ones that hang."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Ended] = loop.create_future()

    def deliver(outcome: Ended) -> None:
        if not ended.done():
            ended.set_result(outcome)

    def work() -> None:
        outcome: Ended
        try:
            outcome = call(), None
        except BaseException as error:
            outcome = None, error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, outcome)

    threading.Thread(
        target=contextvars.copy_context().run, args=(work,), name="rescind-call", daemon=True
    ).start()
    return await ended


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
