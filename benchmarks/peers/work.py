"""What a worker does, under whichever system runs it.

It tells the director by appending marks to a file. Their times are on the monotonic clock, which all
processes of one machine share, so a figure never includes the time that the director takes to look.
"""

import asyncio
import functools
import gc
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import uvloop

SETUP = "BENCH_SETUP"
PAYMENTS = 20
# After this a system that has timeouts gives up on a frozen worker's payment.
FROZEN_SECONDS = 1


@dataclass(frozen=True)
class Job:
    """`wait` runs until it is stopped, and `tick` performs empty effects until the director has had enough.

    `pay` makes payments in turn. `freeze` makes one, and its process stops just before sending it.
    """

    id: str
    kind: str
    # Shared by the jobs that run, and end, together.
    crowd: str = ""


class Refused(Exception):
    """The target had been sealed against this payment."""


@functools.cache
def setup() -> dict[str, Any]:
    """What the director gave this process: the stage's addresses, and its system's."""
    return json.loads(os.environ[SETUP])


@functools.cache
def _marks() -> int:
    return os.open(f"{setup()['board']}/marks", os.O_WRONLY | os.O_APPEND)


def mark(what: str, who: str = "worker") -> None:
    os.write(_marks(), f"{what} {who} {time.monotonic()}\n".encode())


@contextmanager
def running(job: Job) -> Iterator[None]:
    mark("started", job.id)
    try:
        yield
    finally:
        mark("stopped", job.id)


async def wait(job: Job) -> None:
    with running(job):
        await asyncio.Event().wait()


def effect(job: Job, number: int) -> bool:
    """One effect. Says whether the job has another."""
    if job.kind == "tick":
        mark("tick", job.id)
        return not os.path.exists(f"{setup()['board']}/{job.crowd or job.id}")
    with socket.create_connection(tuple(setup()["target"])) as target:
        if job.kind == "freeze":
            mark("freezing", job.id)
            signal.raise_signal(signal.SIGSTOP)
        target.sendall(f"{job.id} {number}\n".encode())
        if target.recv(16) != b"paid":
            raise Refused
    return job.kind == "pay" and number + 1 < PAYMENTS


async def take_jobs(carry_out: Callable[[Job], Awaitable[object]]) -> None:
    """From standard input. Starting work is not measured, so it need not go through a queue."""
    lines = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    mark("ready")
    async with asyncio.TaskGroup() as jobs:
        async for line in lines:
            jobs.create_task(carry_out(Job(**json.loads(line))))


def collect_rarely() -> None:
    """As `rescind worker` does, so every system's worker gets the same."""
    gc.freeze()
    gc.set_threshold(20_000)


def serve(main: Coroutine[Any, Any, None]) -> None:
    collect_rarely()
    uvloop.run(main)
