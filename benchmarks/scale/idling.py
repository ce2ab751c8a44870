"""What Rescind costs while nothing happens: its import, an idle run's memory, and heartbeats."""

import asyncio
import statistics
import subprocess
import sys
from typing import NamedTuple

from benchmarks.scale import crew
from benchmarks.scale.site import PATIENCE, Cpu, Site, for_each, require
from rescind_controlplane.devtools.local.child import Child

_TIMED_IMPORT = "import time; began = time.perf_counter(); import rescind; print(time.perf_counter() - began)"


class Footprint(NamedTuple):
    """Bytes for each idle run. Those in Redis include its intent."""

    worker: float
    redis: float


class Beating(NamedTuple):
    connections: int
    runs: int
    heartbeats_a_second: float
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


async def heartbeats(connections: int, runs_each: int, seconds: float) -> Beating:
    """The connections share one process, and each has its own socket, leases and heartbeat."""
    async with Site() as site:
        process = site.crew("runs", str(connections))
        await _hold(process, await site.new_intents(connections * runs_each))
        await site.caught_up()
        await asyncio.sleep(seconds / 5)
        before = site.served("heartbeat")
        used, took = await site.cpu_during(asyncio.sleep(seconds), process.process.pid)
        beats = site.served("heartbeat") - before
        require(process.alive, "an idle run ended")
        return Beating(connections, connections * runs_each, beats / took, used.times(1 / took))


async def _hold(process: Child, intents: list[str]) -> int:
    def ask() -> str:
        print(*intents, file=process.process.stdin, flush=True)
        return process.process.stdout.readline()

    require(resident := await asyncio.wait_for(asyncio.to_thread(ask), 5 * PATIENCE), "the runs did not open")
    return int(resident)
