"""Cancelling 100,000 tasks, under one intent and as a group of intents, while another tenant works.

Each figure is printed beside its target. It exits with 1 if something is admitted after the fence, a target
sees more than its limit, or the receipt is wrong.
"""

import argparse
import asyncio
import gc
import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import psutil
import redis
import uvloop

import rescind
from benchmarks.fleet import programs
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND, temporary_stack
from rescind_controlplane.devtools.local.proxy import Message, Proxy, events
from rescind_reconciler import Limit

WORKERS = 2
DEAF_RUNS = 50
QUIET_SECONDS = 30


def show(what: str, figure: str, met: bool | None = None) -> None:
    print(f"  {what:38}{figure}{'' if met is None else '  [met]' if met else '  [MISSED]'}", flush=True)


def require(what: str, holds: bool) -> None:
    if not holds:
        raise SystemExit(f"broken: {what}")


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


async def until(condition: Callable[[], Awaitable[object]], every: float = 0.25) -> float:
    async with asyncio.timeout(1800):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(every)
    return time.monotonic()


async def for_each(items: Iterable[str], work: Callable[[str], Awaitable[object]]) -> None:
    async def take(shared: Iterable[str]) -> None:
        for item in shared:
            await work(item)

    shared = iter(items)
    await asyncio.gather(*(take(shared) for _ in range(128)))


async def bare_anyio(count: int) -> float:
    """Seconds to cancel this many idle tasks in one task group, with no network and nothing to record."""
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(anyio.sleep_forever)
        await anyio.sleep(0.5)
        began = time.monotonic()
        group.cancel_scope.cancel()
    return time.monotonic() - began


class Process(Child):
    def __init__(self, command: Sequence[str], profile: Profile) -> None:
        env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
        pipe = subprocess.PIPE
        super().__init__(command, env=env, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True)

    async def line(self) -> str:
        return await asyncio.to_thread(self.process.stdout.readline)

    async def seen(self, what: str) -> list[Any]:
        require("a process of the benchmark has ended", self.alive)
        self.process.send_signal(signal.SIGUSR1)
        return json.loads(await self.line()).get(what, [])


class Trial(AsyncExitStack):
    """One shape of fleet, on a stack of its own."""

    def __init__(self, grouped: bool, tasks: int, hurry: bool) -> None:
        super().__init__()
        self.grouped, self.tasks, self.running, self.operations = grouped, tasks, tasks // 10, tasks // 20
        self.intents = [f"order-{n:06}" for n in range(tasks)] if grouped else ["orders"] * tasks
        self.hurry, self.peak = hurry, 0.0

    async def run(self) -> None:
        self.stack = self.enter_context(temporary_stack())
        [self.plane] = psutil.Process().children()
        self.db = self.enter_context(redis.Redis.from_url(self.stack.redis, decode_responses=True))
        self.owner = await self.connect(self.stack.profiles["admin"])
        await self.start_neighbour()
        quiet_from = time.monotonic()
        await asyncio.sleep(1 if self.hurry else QUIET_SECONDS)
        quiet = await self.rounds(quiet_from, time.monotonic())
        lone = await self.start_worker()
        small = statistics.median([await self.fence_of_one(n) for n in range(3 if self.hurry else 20)])
        lone.kill()
        bare = statistics.median([await bare_anyio(self.running) for _ in range(5)])

        await self.queue()
        await self.put_in_flight()
        await self.start_workers()
        try_late = await self.deaf_runs()
        await self.start_neighbour()

        began = time.monotonic()
        await self.cancel("orders")
        fenced = time.monotonic()
        admitted = await try_late()
        new = (await self.owner.create("Something new")).id
        queued_at = time.monotonic()
        await self.owner.result(new, await self.owner.submit(programs.quick(), new, version=1))
        new_took = time.monotonic() - queued_at
        recorded = await until(self.all_recorded)
        done = await until(self.all_collected, 1)

        took = fenced - began
        show(
            "fence",
            f"{took * 1000:.1f} ms, {took / small:.1f}x the {small * 1000:.1f} ms of one",
            took <= 2 * small,
        )
        started, stopped = await self.workers_saw("started"), await self.workers_saw("stopped")
        admitted += sum(at > fenced for at in started)
        show(
            "admitted after it",
            f"{admitted}, of {DEAF_RUNS} tries and {self.tasks - self.running:,} queued",
            not admitted,
        )
        require(
            "nothing is admitted after the fence",
            not admitted and len(started) == len(stopped) == self.running,
        )
        took = max(stopped) - began
        show(
            "running tasks stopped",
            f"{took:.2f} s, {took / bare:.1f}x bare anyio's {bare:.2f} s",
            took <= 3 * bare,
        )
        show("their stops recorded", f"{recorded - began:.1f} s")
        show("a new task of the same tenant", f"{new_took:.2f} s from submit to result")
        self.judge_seals(await self.workers_saw("seals"), began)
        show("everything recorded and collected", f"{done - began:.0f} s")
        await self.judge_neighbour(quiet, began, recorded, done)
        show("control plane during the stop", f"at most {self.peak:.0f} MB")
        await self.check_receipt()

    async def connect(self, profile: Profile) -> rescind.Client:
        return await self.enter_async_context(rescind.connect(profile.url, profile.token, timeout=10))

    def start(self, command: Sequence[str], profile: Profile) -> Process:
        process = Process(command, profile)
        self.callback(process.kill)
        return process

    async def start_neighbour(self) -> None:
        token, _ = await self.owner.create_token("them", "admin", tenant="neighbour")
        profile = Profile(self.stack.profiles["admin"].url, token)
        self.neighbour = self.start([sys.executable, "-m", programs.__name__, "neighbour"], profile)
        await self.neighbour.line()
        await asyncio.sleep(0.5)

    def megabytes(self) -> float:
        return self.plane.memory_info().rss / 2**20

    async def cancel(self, name: str) -> object:
        return await (self.owner.cancel_group(name) if self.grouped else self.owner.cancel(name))

    async def fence_of_one(self, number: int) -> float:
        await self.owner.create("One", id=(name := f"one-{number}"), groups=[name])
        await self.owner.submit(programs.wait(name), name, version=1)
        await asyncio.sleep(0.3)
        began = time.monotonic()
        await self.cancel(name)
        return time.monotonic() - began

    async def stored_bytes(self) -> int:
        """Once the answers that are kept for resends have expired."""

        async def expired() -> bool:
            return self.hurry or self.db.info("keyspace")["db0"]["expires"] < 100

        await until(expired, 1)
        return self.db.info("memory")["used_memory"]

    async def queue(self) -> None:
        self.neighbour.kill()
        fifth, memory, ids = self.tasks // 5, [], list(dict.fromkeys(self.intents))
        for part in (ids[:fifth], ids[fifth:]):
            await for_each(part, lambda id: self.owner.create("Pay", id=id, groups=["orders"]))
            memory += [self.megabytes()] if self.grouped else []
        empty = await self.stored_bytes()
        for start in range(0, self.tasks, fifth):
            if self.grouped:
                part = self.intents[start : start + fifth]
                await for_each(part, lambda id: self.owner.submit(programs.wait(id), id, version=1))
            else:
                await self.owner.submit_many(
                    (programs.wait(f"order-{n:06}") for n in range(fifth)), "orders", version=1
                )
            memory.append(self.megabytes())
        each = (await self.stored_bytes() - empty) / self.tasks
        show("a queued task in Redis", f"{each:,.0f} bytes, its intent apart", each <= 1024)
        growth = f"{memory[0]:.0f} MB at {fifth:,}, {memory[-1]:.0f} MB at {self.tasks:,}"
        show("control plane", growth, memory[-1] <= 1.1 * memory[0])

    async def put_in_flight(self) -> None:
        """By a process that is then killed, so that nobody will report them."""
        doomed = self.start(
            [sys.executable, "-m", programs.__name__, "in flight"], self.stack.profiles["worker"]
        )
        print(json.dumps(self.intents[-self.operations :]), file=doomed.process.stdin, flush=True)

        async def admitted() -> bool:
            listed = ("[operation.in_flight\0", "(operation.in_flight\1")
            return (
                sum(self.db.zlexcount(f"rescind:{{{n}}}:intents:default", *listed) for n in range(16))
                == self.operations
            )

        await until(admitted)
        doomed.kill()

    async def start_worker(self) -> Process:
        command = [
            *RESCIND,
            "worker",
            f"{programs.__name__}:worker",
            f"--concurrency={self.running // WORKERS}",
        ]
        worker = self.start(command, self.stack.profiles["worker"])
        await worker.line()
        return worker

    async def start_workers(self) -> None:
        self.workers = [await self.start_worker() for _ in range(WORKERS)]

        async def full() -> bool:
            return len(await self.workers_saw("started")) == self.running

        began = time.monotonic()
        show("tasks started", f"{self.running / (await until(full, 0.5) - began):,.0f} a second")

    async def workers_saw(self, what: str) -> list[Any]:
        return [item for worker in self.workers for item in await worker.seen(what)]

    async def deaf_runs(self) -> Callable[[], Awaitable[int]]:
        """Runs that hear no event and no heartbeat, so that nothing but the gate can stop them."""
        profile = self.stack.profiles["worker"]
        proxy = await self.enter_async_context(Proxy(port := urlsplit(profile.url).port))
        client = await self.connect(Profile(profile.url.replace(f":{port}", f":{proxy.port}"), profile.token))
        opened, go = asyncio.Semaphore(0), asyncio.Event()

        def news(message: Message) -> bool:
            return events(message) or b'"missed":[[' in message.payload

        async def late(intent: str) -> bool:
            try:
                async with client.run(intent, version=1) as run:
                    opened.release()
                    await go.wait()
                    await run.perform(programs.nothing(), key=run.id)
                    return True
            except rescind.Revoked:
                require("only the gate stops a deaf run", run.token.via == "gate")
            return False

        async def try_late() -> int:
            go.set()
            return sum(await tries)

        self.enter_context(proxy.trap(news))
        tries = asyncio.gather(*map(late, self.intents[:: self.tasks // DEAF_RUNS]))
        for _ in range(DEAF_RUNS):
            await opened.acquire()
        return try_late

    async def all_recorded(self) -> bool:
        """The runs still live are those of the process that was killed, and the neighbour's few."""
        return sum(self.db.zcard(f"rescind:{{{n}}}:leased") for n in range(16)) <= self.operations + 5

    async def all_collected(self) -> bool:
        """Nothing is left in the reconciler's queues but the watch on each lease, and on frozen runs."""
        self.peak = max(self.peak, self.megabytes())
        jobs = (job for n in range(16) for job in self.db.zrange(f"rescind:{{{n}}}:chores", 0, 50))
        return all(job.startswith(("lease", "quiet")) or "\0neighbour\0" in job for job in jobs)

    def judge_seals(self, seals: list[Any], began: float) -> None:
        require("each operation is sealed", len(seals) >= self.operations)
        limit, at_once, a_second, early = Limit(), 0, 0, 0
        for target in programs.TARGETS:
            own = sorted((start, end, kind) for name, kind, start, end in seals if name == target)
            changes = sorted(change for start, end, _ in own for change in ((start, 1), (end, -1)))
            at_once = max(at_once, *itertools.accumulate(step for _, step in changes))
            a_second = max(
                a_second, *(sum(t < own[n][0] + 1 for t, _, _ in own[n : n + 999]) for n in range(len(own)))
            )
            last_grave = max(start for start, _, kind in own if kind == "irreversible")
            early += sum(start < last_grave - 0.1 for start, _, kind in own if kind == "reversible")
        seen = f"{at_once} at once, {a_second} in a second; limit {limit.at_once} and {limit.a_second}"
        show(
            "most that a target saw", seen, within := at_once <= limit.at_once and a_second <= limit.a_second
        )
        require("no target sees more than its limit", within)
        show("reversible sealed before irreversible", f"{early} of {self.operations // 2:,}", not early)
        show("operations settled", f"{max(end for *_, end in seals) - began:.0f} s")

    async def rounds(self, start: float, end: float) -> list[Any]:
        await asyncio.sleep(1)
        return [found for found in await self.neighbour.seen("rounds") if start <= found[0] < end]

    async def judge_neighbour(self, quiet: list[Any], began: float, recorded: float, done: float) -> None:
        refused = len(await self.neighbour.seen("refused"))
        show("other tenant refused", f"{refused} times", not refused)
        for period, end in (("while stopping", max(recorded, began + 1)), ("throughout", done)):
            during = await self.rounds(began, end)
            for column, what in ((1, "effect"), (2, "task")):
                calm, busy = (p99([found[column] for found in rounds]) for rounds in (quiet, during))
                figure = f"{busy * 1000:.0f} ms, {busy / calm:.1f}x the quiet {calm * 1000:.0f} ms"
                show(f"its {what}, p99 {period}", f"{figure} ({len(during)} samples)", busy <= 5 * calm)

    async def check_receipt(self) -> None:
        began = time.monotonic()
        receipt = await (self.owner.group_receipt("orders") if self.grouped else self.owner.receipt("orders"))
        show("receipt", f"{time.monotonic() - began:.2f} s")
        found = (
            receipt.certain,
            receipt.counts[rescind.State.NOT_COMMITTED],
            receipt.dropped_tasks,
            receipt.runs.stopped,
        )
        expected = True, self.operations, self.tasks - self.running, self.running + DEAF_RUNS
        require(f"the receipt accounts for everything: {receipt.summary}", found == expected)


async def main(tasks: int, shape: str | None, hurry: bool) -> None:
    for name, grouped in (("intent", False), ("group", True)):
        if shape in (None, name):
            print(
                f"{tasks:,} tasks in one {name}, a tenth running, {tasks // 20:,} operations in flight",
                flush=True,
            )
            async with Trial(grouped, tasks, hurry) as trial:
                await trial.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000, help="a multiple of 1,000")
    parser.add_argument("--shape", choices=["intent", "group"])
    parser.add_argument("--hurry", action="store_true", help="skip the waits, which spoils the figures")
    # As `rescind worker` has it, so that the baseline is not handicapped.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(main(**vars(parser.parse_args())))
