"""One design's processes on loopback, fresh for each trial, and the faults that are done to them."""

import asyncio
import contextlib
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.designs.judge import Figures, Hit, Landing, Story, judge
from benchmarks.designs.plain import Plain, plain
from benchmarks.designs.rescind import Full, full
from benchmarks.designs.work import Mark, Setup
from benchmarks.designs.workload import LEASE, Faults, Job
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.proxy import Message, Proxy
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats, Redis
from rescind_fence import subjects
from rescind_fence.model.tokens import new_token

ROOT = Path(__file__).parents[2]
# Long enough that every design gives the worker up.
_FROZEN = 2 * LEASE
_REDIS_DOWN = 0.3
_QUIET = 0.3
_GIVE_UP = 120


@dataclass
class Stage:
    owner: Plain | Full
    faults: Faults
    folder: Path
    target: Child
    workers: list[Child]
    redis: Redis | None
    proxy: Proxy
    diversions: contextlib.ExitStack
    stories: dict[str, Story] = field(default_factory=dict)
    hits: dict[str, Hit] = field(default_factory=dict)

    async def start(self, job: Job) -> None:
        self.stories[job.id] = Story(job, time.monotonic())
        await self.owner.start(job)

    async def change(self, job: Job) -> None:
        story = self.stories[job.id]
        story.asked = time.monotonic()
        self._disturb_notices(job, story.asked)
        await self.owner.stop(job)
        story.returned = time.monotonic()

    async def follow(self, job: Job) -> None:
        story = self.stories[job.id]

        async def close() -> None:
            if job.change:
                story.closing_account = await self.owner.closing_account(job)
                story.closed = time.monotonic()

        async def finish() -> None:
            if not job.cancelled:
                story.results = await self.owner.result(job)
                story.finished = time.monotonic()

        await asyncio.gather(close(), finish())

    def kill(self, worker: Child) -> None:
        worker.kill()
        self.hits["killed"] = Hit(worker.process.pid, time.monotonic())

    def marks(self) -> list[Mark]:
        whole_lines = (self.folder / "marks").read_bytes().rpartition(b"\n")[0]
        return msgspec.json.Decoder(Mark).decode_lines(whole_lines)

    def landings(self) -> list[Landing]:
        with contextlib.closing(sqlite3.connect(self.folder / "target.sqlite", timeout=30)) as database:
            rows = database.execute('SELECT "order" FROM payments').fetchall()
        return [msgspec.json.decode(order, type=Landing) for (order,) in rows]

    async def verdict(self) -> Figures:
        """Waits until no worker is doing anything, so that late effects and late reports both count."""
        size = -1
        while size != (size := (self.folder / "marks").stat().st_size):  # noqa: ASYNC110
            await asyncio.sleep(_QUIET)
        for story in self.stories.values():
            story.account = await self.owner.account(story.job)
        return judge(self.stories, self.landings(), self.marks(), self.hits)

    async def play(self, jobs: list[Job]) -> Figures:
        begun, all_begun = {job.id: asyncio.Event() for job in jobs}, asyncio.Event()

        async def watch() -> None:
            while not all(event.is_set() for event in begun.values()):
                await asyncio.sleep(0.02)
                for job in {mark.place.job for mark in self.marks()}:
                    begun[job].set()
            all_begun.set()

        async def reach(moment: float) -> None:
            await all_begun.wait()
            await asyncio.sleep(moment)

        async def live(job: Job) -> None:
            await asyncio.sleep(job.at)
            await self.start(job)
            if job.change:
                await begun[job.id].wait()
                await asyncio.sleep(job.change.after)
                await self.change(job)
            await self.follow(job)

        async def freeze_worker() -> None:
            if self.faults.freeze_at is not None:
                await reach(self.faults.freeze_at)
                self.workers[0].freeze()
                self.hits["frozen"] = Hit(self.workers[0].process.pid, time.monotonic())
                await asyncio.sleep(_FROZEN)
                self.workers[0].thaw()

        async def kill_worker() -> None:
            if self.faults.kill_at is not None:
                await reach(self.faults.kill_at)
                self.kill(self.workers[1])

        async def restart_redis() -> None:
            if self.redis and self.faults.restart_redis_at is not None:
                await reach(self.faults.restart_redis_at)
                self.redis.child.kill()
                await asyncio.sleep(_REDIS_DOWN)
                await asyncio.to_thread(self.redis.start)

        async with asyncio.TaskGroup() as tasks:
            for part in (*map(live, jobs), watch(), freeze_worker(), kill_worker(), restart_redis()):
                tasks.create_task(part)
        return await self.verdict()

    def _disturb_notices(self, job: Job, now: float) -> None:
        """By time and not by message, so that a design gains what it should from sending a stop again."""
        if not (seconds := self.faults.dropped.get(job.id) or self.faults.delayed.get(job.id)):
            return
        ending, until = subjects.events("", job.id).rpartition(".")[2], now + seconds

        def match(message: Message) -> bool:
            return not message.to_server and message.subject.endswith(ending) and time.monotonic() < until

        def take(message: Message) -> None:
            if job.id in self.faults.delayed:
                asyncio.get_running_loop().call_later(until - time.monotonic(), message.deliver)

        self.diversions.enter_context(self.proxy.divert(match, take))


async def _first_line(child: Child) -> bytes:
    assert child.process.stdout
    if not (line := await asyncio.to_thread(child.process.stdout.readline)):
        raise RuntimeError(f"{child.process.args[4:]} ended at its start, with {child.process.wait()}")
    return line


@contextlib.asynccontextmanager
async def staged(design: str, faults: Faults, workers: int = 3) -> AsyncIterator[Stage]:
    async with asyncio.timeout(_GIVE_UP), contextlib.AsyncExitStack() as stack:

        def spawn(*command: str | Path, **env: str) -> Child:
            child = Child(command, cwd=ROOT, env=os.environ | env, stdout=subprocess.PIPE)
            stack.callback(child.kill)
            return child

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rescind-")))
        (folder / "marks").touch()
        lost = str(faults.lost_replies)
        target = spawn(sys.executable, "-m", "benchmarks.designs.target", folder / "target.sqlite", lost)
        password = secrets.token_hex(16)
        nats = stack.enter_context(Nats(folder / "nats", {CONTROL_PLANE_USER: password}))
        redis = None if design == "token" else stack.enter_context(Redis(folder / "redis", password))
        nats_url, redis_url = nats.url(CONTROL_PLANE_USER), redis.url if redis else ""
        proxy = await stack.enter_async_context(Proxy(nats.port))
        if design == "rescind":
            root = new_token()
            spawn(
                *RESCIND,
                "serve",
                RESCIND_REDIS_URL=redis_url,
                RESCIND_NATS_URL=nats_url,
                RESCIND_ROOT_TOKEN=root,
            )
            owner = await stack.enter_async_context(full(nats_url, root))
        else:
            owner = await stack.enter_async_context(plain(design, nats_url, redis_url))
        port, through_proxy = int(await _first_line(target)), nats.url(CONTROL_PLANE_USER, proxy.port)
        setup = Setup(design, through_proxy, redis_url, owner.token, port, str(folder / "marks"))
        program = "benchmarks.designs." + ("rescind" if design == "rescind" else "plain_worker")
        given = msgspec.json.encode(setup).decode()
        children = [spawn(sys.executable, "-m", program, DESIGNS_SETUP=given) for _ in range(workers)]
        await asyncio.gather(*map(_first_line, children))
        diversions = stack.enter_context(contextlib.ExitStack())
        yield Stage(owner, faults, folder, target, children, redis, proxy, diversions)
