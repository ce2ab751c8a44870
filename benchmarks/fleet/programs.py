"""The other processes of this benchmark. On SIGUSR1 each prints what it has seen, as a line of JSON.

Times are on the monotonic clock, which all processes of one machine share.
"""

import asyncio
import itertools
import json
import logging
import signal
import sys
import time
from collections import defaultdict
from typing import Any

import uvloop

import rescind

TARGETS = ("bank", "mail")
SEAL_SECONDS = 0.02
ROUNDS_A_SECOND = 10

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


class TurnedAway(logging.Handler):
    """The SDK retries a call that was refused for overload, and logs that it did."""

    def emit(self, record: logging.LogRecord) -> None:
        if "turned away" in record.getMessage():
            seen["refused"].append(time.monotonic())


async def neighbour() -> None:
    """Another tenant. Its rounds begin at a fixed rate, so that a stall counts for as long as it lasts."""

    async def one_round(due: float) -> None:
        await run.perform(nothing(), key=str(due))
        performed = time.monotonic()
        await client.result(intent, await client.submit(quick(), intent, version=1))
        seen["rounds"].append((due, performed - due, time.monotonic() - performed))

    logging.getLogger("rescind").addHandler(TurnedAway())
    logging.getLogger("rescind").setLevel(logging.INFO)
    async with worker.serve() as client:
        intent = (await client.create("Carry on")).id
        async with client.run(intent, version=1) as run, asyncio.TaskGroup() as rounds:
            print("ready", flush=True)
            for due in itertools.count(time.monotonic(), 1 / ROUNDS_A_SECOND):
                await asyncio.sleep(due - time.monotonic())
                rounds.create_task(one_round(due))


if __name__ == "__main__":
    uvloop.run(neighbour() if sys.argv[1] == "neighbour" else in_flight(json.loads(sys.stdin.readline())))
