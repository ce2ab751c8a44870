"""The owner's and workers' side of their pipes: they read commands, and acknowledge each when done."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgspec

import rescind
from rescind_controlplane.devtools.chaos.workload import CALL_SECONDS, LEASE_SECONDS, ProcessConfig


def config() -> ProcessConfig:
    return msgspec.json.decode(sys.argv[1], type=ProcessConfig)


async def receive() -> AsyncIterator[list[Any]]:
    reader = asyncio.StreamReader(limit=2**24)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    async for line in reader:
        command = json.loads(line)
        yield command
        print(command[0], flush=True)


@contextlib.asynccontextmanager
async def connected(*effects: rescind.Effect[..., Any]) -> AsyncIterator[rescind.Client]:
    """Keep trying to connect, since the process may start in the middle of an outage."""
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                opening = rescind.connect(effects=effects, timeout=CALL_SECONDS, lease=LEASE_SECONDS)
                client = await stack.enter_async_context(opening)
                break
            # A store that has been emptied knows no token until it is restored.
            except (rescind.Unavailable, rescind.Forbidden) as error:
                print(error, file=sys.stderr, flush=True)
            await asyncio.sleep(0.1)
        yield client
