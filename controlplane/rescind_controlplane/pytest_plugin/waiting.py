"""Waiting on another thread or process. Polling needs nothing from the test's event loop, if it has one."""

import time
from collections.abc import Callable, Iterator

import anyio

from rescind_fence import limits

# Only ever reached by a test that is about to fail.
TIMEOUT = 30.0
_POLL_SECONDS = 0.01


def until(holds: Callable[[], bool], timeout: float, describe: Callable[[], str]) -> None:
    for pause in _pauses(holds, timeout, describe):
        time.sleep(pause)


async def until_async(holds: Callable[[], bool], timeout: float, describe: Callable[[], str]) -> None:
    for pause in _pauses(holds, timeout, describe):
        await anyio.sleep(pause)


def _pauses(holds: Callable[[], bool], timeout: float, describe: Callable[[], str]) -> Iterator[float]:
    limits.seconds("timeout", timeout)
    give_up = time.monotonic() + timeout
    while not holds():
        if time.monotonic() >= give_up:
            raise TimeoutError(f"after {timeout:g} s, {describe()}")
        yield _POLL_SECONDS
