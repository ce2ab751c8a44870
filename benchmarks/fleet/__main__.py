"""Cancelling 100,000 tasks, under one intent and as a group of intents, while another tenant works.

Each figure is printed beside its target. It exits with 1 if something is admitted after the fence, a target
sees more than its limit, or the receipt is wrong.
"""

import argparse
import gc

import uvloop

from benchmarks import machine, release
from benchmarks.fleet import trial
from benchmarks.fleet.fleet import Fleet
from benchmarks.options import positive

PARTS = "intent", "group", "against"


async def main(given: argparse.Namespace) -> None:
    print(f"{machine.describe()}; {machine.servers()}")
    took = {}
    for part in (part for part in PARTS if part in given.only):
        measured = given.against if part == "against" else release.THIS
        fleet = Fleet(measured, given.tasks, grouped=part != "intent", low_priority=given.low_priority)
        print(
            f"{measured.name}: {fleet.tasks:,} tasks in one {'group' if fleet.grouped else 'intent'}, "
            f"{fleet.running:,} running, {fleet.operations:,} operations in flight",
            flush=True,
        )
        async with fleet:
            judged = part != "against"
            took[part] = await (
                trial.judge(fleet, given.quiet, given.samples) if judged else trial.collect(fleet)
            )
    if {"group", "against"} <= took.keys():
        ratio = took["group"] / took["against"]
        figure = f"{ratio:.2f} of its time: {took['group']:.1f} s and {took['against']:.1f} s"
        print(f"beside {given.against.name}")
        trial.show("a group, until all is collected", figure, ratio <= 0.25, "0.25 of release 0.1's")


def _tasks(text: str) -> int:
    if not text.isdecimal() or not int(text) or int(text) % 200:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of 200")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="`against` is the group on another release"
    )
    option("--tasks", type=_tasks, default=100_000, help="a multiple of 200 (default: 100,000)")
    option("--samples", type=positive(int), default=3, help="of one intent's fence (default: 3)")
    option("--quiet", type=positive(float), default=30, help="seconds for the quiet p99 (default: 30)")
    option("--low-priority", action="store_true", help="the stopped workers get CPU after everything else")
    release.add_option(parser, release.FIRST)
    # As `rescind worker` has it, so that the baseline is not handicapped.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(main(parser.parse_args()))
