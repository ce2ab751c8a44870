"""A worker of the three simpler designs. Each adds to the one before it.

token   A broadcast sets a token in this process, which interrupts the compute.
flag    Also a flag in Redis for each version, polled and read before every request to the target.
gate    In place of the flag an epoch, which also shuts out an attempt that was given to another worker.
"""

import asyncio
import contextlib
import os
from typing import Literal

import msgspec
import nats
import uvloop
from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from benchmarks.designs.work import NO_REPLY, Place, Setup, Work
from benchmarks.designs.workload import Step

# How often workers poll and say that they are alive, and how often an unanswered stop is sent again.
TICK = 0.1
RETRY = 0.02
REPORTS = "rescind.plain.reports"


class Attempt(Struct, frozen=True):
    job: str
    version: int
    epoch: int
    branches: dict[str, list[Step]]
    parameters: dict[str, int]
    # What earlier attempts at this version had computed, and the keys known to be paid.
    results: dict[str, list[str]]
    paid: set[str]


class Report(Struct, frozen=True):
    worker: int
    kind: Literal["alive", "computed", "paid", "done", "stopped"]
    job: str = ""
    epoch: int = 0
    branch: str = ""
    result: str = ""


def redis_at(url: str) -> Redis:
    # Its callers retry, and sooner than its own backoff would.
    return Redis.from_url(url, retry=Retry(NoBackoff(), 0))


class Worker:
    def __init__(self, setup: Setup, bus: Client, tasks: asyncio.TaskGroup) -> None:
        self._design, self._bus, self._tasks, self._work = setup.design, bus, tasks, Work(setup)
        self._redis = None if setup.design == "token" else redis_at(setup.redis)
        self._running: dict[tuple[str, int], tuple[Attempt, asyncio.Event]] = {}
        self._heard: dict[str, int] = {}

    async def take(self, message: Msg) -> None:
        attempt, token = msgspec.json.decode(message.data, type=Attempt), asyncio.Event()
        self._running[attempt.job, attempt.epoch] = attempt, token
        # A newer attempt is word of a stop too.
        self._stop_before(attempt.job, attempt.epoch)
        self._tasks.create_task(self._run(attempt, token))

    async def hear(self, message: Msg) -> None:
        self._stop_before(*msgspec.json.decode(message.data))

    async def beat(self) -> None:
        while True:
            await self._bus.publish(REPORTS, msgspec.json.encode(Report(os.getpid(), "alive")))
            with contextlib.suppress(RedisError):
                await self._look(list(self._running.values()))
            await asyncio.sleep(TICK)

    def _stop_before(self, job: str, epoch: int) -> None:
        self._heard[job] = max(epoch, self._heard.get(job, 0))
        for attempt, token in self._running.values():
            if attempt.job == job and attempt.epoch < self._heard[job]:
                token.set()

    async def _look(self, running: list[tuple[Attempt, asyncio.Event]]) -> None:
        if not (self._redis and running):
            return
        flagged = self._design == "flag"
        keys = [f"stop:{a.job}:{a.version}" if flagged else f"epoch:{a.job}" for a, _ in running]
        for (attempt, token), stored in zip(running, await self._redis.mget(keys), strict=True):
            if stored if flagged else int(stored or 0) != attempt.epoch:
                token.set()

    async def _may_act(self, attempt: Attempt, token: asyncio.Event) -> bool:
        """While Redis is away, nothing is sent."""
        while not token.is_set():
            try:
                await self._look([(attempt, token)])
                break
            except RedisError:
                await asyncio.sleep(RETRY)
        return not token.is_set()

    async def _run(self, attempt: Attempt, token: asyncio.Event) -> None:
        await asyncio.gather(*(self._branch(attempt, token, branch) for branch in attempt.branches))
        del self._running[attempt.job, attempt.epoch]
        await self._report(attempt, "stopped" if token.is_set() else "done")

    async def _branch(self, attempt: Attempt, token: asyncio.Event, branch: str) -> None:
        place, results = Place(attempt.job, branch, attempt.version), attempt.results[branch]
        for number, step in enumerate(attempt.branches[branch]):
            if token.is_set():
                return
            if number == len(results):
                read, before = attempt.parameters[step.reads], results[-1] if step.chained else ""
                computing = asyncio.create_task(self._work.compute(place, number, step, read, before))
                stopping = asyncio.create_task(token.wait())
                await asyncio.wait([computing, stopping], return_when=asyncio.FIRST_COMPLETED)
                stopping.cancel()
                if computing.cancel():
                    return
                results.append(computing.result())
                await self._report(attempt, "computed", branch, results[-1])
            key = results[number]
            if key not in attempt.paid and await self._pay(attempt, token, place, key):
                await self._report(attempt, "paid", branch, key)

    async def _pay(self, attempt: Attempt, token: asyncio.Event, place: Place, key: str) -> bool:
        """A stop never interrupts a request. If it forbids a retry, the target is asked what happened."""
        unsure = False
        while await self._may_act(attempt, token):
            try:
                await self._work.charge(place, key, attempt.epoch)
                return True
            except NO_REPLY:
                unsure = True
        return unsure and await self._work.ask("/find", key, attempt.epoch) is not None

    async def _report(self, attempt: Attempt, kind: str, branch: str = "", result: str = "") -> None:
        report = Report(os.getpid(), kind, attempt.job, attempt.epoch, branch, result)
        await self._bus.publish(REPORTS, msgspec.json.encode(report))


async def serve(setup: Setup) -> None:
    async with await nats.connect(setup.nats) as bus, asyncio.TaskGroup() as tasks:
        worker = Worker(setup, bus, tasks)
        await bus.subscribe(f"rescind.plain.work.{os.getpid()}", cb=worker.take)
        await bus.subscribe("rescind.events.>", cb=worker.hear)
        await bus.flush()
        print("ready", flush=True)
        await worker.beat()


if __name__ == "__main__":
    uvloop.run(serve(Setup.given()))
