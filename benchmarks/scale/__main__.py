"""What Rescind costs in memory and CPU, how that grows, and an estimate for a million runs.

It exits with 1 if some work was not really done. A missed target is marked, and is no error.
"""

import argparse
import gc
import math
from dataclasses import dataclass

import uvloop

from benchmarks import machine, options, release
from benchmarks.options import size
from benchmarks.scale import growing, idling, report, searching, spreading, working
from benchmarks.scale.estimate import estimate

FEW_OPERATIONS = 1000
ESTIMATED_FROM = "memory", "idle", "cpu", "replicas"
PARTS = *ESTIMATED_FROM, "estimate", "search", "growth"
_FULL_CONNECTIONS = 5


@dataclass(frozen=True)
class Sizes:
    runs: int = size(5000, "memory: idle runs, and four times as many operations")
    runs_each: int = size(1000, "idle: runs on a connection, beside 0.01, 0.1 and 4 times as many")
    connections: int = size(1000, "idle: the most connections, beside a tenth as many")
    idle_seconds: float = size(30, "idle: how long they are watched; a run's lease is 30 s")
    requests: int = size(2000, "cpu: requests of each kind")
    seconds: float = size(8, "cpu and growth: how long an idle store is watched")
    replicas: int = size(3, "replicas: the most control-plane replicas")
    load_seconds: float = size(2, "replicas: how long each load is timed")
    repeats: int = size(3, "replicas and search: rounds")
    intents: int = size(100_000, "search: intents to look through")
    operations: int = size(1_000_000, "growth: to store; each takes about 2 KiB of memory, and of disk")
    fill_seconds: float = size(1800, "growth: after which it goes on with the operations that it has")
    rounds: int = size(5, "growth: rounds of timing in each store; memory: half the timed imports")
    samples: int = size(50, "growth: timed effects, and cancels, in a round")


async def main(parts: set[str], sizes: Sizes, against: release.Release) -> None:
    print(f"{machine.describe()}, {machine.servers()}", flush=True)
    if "memory" in parts:
        run, task = [await idling.footprint(kind, sizes.runs) for kind in ("runs", "tasks")]
        operation_bytes = await growing.bytes_each(4 * sizes.runs, sizes.fill_seconds)
        report.footprints(idling.import_seconds(2 * sizes.rounds), run, task, operation_bytes)
    if "idle" in parts:
        each = 0, *(math.ceil(sizes.runs_each * times) for times in (0.01, 0.1, 1, 4))
        by_runs = await idling.heartbeats([(_FULL_CONNECTIONS, runs) for runs in each], sizes.idle_seconds)
        counts = sizes.connections // 10 or 1, sizes.connections
        by_connections = await idling.heartbeats([(count, 1) for count in counts], sizes.idle_seconds)
        idle, _, _, full, _ = by_runs
        report.heartbeats(by_runs, by_connections)
    if "cpu" in parts:
        report.requests(costs := await working.costs(sizes.requests, sizes.seconds))
    if "replicas" in parts:
        report.replicas(shapes := await spreading.compare(sizes.replicas, sizes.repeats, sizes.load_seconds))
    if "estimate" in parts:
        spread = report.median_cpu(shapes[largest := max(shapes)])
        report.million(estimate(costs, spread, full, idle.cores, run, operation_bytes), largest)
    if "search" in parts:
        report.searches(await searching.compare(sizes.intents, sizes.repeats, against), sizes.intents)
    if "growth" in parts:
        stored = min(FEW_OPERATIONS, sizes.operations), sizes.operations
        stores = await growing.compare(
            *stored, sizes.fill_seconds, sizes.rounds, sizes.samples, sizes.seconds
        )
        report.growth(*stores, sizes.operations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    needs = f"parts to run; estimate also runs {', '.join(ESTIMATED_FROM)}"
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help=needs)
    release.add_option(parser)
    given, sizes = options.parse(parser, Sizes)
    # Only a search needs the repository's history, so the rest runs without it.
    if "search" in given.only and not given.against:
        parser.set_defaults(against=release.FIRST)
        given = parser.parse_args()
    # As `rescind worker` has it.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(
        main({*given.only, *(ESTIMATED_FROM if "estimate" in given.only else ())}, sizes, given.against)
    )
