"""A fleet on a stack of its own: its tasks, its workers, another tenant, and meters on the servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Self

import anyio
import psutil
import redis

import rescind
from benchmarks.fleet import programs
from benchmarks.release import ROOT, Release
from benchmarks.scale.site import for_each, require, stored_bytes
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND, temporary_stack
from rescind_fence.store.store import DEFAULT_PARTITIONS

WORKERS = 2
GROUP = "orders"


async def until(condition: Callable[[], Awaitable[object]], every: float = 0.25) -> float:
    async with asyncio.timeout(1800):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(every)
    return time.monotonic()


class Cost(NamedTuple):
    """Seconds of CPU in the control plane and in Redis, and Redis's commands, those within scripts too."""

    plane: float
    redis: float
    commands: float


class Process(Child):
    def __init__(self, command: Sequence[str], profile: Profile, release: Release) -> None:
        env = release.env | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
        super().__init__(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    async def line(self) -> str:
        return await asyncio.to_thread(self.process.stdout.readline)

    async def lower_priority(self) -> None:
        os.setpriority(os.PRIO_PROCESS, self.process.pid, 19)
        # Linux may share the cores between sessions first. It takes one such change in a tenth of a second.
        if await (session := anyio.Path(f"/proc/{self.process.pid}/autogroup")).exists():
            await session.write_text("19")
            await asyncio.sleep(0.1)

    async def seen(self, what: str) -> list[Any]:
        require(self.alive, "a process of the benchmark has ended")
        self.process.send_signal(signal.SIGUSR1)
        return json.loads(await self.line()).get(what, [])


class Fleet(AsyncExitStack):
    """All that runs in another process is of the release given."""

    def __init__(self, release: Release, tasks: int, *, grouped: bool, low_priority: bool = False) -> None:
        super().__init__()
        self.release, self.grouped, self._low_priority = release, grouped, low_priority
        self.tasks, self.running, self.operations = tasks, tasks // 10, tasks // 20
        # The intent of each task.
        self.intents = [f"order-{n:06}" for n in range(tasks)] if grouped else [GROUP] * tasks
        self.workers: list[Process] = []
        self.peak = 0.0

    async def __aenter__(self) -> Self:
        others = psutil.Process().children()
        self.stack = self.enter_context(temporary_stack(self.release.env))
        [self.plane] = set(psutil.Process().children()) - set(others)
        self.db = self.enter_context(redis.Redis.from_url(self.stack.redis, decode_responses=True))
        self.owner = await self.connect(self.stack.profiles["admin"])
        return self

    async def connect(self, profile: Profile) -> rescind.Client:
        return await self.enter_async_context(rescind.connect(profile.url, profile.token, timeout=30))

    def require_everything_on(self) -> None:
        """Call after some work. Authentication and the history cannot be turned off."""
        require(self.db.config_get("appendfsync") == {"appendfsync": "always"}, "Redis fsyncs each write")
        require(self.db.hget(self._keys("continuity")[0], "journalled"), "the journal is being written")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.stack.http}/metrics", timeout=30) as page:
            require(b"request_duration_seconds_count" in page.read(), "metrics are being recorded")

    async def cancel(self, name: str) -> object:
        return await (self.owner.cancel_group(name) if self.grouped else self.owner.cancel(name))

    async def create(self, ids: Sequence[str]) -> None:
        await for_each(dict.fromkeys(ids), lambda id: self.owner.create("Pay", id=id, groups=[GROUP]), 128)

    async def queue(self, intents: Sequence[str]) -> None:
        """A task for each entry."""
        if self.grouped:
            await for_each(intents, lambda id: self.owner.submit(programs.wait(id), id, version=1), 128)
        else:
            calls = (programs.wait(f"order-{n:06}") for n in range(len(intents)))
            await self.owner.submit_many(calls, intents[0], version=1)

    async def put_in_flight(self) -> None:
        """By a process that is then killed, so that nobody will report them."""
        doomed = self._start([sys.executable, "-m", programs.__name__, "in flight"], "worker")
        print(json.dumps(self.intents[-self.operations :]), file=doomed.process.stdin, flush=True)

        async def admitted() -> bool:
            span = "[operation.in_flight\0", "(operation.in_flight\1"
            return (
                sum(self.db.zlexcount(key, *span) for key in self._keys("intents:default")) == self.operations
            )

        await until(admitted)
        doomed.kill()

    async def start_worker(self) -> Process:
        concurrency = f"--concurrency={self.running // WORKERS}"
        worker = self._start([*RESCIND, "worker", f"{programs.__name__}:worker", concurrency], "worker")
        await worker.line()
        return worker

    async def start_workers(self) -> float:
        """New ones, in place of any before. Returns once they are full, with the tasks started a second."""
        for worker in self.workers:
            worker.kill()
        self.workers = [await self.start_worker() for _ in range(WORKERS)]

        async def full() -> bool:
            return len(await self.workers_saw("started")) == self.running

        began = time.monotonic()
        rate = self.running / (await until(full, 0.5) - began)
        for worker in self.workers if self._low_priority else ():
            await worker.lower_priority()
        return rate

    async def workers_saw(self, what: str) -> list[Any]:
        return [item for worker in self.workers for item in await worker.seen(what)]

    async def start_neighbour(self) -> Process:
        token, _ = await self.owner.create_token("them", "admin", tenant="neighbour")
        profile = Profile(self.stack.profiles["admin"].url, token)
        neighbour = self._start([sys.executable, "-m", programs.__name__, "neighbour"], profile)
        await neighbour.line()
        await asyncio.sleep(0.5)
        return neighbour

    async def all_recorded(self) -> bool:
        """The runs still live are those of the process that was killed, and the neighbour's few."""
        return sum(map(self.db.zcard, self._keys("leased"))) <= self.operations + 5

    async def all_collected(self) -> bool:
        """Nothing is left in the reconciler's queues but the watch on each lease, and on frozen runs."""
        self.peak = max(self.peak, self.megabytes())
        # The ends first, since reading whole queues each time would be a load of its own.
        for part in ((0, 20), (-20, -1), (0, -1)):
            jobs = (job for key in self._keys("chores") for job in self.db.zrange(key, *part))
            if not all(job.startswith(("lease", "quiet")) or "\0neighbour\0" in job for job in jobs):
                return False
        return await self.all_recorded()

    def megabytes(self) -> float:
        return self.plane.memory_info().rss / 2**20

    def cost(self) -> Cost:
        """Since the stack started."""
        info = self.db.info()
        used = info["used_cpu_user"] + info["used_cpu_sys"]
        return Cost(sum(self.plane.cpu_times()[:2]), used, info["total_commands_processed"])

    async def stored_bytes(self) -> int:
        async def caught_up() -> bool:
            return not any(map(self.db.xlen, self._keys("log") + self._keys("outbox")))

        await until(caught_up)
        return await stored_bytes(self.db)

    def _start(self, command: Sequence[str], who: Profile | str) -> Process:
        process = Process(command, self.stack.profiles[who] if isinstance(who, str) else who, self.release)
        self.callback(process.kill)
        return process

    def _keys(self, name: str) -> list[str]:
        return [f"rescind:{{{number}}}:{name}" for number in range(DEFAULT_PARTITIONS)]
