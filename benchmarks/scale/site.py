"""A throwaway `rescind dev` stack, with meters on its processes and its store."""

import asyncio
import itertools
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import psutil
import redis

import rescind
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import temporary_stack

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
PATIENCE = 60


class Cpu(NamedTuple):
    """Seconds of it, in each part."""

    client: float
    plane: float
    redis: float
    nats: float

    @property
    def servers(self) -> float:
        return self.plane + self.redis + self.nats

    def less(self, other: "Cpu") -> "Cpu":
        return Cpu(*(ours - theirs for ours, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Cpu":
        return Cpu(*(part * factor for part in self))


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"broken: {what}")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int = 64) -> None:
    left = iter(items)

    async def take() -> None:
        for item in left:
            await work(item)

    await asyncio.gather(*(take() for _ in range(at_once)))


class Site(AsyncExitStack):
    async def __aenter__(self) -> Self:
        others = psutil.Process().children()
        self._stack = self.enter_context(temporary_stack())
        [plane] = set(psutil.Process().children()) - set(others)
        self.db = self.enter_context(redis.Redis.from_url(self._stack.redis, socket_timeout=PATIENCE))
        [nats] = (child for child in plane.children() if child.name() == "nats-server")
        self._servers = plane, psutil.Process(self.db.info("server")["process_id"]), nats
        self.owner, self.worker = await self._connect("owner"), await self._connect("worker")
        self.plane, self.http = plane, self._stack.http
        self._ids = itertools.count()
        return self

    def profile(self, role: str) -> Profile:
        return self._stack.profiles[role]

    async def _connect(self, role: str) -> rescind.Client:
        profile = self._stack.profiles[role]
        return await self.enter_async_context(rescind.connect(profile.url, profile.token, timeout=PATIENCE))

    async def new_intent(self) -> str:
        return (await self.owner.create("Pay for an order", id=f"order-{next(self._ids):07}")).id

    async def new_intents(self, count: int) -> list[str]:
        made = []

        async def make(_: int) -> None:
            made.append(await self.new_intent())

        await for_each(range(count), make)
        return made

    def crew(self, *arguments: str) -> Child:
        """A process of `crew.py`, with a worker's token."""
        profile = self._stack.profiles["worker"]
        command = [sys.executable, "-m", "benchmarks.scale.crew", *arguments]
        child = Child(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.callback(child.kill)
        print(profile.url, profile.token, file=child.process.stdin, flush=True)
        return child

    async def cpu_during(self, work: Awaitable[object], client: int | None = None) -> tuple[Cpu, float]:
        """And how long it took. The client is this process, unless another's id is given."""
        processes = psutil.Process(client), *self._servers

        def so_far() -> Cpu:
            return Cpu(*(sum(process.cpu_times()[:2]) for process in processes))

        before, began = so_far(), time.monotonic()
        await work
        return so_far().less(before), time.monotonic() - began

    def served(self, method: str) -> int:
        """By the control plane's own count."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self._stack.http}/metrics", timeout=PATIENCE) as page:
            counts = rf'request_duration_seconds_count{{.*method="{method}".*}} (\S+)'
            return round(sum(map(float, re.findall(counts, page.read().decode()))))

    async def caught_up(self) -> None:
        """Returns once the events have been relayed and the journal written."""
        queues = [key for kind in ("outbox", "log") for key in self._keys(f"rescind:{{*}}:{kind}")]
        async with asyncio.timeout(5 * PATIENCE):
            while any(self.db.xlen(queue) for queue in queues):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def stored_bytes(self) -> int:
        """Without the answers that are kept for resends. They would expire in a minute or two."""
        await self.caught_up()
        answers = self._keys("rescind:{*}:answer:*")
        for first in range(0, len(answers), 1000):
            self.db.delete(*answers[first : first + 1000])
        # Redis shrinks its tables and buffers in the background.
        await asyncio.sleep(0.5)
        memory = self.db.info("memory")
        return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]

    def _keys(self, pattern: str) -> list[bytes]:
        return list(self.db.scan_iter(pattern, count=10_000))
