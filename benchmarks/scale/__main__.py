"""What Rescind costs in memory and CPU, how that grows, and an estimate for a million runs.

It exits with 1 if some work was not really done. A missed target is printed, and is no error.
"""

import argparse
import gc
from dataclasses import dataclass

import uvloop

from benchmarks import machine, options
from benchmarks.options import size
from benchmarks.scale import growing, idling, report, working
from benchmarks.scale.estimate import estimate

FEW_OPERATIONS = 1000
_FULL_CONNECTIONS = 5


@dataclass(frozen=True)
class Sizes:
    operations: int = size(1_000_000, "to store; each takes about 2 KiB of memory, and as much again of disk")
    fill_seconds: float = size(1800, "after which it goes on with the operations that it has")
    rounds: int = size(5, "of timing in each store")
    samples: int = size(50, "timed effects, and cancels, in a round")
    runs: int = size(5000, "idle runs, for their memory and their heartbeats")
    connections: int = size(1000, "the most that send heartbeats")
    requests: int = size(2000, "of each kind, for their CPU")
    seconds: float = size(8, "how long heartbeats, and an idle store, are watched")


async def main(sizes: Sizes) -> None:
    print(f"{machine.describe()}, {machine.servers()}")
    run, task = [await idling.footprint(kind, sizes.runs) for kind in ("runs", "tasks")]
    report.footprints(idling.import_seconds(2 * sizes.rounds), run, task)

    # Connections, and the runs on each.
    shapes = (
        (1, 0),
        (sizes.connections // 10 or 1, 1),
        (sizes.connections, 1),
        (_FULL_CONNECTIONS, sizes.runs // _FULL_CONNECTIONS or 1),
    )
    idle, *_, full = loads = [await idling.heartbeats(*shape, sizes.seconds) for shape in shapes]
    report.heartbeats(loads)

    costs = await working.costs(sizes.requests, sizes.seconds)
    report.requests(costs)

    few = min(FEW_OPERATIONS, sizes.operations)
    small, large = await growing.compare(
        few, sizes.operations, sizes.fill_seconds, sizes.rounds, sizes.samples, sizes.seconds
    )
    report.growth(small, large, sizes.operations)
    report.million(estimate(costs, full, idle.cores, run, large.bytes_each))


if __name__ == "__main__":
    _, given = options.parse(
        argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__), Sizes
    )
    # As `rescind worker` has it.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(main(given))
