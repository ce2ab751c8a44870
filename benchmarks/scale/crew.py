"""A process that holds idle runs: `crew.py runs|tasks CONNECTIONS`.

Its first line of input is a URL and a token. Each later line names intents, and is answered with its resident
bytes once each of them has a run here. It ends if any run does.
"""

import asyncio
import gc
import itertools
import os
import resource
import sys
from contextlib import AsyncExitStack

import psutil
import uvloop

import rescind

_PATIENCE = 60
_OPENING_AT_ONCE = 64

worker = rescind.Worker(concurrency=1_000_000, timeout=_PATIENCE)
_opened = asyncio.Semaphore(0)


async def _stay() -> None:
    _opened.release()
    try:
        await asyncio.Event().wait()
    finally:
        os._exit(1)


@worker.task
async def idle(run: rescind.Run) -> None:
    await _stay()


async def _hold(client: rescind.Client, intent: str) -> None:
    async with client.run(intent, version=1):
        await _stay()


async def _main(kind: str, connections: int, url: str, token: str) -> None:
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as runs:
        clients = []
        for _ in range(connections):
            opening = (
                worker.serve(url, token)
                if kind == "tasks"
                else rescind.connect(url, token, timeout=_PATIENCE)
            )
            clients.append(await stack.enter_async_context(opening))
        in_turn = itertools.cycle(clients)
        while line := await asyncio.to_thread(sys.stdin.readline):
            intents = line.split()
            for first in range(0, len(intents), _OPENING_AT_ONCE):
                some = intents[first : first + _OPENING_AT_ONCE]
                if kind == "runs":
                    for intent in some:
                        runs.create_task(_hold(next(in_turn), intent))
                for _ in some:
                    await _opened.acquire()
            gc.collect()
            print(psutil.Process().memory_info().rss, flush=True)


if __name__ == "__main__":
    # A socket for each connection is more than some systems allow by default.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_240) if most > 0 else 10_240, most))
    # As `rescind worker` has it.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_main(sys.argv[1], int(sys.argv[2]), *input().split()))
