"""Rescind beside a floor, Restate, Temporal, DBOS and Celery, with each target judged from the same run.

It exits with 1 if a system failed, or did not do the work. A missed target is printed, and is no error.
"""

import argparse
import os

import uvloop

from benchmarks import machine, options
from benchmarks.peers import chart, figures, report, rounds, verdicts, work
from benchmarks.peers.trials import TRIALS, Sizes

# These outrank the peers' arguments, and could name a developer's own broker or collector.
_FOREIGN_SETTINGS = ("CELERY_", "DBOS", "RESTATE_", "TEMPORAL_", "OTEL_")
SYSTEMS = list(dict.fromkeys(entrant.system for entrant in rounds.ENTRANTS))


def chosen(only: list[str]) -> list[rounds.Entrant]:
    systems, trials = set(only) & {*SYSTEMS} or SYSTEMS, set(only) & {*TRIALS} or TRIALS
    return [
        entrant._replace(trials=wanted)
        for entrant in rounds.ENTRANTS
        if entrant.system in systems and (wanted := tuple(each for each in entrant.trials if each in trials))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--json", type=options.output, metavar="FILE", help="every figure and round")
    parser.add_argument("--chart", type=options.output, metavar="FILE", help="an SVG of the speeds")
    names = [*SYSTEMS, *TRIALS]
    parser.add_argument("--only", nargs="+", choices=names, default=[], metavar="NAME", help=", ".join(names))
    given, sizes = options.parse(parser, Sizes)
    for name in [name for name in os.environ if name.startswith(_FOREIGN_SETTINGS)]:
        del os.environ[name]

    where = machine.describe()
    work.collect_rarely()
    records = uvloop.run(rounds.play(chosen(given.only), sizes))
    table = figures.tabulate(records)
    run = report.Run(where, sizes, records, table, verdicts.judge(table))
    print(report.as_text(run))
    for path, render in ((given.json, report.as_json), (given.chart, chart.as_svg)):
        if path:
            path.write_text(render(run))
    return any(gap.kind == "failed" for record in records.values() for gap in record.gaps.values())


if __name__ == "__main__":
    raise SystemExit(main())
