"""What Rescind costs while nothing happens: its import, an idle run's memory, and heartbeats."""

import asyncio
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from benchmarks.scale import crew
from benchmarks.scale.site import PATIENCE, Cpu, Site, for_each, require, served
from rescind_controlplane.devtools.local.child import Child

_TIMED_IMPORT = "import time; began = time.perf_counter(); import rescind; print(time.perf_counter() - began)"


class Footprint(NamedTuple):
    """Bytes for each idle run. Those in Redis include its intent."""

    worker: float
    redis: float


class Beating(NamedTuple):
    connections: int
    runs: int
    # Each a second. The commands are Redis's, with those inside scripts.
    heartbeats: float
    commands: float
    cores: Cpu


def import_seconds(samples: int) -> float:
    """In a new interpreter each time. The first is left out, since it may have to compile."""
    took = [float(subprocess.check_output([sys.executable, "-c", _TIMED_IMPORT])) for _ in range(samples + 1)]
    return statistics.median(took[1:])


async def footprint(kind: str, count: int) -> Footprint:
    """The growth over `count` runs, each on an intent of its own, after a tenth as many have warmed it up."""
    async with Site() as site:
        process = site.crew(kind, "1")

        async def after_adding(more: int) -> Footprint:
            intents = await site.new_intents(more)
            if kind == "tasks":
                await for_each(intents, lambda intent: site.owner.submit(crew.idle(), intent, version=1))
            return Footprint(await _hold(process, intents), await site.stored_bytes())

        before, after = await after_adding(count // 10 + 1), await after_adding(count)
        require(process.alive, "an idle run ended")
        return Footprint((after.worker - before.worker) / count, (after.redis - before.redis) / count)


async def heartbeats(shapes: Sequence[tuple[int, int]], seconds: float) -> list[Beating]:
    """For each number of connections, and of runs on each. They have a stack each, and are watched together.

    A stack's connections share one process, and each has its own socket, leases and heartbeat.
    """
    async with AsyncExitStack() as sites:
        crews = []
        for connections, runs_each in shapes:
            site = await sites.enter_async_context(Site())
            process = site.crew("runs", str(connections))
            with site.filling():
                await _hold(process, intents := await site.new_intents(connections * runs_each))
            await site.caught_up()
            crews.append((site, process, connections, intents))
        # The first heartbeats after a run opens list its intent.
        await asyncio.sleep(seconds / 5)
        found = await asyncio.gather(*(_watch(*each, seconds) for each in crews))
        for site, process, _, intents in crews:
            require(process.alive, "an idle run ended")
            if intents:
                # Silence would be cheap too. The oldest run has to hear of a stop, which ends its process.
                await site.owner.cancel(intents[0])
                await asyncio.to_thread(process.process.wait, PATIENCE)
        return found


async def _watch(site: Site, process: Child, connections: int, intents: list[str], seconds: float) -> Beating:
    def counts() -> tuple[int, int]:
        return served(site.http, "heartbeat.*?"), site.db.info("stats")["total_commands_processed"]

    before = counts()
    used, took = await site.cpu_during(asyncio.sleep(seconds), process.process.pid)
    rates = ((now - then) / took for now, then in zip(counts(), before, strict=True))
    return Beating(connections, len(intents), *rates, used.times(1 / took))


async def _hold(process: Child, intents: list[str]) -> int:
    def ask() -> str:
        print(*intents, file=process.process.stdin, flush=True)
        return process.process.stdout.readline()

    require(resident := await asyncio.wait_for(asyncio.to_thread(ask), 5 * PATIENCE), "the runs did not open")
    return int(resident)
