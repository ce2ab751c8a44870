"""Prints each part's figures as the manual's tables. A missed target is in bold."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.scale import estimate, growing, searching, spreading
from benchmarks.scale.estimate import Estimate
from benchmarks.scale.growing import Store
from benchmarks.scale.idling import Beating, Footprint
from benchmarks.scale.searching import Search
from benchmarks.scale.site import Cpu
from benchmarks.scale.spreading import Round, Shape
from benchmarks.scale.working import AT_ONCE, Costs
from benchmarks.tables import judged, say, spread, table, verdict

KIB, GIB = 2**10, 2**30
# The most that a cost may grow from the small case to the large, and still be called flat.
FLAT = 1.25
# Of the other release's time.
SEARCH = 0.5
_PARTS = "Client", "Control plane", "Redis", "NATS"


def footprints(import_seconds: float, run: Footprint, task: Footprint, operation_bytes: float) -> None:
    rows = (
        ("`import rescind`", import_seconds * 1000, 250, " ms"),
        ("An idle run in a worker", run.worker / KIB, 20, " KiB"),
        ("An idle run, as a task", task.worker / KIB, 20, " KiB"),
        ("A settled operation in Redis", operation_bytes / KIB, 2, " KiB"),
    )
    table(
        ["Figure", "Target", "Result"],
        ([what, f"{most}{unit}", judged(figure, most, unit)] for what, figure, most, unit in rows),
    )
    say(f"An idle run takes {run.redis / KIB:.1f} KiB in Redis, with its intent.")


def heartbeats(by_runs: Sequence[Beating], by_connections: Sequence[Beating]) -> None:
    """`by_runs` has no runs, a few, enough to be in every partition, and then more."""

    def cells(load: Beating) -> list[str]:
        counts = load.connections, load.runs // load.connections, load.heartbeats, load.commands
        return [*(f"{count:,.0f}" for count in counts), *_shown([*load.cores, sum(load.cores)], 100, 1)]

    counted = "Connections", "Runs on each", "Heartbeats a second", "Redis commands a second"
    table([*counted, *(f"{part}, %" for part in (*_PARTS, "All"))], map(cells, [*by_runs, *by_connections]))
    idle, few, enough, *_, most = by_runs

    def grown(base: Beating) -> float:
        return _ratio(*(sum(load.cores) - sum(idle.cores) for load in (most, base)))

    verdict(
        f"idle cost follows connections, not runs. On {most.connections} connections, above the row with no "
        f"runs, {most.runs:,} runs take {grown(enough):.2f}x the CPU of {enough.runs:,} (at most {FLAT}x), "
        f"and {grown(few):.2f}x that of {few.runs:,}, which hold leases in fewer partitions.",
        grown(enough) <= FLAT,
    )


def requests(costs: Costs) -> None:
    rows = {
        "An effect, one at a time": costs.lone_effect,
        f"An effect, {AT_ONCE} at once": costs.effect,
        f"A new intent, {AT_ONCE} at once": costs.create,
        f"A run opened and closed, {AT_ONCE} at once": costs.run,
        f"A cancel and its aftermath, {AT_ONCE} at once": costs.cancel,
    }
    table(
        ["ms for each, above idle", *_PARTS, "All"],
        ([what, *_shown([*cpu, sum(cpu)], 1000, 3)] for what, cpu in rows.items()),
    )


def median_cpu(rounds: Sequence[Round | Search]) -> Cpu:
    return Cpu(*map(statistics.median, zip(*(each.cpu for each in rounds), strict=True)))


def replicas(found: dict[Shape, list[Round]]) -> None:
    def cells(shape: Shape, rounds: list[Round]) -> list[str]:
        cpu, rates = median_cpu(rounds), [each.effects_a_second for each in rounds]
        busy = statistics.median(sum(each.cpu) * each.effects_a_second for each in rounds)
        return [*map(str, shape), spread(rates, 0), *_shown([*cpu, sum(cpu)], 1000, 3), f"{busy:.1f}"]

    say(f"{spreading.CONNECTIONS} connections, each with {AT_ONCE} effects at once. CPU is for each effect.")
    cpu = (f"{part}, ms" for part in (*_PARTS, "All"))
    table(
        ["Replicas", "Redis shards", "Effects a second", *cpu, "Cores busy"],
        (cells(*row) for row in found.items()),
    )


def searches(found: dict[str, list[Search]], intents: int) -> None:
    def cells(name: str, rounds: list[Search]) -> list[str]:
        cpu, took = median_cpu(rounds), spread([each.seconds for each in rounds], 2)
        return [
            name[0].upper() + name[1:],
            took,
            f"{rounds[0].pages:,}",
            *_shown([cpu.plane, cpu.redis], 1, 2),
        ]

    what = f"Finding {min(searching.MATCHES, intents)} of {intents:,} intents"
    table(
        [what, "Time, s", "Requests", "Control plane's CPU, s", "Redis's CPU, s"],
        (cells(*row) for row in found.items()),
    )
    ours, theirs = (statistics.median(each.seconds for each in rounds) for rounds in found.values())
    verdict(
        f"a search takes {ours / theirs:.2f}x the time of {list(found)[1]} (at most {SEARCH}x).",
        ours / theirs <= SEARCH,
    )


def growth(small: Store, large: Store, wanted: int) -> None:
    def cells(what: str) -> list[str]:
        few, many = small.seconds[what], large.seconds[what]
        base = statistics.median(few)
        grown = judged(statistics.median(many) / base, FLAT, "x") if base else "too little to compare"
        return [what, spread(few, 2, 1000), spread(many, 2, 1000), grown]

    say(
        f"Each intent has {growing.BATCH} operations, but for {small.in_largest:,} and {large.in_largest:,} "
        f"in the largest. Filling took {large.fill_seconds:.0f} s, with fsync off; it is on again here. A "
        f"settled operation takes {judged(large.bytes_each / KIB, 2, ' KiB')} in the large store."
    )
    stored = (f"{store.operations:,} stored" for store in (small, large))
    table(["Median and range, ms", *stored, "Ratio"], map(cells, small.seconds))
    if large.operations < wanted:
        verdict(f"{wanted:,} stored. Time ran out at {large.operations:,}; raise --fill-seconds.", False)


def million(found: Estimate, shape: Shape) -> None:
    say(
        f"AN ESTIMATE, NOT A MEASUREMENT: {estimate.RUNS:,} concurrent runs. It assumes that each has an "
        f"intent of its own, lasts {estimate.RUN_SECONDS} s and has an effect every "
        f"{estimate.SECONDS_BETWEEN_EFFECTS} s; that {estimate.CANCELLED:.0%} are cancelled; "
        f"{found.connections:,} worker connections; cores like these; and that requests cost no more on many "
        f"nodes than on {shape.replicas} replicas and {shape.shards} shards, which has not been tried. It "
        "leaves out Redis's replicas, TLS, the network, the task queue and the agents' own work."
    )
    needed = found.provisioned
    table(
        ["Cores like these", *_PARTS],
        [
            ["A request's cost on several nodes, beside one", *(f"{part:.2f}x" for part in found.dearer)],
            *([f"Busy with {what}", *_shown(cores, 1, 1)] for what, cores in found.cores.items()),
            ["Busy in all", *_shown(found.total, 1, 1)],
            [f"To provide, at {estimate.UTILISATION:.0%} busy", *map(str, needed)],
        ],
    )
    say(
        f"That is {needed.plane} control-plane replicas and {needed.redis} Redis primaries, and so at least "
        f"{needed.redis} partitions. The runs take {found.worker_bytes / GIB:.0f} GiB in the workers and "
        f"{found.live_bytes / GIB:.0f} GiB in Redis. Retaining {estimate.RETAINED_HOURS} h of ended runs "
        f"takes {found.retained_bytes / GIB:.0f} GiB more."
    )


def _shown(figures: Iterable[float], factor: float, digits: int) -> list[str]:
    return [f"{figure * factor:.{digits}f}" for figure in figures]


def _ratio(figure: float, base: float) -> float:
    return figure / base if base > 0 else float("inf")
