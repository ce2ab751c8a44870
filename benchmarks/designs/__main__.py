"""Four designs for stopping work, on one seeded workload, without faults and under one schedule of them.

Prints two Markdown tables, whose cells are the median over the seeds, and the range. Exits with 1 if an
account of Rescind's differed from the target's database.
"""

import argparse
import resource
import statistics
import sys

import uvloop

from benchmarks.designs.judge import Figures
from benchmarks.designs.stage import staged
from benchmarks.designs.workload import Faults, Job, draw_faults, draw_jobs

DESIGNS = {
    "token": ("Token", "NATS, a dispatcher"),
    "flag": ("Flag", "NATS, a dispatcher, Redis"),
    "gate": ("Gate alone", "NATS, a dispatcher, Redis"),
    "rescind": ("Rescind", "NATS with JetStream, Redis, a control plane, a seal for each effect"),
}
# Each figure's label, its scale and its decimal places.
ROWS = {
    "landed": ("Effects in all", 1, 0),
    "exposed": ("Branches on the frozen and the killed worker", 1, 0),
    "after_asking": ("Effects that landed after the stop was called", 1, 0),
    "stale": ("Stale effects: landed after it returned", 1, 0),
    "begun_after": ("Of those, begun after it returned", 1, 0),
    "unaccounted_at_close": ("Not accounted for when the account closed", 1, 0),
    "unaccounted": ("Not accounted for in the end", 1, 0),
    "compute": ("Compute in all, s", 1, 1),
    "wasted": ("Wasted compute, s", 1, 1),
    "wasted_beside": ("Of that, beside a scoped change, s", 1, 1),
    "reused": ("Steps reused", 1, 0),
    "wrongly_reused": ("Of those, wrongly", 1, 0),
    "wrong_jobs": ("Jobs with a wrong result", 1, 0),
    "call": ("The stop call: median, ms", 1000, 1),
    "call_worst": ("The stop call: longest, ms", 1000, 0),
    "stop": ("Time to stop: median, ms", 1000, 0),
    "stop_worst": ("Time to stop: longest, ms", 1000, 0),
    "closed_worst": ("Time to a closed account: longest, s", 1, 2),
    "replanned": ("Time to recover from a change: median, s", 1, 2),
    "taken_over": ("Time to recover from the kill, s", 1, 2),
    "unchanged": ("A job that nobody changed: median, s", 1, 2),
    "cpu": ("CPU of all processes, with their start, s", 1, 1),
}


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


async def trial(design: str, jobs: list[Job], faults: Faults) -> Figures:
    before = cpu_seconds()
    async with staged(design, faults) as stage:
        figures = await stage.play(jobs)
    return figures | {"cpu": cpu_seconds() - before}


def cell(trials: list[Figures], row: str) -> str:
    _, scale, places = ROWS[row]
    if not (values := [value * scale for each in trials if (value := each[row]) is not None]):
        return ""
    low, middle, high = (f"{pick(values):,.{places}f}" for pick in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(title: str, trials: dict[str, list[Figures]]) -> str:
    rows = [[title, *(DESIGNS[design][0] for design in trials)], ["---"] * (len(trials) + 1)]
    for row, (label, _, _) in ROWS.items():
        if any(cells := [cell(each, row) for each in trials.values()]):
            rows.append([label, *cells])
    rows.append(["Parts, besides workers and target", *(DESIGNS[design][1] for design in trials)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=21)
    parser.add_argument("--undeclared", type=float, default=0.2, help="share of steps that hide a dependency")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")
    if not 0 <= options.undeclared <= 1:
        parser.error(f"--undeclared is a share from 0 to 1, not {options.undeclared}")
    unaccounted = False
    for title, faulty in {"No faults": False, "Under faults": True}.items():
        trials: dict[str, list[Figures]] = {design: [] for design in options.designs}
        for seed in options.seeds:
            jobs = draw_jobs(seed, options.jobs, options.undeclared)
            faults = draw_faults(seed, jobs) if faulty else Faults()
            for design, figures in trials.items():
                print(f"{title}, seed {seed}: {design}", file=sys.stderr)
                figures.append(uvloop.run(trial(design, jobs, faults)))
        print(table(title, trials), flush=True)
        unaccounted |= any(t["unaccounted"] or t["unaccounted_at_close"] for t in trials.get("rescind", []))
    raise SystemExit(unaccounted)


if __name__ == "__main__":
    main()
