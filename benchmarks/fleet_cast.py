"""The other processes of `fleet.py`. On SIGUSR1 each prints what it has seen, as a line of JSON.

Times are on the monotonic clock, which all processes of one machine share.
"""

import asyncio
import json
import signal
import sys
import time
from collections import defaultdict
from typing import Any

import uvloop

import rescind

TARGETS = ("bank", "mail")
SEAL_SECONDS = 0.02

seen: dict[str, list[Any]] = defaultdict(list)
signal.signal(signal.SIGUSR1, lambda *_: print(json.dumps(seen), flush=True))


def unanswered(target: str, reversibility: str) -> rescind.Effect[[], None]:
    @rescind.effect(
        name=f"{reversibility} {target}", target=target, reversibility=reversibility, timeout=3600
    )
    async def call(op: rescind.Operation) -> None:
        await asyncio.Event().wait()

    @call.seal
    async def seal(op: rescind.Operation) -> rescind.Finding:
        began = time.monotonic()
        await asyncio.sleep(SEAL_SECONDS)
        seen["seals"].append((target, reversibility, began, time.monotonic()))
        return rescind.Absent()

    return call


UNANSWERED = [unanswered(target, kind) for kind in ("reversible", "irreversible") for target in TARGETS]


@rescind.effect
async def nothing(op: rescind.Operation) -> None:
    pass


worker = rescind.Worker(effects=UNANSWERED)


@worker.task
async def wait(run: rescind.Run, order: str) -> None:
    seen["started"].append(time.monotonic())
    try:
        await asyncio.Event().wait()
    finally:
        seen["stopped"].append(time.monotonic())


@worker.task
async def quick(run: rescind.Run) -> None:
    pass


async def in_flight(intents: list[str]) -> None:
    """One operation for each entry. The reversible ones are admitted first, which is the wrong order."""

    async def operate(client: rescind.Client, number: int) -> None:
        effect = UNANSWERED[2 * (number >= len(intents) / 2) + number % 2]
        async with client.run(intents[number], version=1) as run:
            await run.perform(effect(), key=f"op-{number}")

    async with rescind.connect(timeout=60, lease=3600) as client, asyncio.TaskGroup() as group:
        for number in range(len(intents)):
            group.create_task(operate(client, number))
            await asyncio.sleep(0.002)


async def neighbour() -> None:
    """Another tenant, which performs an effect and has a task run, over and over. Any error ends it."""
    async with worker.serve() as client:
        intent = (await client.create("Carry on")).id
        async with client.run(intent, version=1) as run:
            print("ready", flush=True)
            while True:
                began = time.monotonic()
                await run.perform(nothing(), key=str(began))
                performed = time.monotonic()
                await client.result(intent, await client.submit(quick(), intent, version=1))
                seen["rounds"].append((began, performed - began, time.monotonic() - performed))
                await asyncio.sleep(0.02)


if __name__ == "__main__":
    uvloop.run(neighbour() if sys.argv[1] == "neighbour" else in_flight(json.loads(sys.stdin.readline())))
