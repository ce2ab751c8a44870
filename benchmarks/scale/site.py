"""A throwaway `rescind dev` stack, with meters on its processes and its store."""

import asyncio
import itertools
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import psutil
import redis

import rescind
from benchmarks.release import Release
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND, temporary_stack
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST, Nats, free_port
from rescind_fence.store.store import DEFAULT_PARTITIONS
from rescind_fence.transactions import PartitionKeys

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
        """Never below zero, which a difference of two noisy figures could be."""
        return Cpu(*(max(ours - theirs, 0) for ours, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Cpu":
        return Cpu(*(part * factor for part in self))


class Replica(NamedTuple):
    process: psutil.Process
    http: str


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"broken: {what}")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int = 64) -> None:
    left = iter(items)

    async def take() -> None:
        for item in left:
            await work(item)

    await asyncio.gather(*(take() for _ in range(at_once)))


async def require_committed(client: rescind.Client, intents: Iterable[str], count: int) -> None:
    counted = []

    async def look(intent: str) -> None:
        counted.append((await client.preview(intent)).committed_operations)

    await for_each(intents, look)
    require(sum(counted) == count, f"the ledger has {sum(counted)} committed effects, and not {count}")


@contextmanager
def replica(env: Mapping[str, str], *flags: str) -> Iterator[Replica]:
    """A `rescind serve`, once it is ready."""
    address = f"{HOST}:{free_port()}"
    with Child([*RESCIND, "serve", "--http", address, *flags], env=env, stdout=subprocess.PIPE) as child:
        require(child.process.stdout.readline(), "a replica did not start")
        yield Replica(psutil.Process(child.process.pid), f"http://{address}")


async def cpu_during(work: Awaitable[object], parts: Sequence[Sequence[psutil.Process]]) -> tuple[Cpu, float]:
    """And how long it took. `parts` has the processes of each field of `Cpu`."""

    def so_far() -> Cpu:
        return Cpu(*(sum(sum(process.cpu_times()[:2]) for process in part) for part in parts))

    before, began = so_far(), time.monotonic()
    await work
    return so_far().less(before), time.monotonic() - began


def served(http: str, methods: str) -> int:
    """By a replica's own count. `methods` is a regular expression."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{http}/metrics", timeout=PATIENCE) as page:
        counts = rf'request_duration_seconds_count{{.*method="{methods}".*}} (\S+)'
        return round(sum(map(float, re.findall(counts, page.read().decode()))))


async def stored_bytes(db: redis.Redis) -> int:
    """Without the answers that are kept for resends. They would expire in a minute or two."""
    answers = list(db.scan_iter("rescind:{*}:answer:*", count=10_000))
    for first in range(0, len(answers), 1000):
        db.delete(*answers[first : first + 1000])
    # Redis shrinks its tables and buffers in the background.
    await asyncio.sleep(0.5)
    memory = db.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]


def start_nats(stack: AsyncExitStack, folder: Path, redis_url: str, root: str) -> tuple[Nats, dict[str, str]]:
    """Also gives the environment for replicas that use it and that Redis."""
    users = {user: secrets.token_hex(8) for user in (CONTROL_PLANE_USER, "people", "workers")}
    nats = stack.enter_context(Nats(folder / "nats", users))
    return nats, os.environ | {
        "RESCIND_REDIS_URL": redis_url,
        "RESCIND_NATS_URL": nats.url(CONTROL_PLANE_USER),
        "RESCIND_ROOT_TOKEN": root,
    }


async def caught_up(db: Any) -> None:
    """Returns once the events have been relayed and the journal written."""
    queues = [
        key for keys in map(PartitionKeys, range(DEFAULT_PARTITIONS)) for key in (keys.outbox, keys.log)
    ]
    async with asyncio.timeout(5 * PATIENCE):
        while any(db.xlen(queue) for queue in queues):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Site(AsyncExitStack):
    async def __aenter__(self) -> Self:
        others = psutil.Process().children()
        self._stack = self.enter_context(temporary_stack())
        [plane] = set(psutil.Process().children()) - set(others)
        self.db = self.enter_context(redis.Redis.from_url(self._stack.redis, socket_timeout=PATIENCE))
        [nats] = (child for child in plane.children() if child.name() == "nats-server")
        self._servers = psutil.Process(self.db.info("server")["process_id"]), nats
        self.owner, self.worker = await self.connect("owner"), await self.connect("worker")
        self.plane, self.http = plane, self._stack.http
        self._ids = itertools.count()
        return self

    def profile(self, role: str) -> Profile:
        return self._stack.profiles[role]

    async def connect(self, role: str, token: str | None = None) -> rescind.Client:
        url, token = self.profile(role).url, token or self.profile(role).token
        return await self.enter_async_context(rescind.connect(url, token, timeout=PATIENCE))

    async def gate(self, release: Release) -> Replica:
        """One more replica on the same servers, which does no background work."""
        env = release.env | {"RESCIND_REDIS_URL": self._stack.redis, "RESCIND_NATS_URL": self._stack.nats}
        return await asyncio.to_thread(self.enter_context, replica(env, "--role", "gate"))

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Filling is not what is measured. A rewrite of the log would run on into what is."""
        self.db.config_set("appendfsync", "no", "auto-aof-rewrite-percentage", 0)
        yield
        self.db.config_set("appendfsync", "always")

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

    async def cpu_during(
        self, work: Awaitable[object], client: int | None = None, plane: psutil.Process | None = None
    ) -> tuple[Cpu, float]:
        """The client is this process, unless another's id is given."""
        processes = psutil.Process(client), plane or self.plane, *self._servers
        return await cpu_during(work, [[process] for process in processes])

    async def require_committed(self, intents: Iterable[str], count: int) -> None:
        await require_committed(self.owner, intents, count)

    async def caught_up(self) -> None:
        await caught_up(self.db)

    async def stored_bytes(self) -> int:
        await self.caught_up()
        return await stored_bytes(self.db)
