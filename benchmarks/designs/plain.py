"""The owner's side of the three simpler designs: a dispatcher that never fails, with its state in memory.

It gives a silent worker's jobs to another, which goes on from the last step reported. Its account of the
effects is what workers report after each. A change restarts the whole job, without waiting for the old one.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import msgspec
import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from redis import RedisError
from redis.asyncio import Redis

from benchmarks.designs.plain_worker import REPORTS, RETRY, TICK, Attempt, Report, redis_at
from benchmarks.designs.workload import LEASE, Job
from rescind._shared import nats_connection
from rescind_fence import subjects


@dataclass
class Record:
    job: Job
    version: int = 1
    epoch: int = 0
    # The epoch that the change made.
    changed: int = 0
    done: bool = False
    # The worker of each attempt that has not said that it ended, by epoch.
    out: dict[int, int] = field(default_factory=dict)
    results: dict[str, list[str]] = field(default_factory=dict)
    paid: set[str] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


async def until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


class Plain:
    def __init__(self, design: str, bus: Client, redis: Redis | None) -> None:
        self._design, self._bus, self._redis = design, bus, redis
        self._records: dict[str, Record] = {}
        self._heard: dict[int, float] = {}
        self._turn = itertools.count()
        self.token = ""

    async def start(self, job: Job) -> None:
        record = self._records[job.id] = Record(job, results={branch: [] for branch in job.branches})
        async with record.lock:
            await self._advance(record)
            await self._dispatch(record)

    async def stop(self, job: Job) -> None:
        record = self._records[job.id]
        async with record.lock:
            if self._design == "flag":
                await self._store(f"stop:{job.id}:{record.version}", 1)
            await self._advance(record)
            record.version, record.changed, record.done = 2, record.epoch, job.cancelled
            record.results = {branch: [] for branch in job.branches}
            await self._broadcast(record)
            if not job.cancelled:
                await self._dispatch(record)
        if self._design == "token":
            await nats_connection.round_trip(self._bus)

    async def closing_account(self, job: Job) -> set[str]:
        """Once each stopped attempt has said so, or its worker has been given up."""
        record = self._records[job.id]
        await until(lambda: not any(e < record.changed and self._alive(w) for e, w in record.out.items()))
        return await self.account(job)

    async def account(self, job: Job) -> set[str]:
        return set(self._records[job.id].paid)

    async def result(self, job: Job) -> dict[str, list[str]]:
        await until(lambda: self._records[job.id].done)
        return self._records[job.id].results

    async def hear(self, message: Msg) -> None:
        report = msgspec.json.decode(message.data, type=Report)
        self._heard[report.worker] = time.monotonic()
        if report.kind == "alive":
            return
        record = self._records[report.job]
        current = report.epoch == record.epoch
        if report.kind == "paid":
            record.paid.add(report.result)
        elif report.kind != "computed":
            del record.out[report.epoch]
            record.done |= current and report.kind == "done"
        elif current:
            record.results[report.branch].append(report.result)

    async def supervise(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for record in list(self._records.values()):
                if any(epoch < record.epoch for epoch in record.out):
                    await self._broadcast(record)
                if record.lock.locked() or record.epoch not in record.out:
                    continue
                if not self._alive(record.out[record.epoch]):
                    async with record.lock:
                        await self._advance(record)
                        await self._dispatch(record)

    def _alive(self, worker: int) -> bool:
        return time.monotonic() - self._heard[worker] < LEASE

    async def _advance(self, record: Record) -> None:
        if self._design == "gate":
            await self._store(f"epoch:{record.job.id}", record.epoch + 1)
        record.epoch += 1

    async def _store(self, key: str, value: int) -> None:
        assert self._redis
        while True:
            try:
                await self._redis.set(key, value)
                return
            except RedisError:
                await asyncio.sleep(RETRY)

    async def _broadcast(self, record: Record) -> None:
        job = record.job.id
        await self._bus.publish(subjects.events("plain", job), msgspec.json.encode([job, record.epoch]))

    async def _dispatch(self, record: Record) -> None:
        await until(lambda: any(map(self._alive, self._heard)))
        # Not to one that has missed a few beats, though it keeps what it has.
        latest = max(self._heard.values())
        workers = sorted(worker for worker, at in self._heard.items() if latest - at < 3 * TICK)
        worker = record.out[record.epoch] = workers[next(self._turn) % len(workers)]
        job, version = record.job, record.version
        attempt = Attempt(
            job.id, version, record.epoch, job.branches, job.parameters(version), record.results, record.paid
        )
        await self._bus.publish(f"rescind.plain.work.{worker}", msgspec.json.encode(attempt))


@asynccontextmanager
async def plain(design: str, nats_url: str, redis_url: str) -> AsyncIterator[Plain]:
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(await nats.connect(nats_url))
        redis = await stack.enter_async_context(redis_at(redis_url)) if redis_url else None
        owner = Plain(design, bus, redis)
        await bus.subscribe(REPORTS, cb=owner.hear)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(owner.supervise()).cancel)
        yield owner
