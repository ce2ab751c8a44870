"""Prints each part's figures, beside their targets."""

import statistics
import textwrap
from collections.abc import Iterable

from benchmarks.scale import estimate, growing
from benchmarks.scale.estimate import Estimate
from benchmarks.scale.growing import Store
from benchmarks.scale.idling import Beating, Footprint
from benchmarks.scale.working import AT_ONCE, Costs

KIB, GIB = 2**10, 2**30
# The most that a cost may grow from the small store to the large, and still be called flat.
FLAT = 1.25
_PARTS = "client", "control plane", "Redis", "NATS"


def footprints(import_seconds: float, run: Footprint, task: Footprint) -> None:
    _say("In a worker")
    _row("import rescind", _judged(import_seconds * 1000, 250, "ms"))
    _row("an idle run, by `client.run`", _judged(run.worker / KIB, 20, "KiB"))
    _row("an idle run, as a `Worker`'s task", _judged(task.worker / KIB, 20, "KiB"))


def heartbeats(loads: Iterable[Beating]) -> None:
    _columns("Heartbeats: % of a core", ["a second", *_PARTS])
    for load in loads:
        cells = [f"{load.heartbeats_a_second:,.0f}", *(f"{part:.1%}" for part in load.cores)]
        _cells(f"connections: {load.connections:,}, runs: {load.runs:,}", cells)


def requests(costs: Costs) -> None:
    _columns("CPU a request, above idle: ms", [*_PARTS, "all"])
    for what, cpu in {
        "an effect, one at a time": costs.lone_effect,
        f"an effect, {AT_ONCE} at once": costs.effect,
        f"a new intent, {AT_ONCE} at once": costs.create,
        f"a run opened and closed, {AT_ONCE} at once": costs.run,
        f"a cancel and its aftermath, {AT_ONCE} at once": costs.cancel,
    }.items():
        _cells(what, [f"{part * 1000:.3f}" for part in (*cpu, sum(cpu))])


def growth(small: Store, large: Store, wanted: int) -> None:
    _say(
        f"With {small.operations:,} and with {large.operations:,} operations stored, {growing.BATCH} to an "
        f"intent but for {small.in_largest:,} and {large.in_largest:,} in the largest. Filling took "
        f"{large.fill_seconds:.0f} s, with fsync off; it is on again here. Times are the median (and "
        "range) of the rounds, in the small store and then in the large."
    )
    if large.operations < wanted:
        _row(f"{wanted:,} stored", f"MISSED: time ran out at {large.operations:,}; raise --fill-seconds")
    _row("a settled operation in Redis", _judged(large.bytes_each / KIB, 2, "KiB"))
    for what, few in small.seconds.items():
        many = large.seconds[what]
        base = statistics.median(few)
        grown = _judged(statistics.median(many) / base, FLAT, "times") if base else "too little to compare"
        _row(what, f"{_spread(few)}, {_spread(many)}: {grown}")


def million(found: Estimate) -> None:
    _say(
        f"AN ESTIMATE, NOT A MEASUREMENT: {estimate.RUNS:,} concurrent runs. It assumes that each has an "
        f"intent of its own, lasts {estimate.RUN_SECONDS} s and has an effect every "
        f"{estimate.SECONDS_BETWEEN_EFFECTS} s; that {estimate.CANCELLED:.0%} are cancelled; "
        f"{found.connections:,} worker connections; cores like these; requests that share messages as well "
        f"as they do with {AT_ONCE} at once on one connection; and costs that add up in a straight line over "
        "many nodes, which has not been tried. It leaves out Redis's replicas, TLS, the network, the task "
        "queue and the agents' own work."
    )
    _columns("Busy cores", _PARTS)
    for what, cores in (found.cores | {"in all": found.total}).items():
        _cells(what, [f"{part:.1f}" for part in cores])
    needed = found.provisioned
    _cells(f"cores to provide, {estimate.UTILISATION:.0%} busy", map(str, needed))
    _row("that is", f"{needed.plane} control-plane replicas, and {needed.redis} Redis primaries")
    _row("partitions, set at the first start", f"at least {needed.redis}")
    _row("workers' memory, for the runs", f"{found.worker_bytes / GIB:.0f} GiB")
    _row("Redis's memory, for the live runs", f"{found.live_bytes / GIB:.0f} GiB")
    _row(f"and to retain {estimate.RETAINED_HOURS} h of ended ones", f"{found.retained_bytes / GIB:.0f} GiB")


def _judged(figure: float, most: float, unit: str) -> str:
    shown = f"{figure:.0f}" if figure >= 100 else f"{figure:.2f}"
    return f"{shown} {unit}  {'MET' if figure <= most else 'MISSED'} (at most {most:g})"


def _spread(seconds: list[float]) -> str:
    return (
        f"{statistics.median(seconds) * 1000:.2f} ms ({min(seconds) * 1000:.2f} to {max(seconds) * 1000:.2f})"
    )


def _say(text: str) -> None:
    print("\n" + textwrap.fill(text, 110))


def _row(what: str, figure: str) -> None:
    print(f"  {what:40}{figure}", flush=True)


def _columns(heading: str, names: Iterable[str]) -> None:
    print(f"\n{heading:42}" + "".join(f"{name:>14}" for name in names))


def _cells(what: str, cells: Iterable[str]) -> None:
    _row(what, "".join(f"{cell:>14}" for cell in cells))
