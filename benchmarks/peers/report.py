"""A run's figures, settings and verdicts, as text and as JSON."""

import json
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.peers.figures import ROWS, Figure, Table, amount, title
from benchmarks.peers.rounds import SLOW_SECONDS, Gap, Record
from benchmarks.peers.target import PAYMENT_SECONDS
from benchmarks.peers.trials import REST_SECONDS, Sizes
from benchmarks.peers.verdicts import Verdict

_WIDTH = 110
_NAME = 28


class Run(NamedTuple):
    machine: str
    sizes: Sizes
    records: dict[str, Record]
    table: Table
    verdicts: list[Verdict]


def as_text(run: Run) -> str:
    return "\n".join([run.machine, *_method(run), *_settings(run), *_figures(run), *_verdicts(run)])


def as_json(run: Run) -> str:
    return json.dumps(
        {
            "machine": run.machine,
            "sizes": vars(run.sizes),
            "entrants": {
                name: {
                    "versions": record.versions,
                    "settings": record.settings,
                    "rounds": {
                        trial: [one._asdict() for one in each] for trial, each in record.rounds.items()
                    },
                }
                for name, record in run.records.items()
            },
            "figures": {
                row: {"unit": ROWS[row].unit, "of": {name: cell._asdict() for name, cell in cells.items()}}
                for row, cells in run.table.items()
            },
            "verdicts": [verdict._asdict() for verdict in run.verdicts],
        },
        indent=2,
    )


def _method(run: Run) -> list[str]:
    sizes = run.sizes
    return textwrap.wrap(
        f"A figure is the median of its rounds, with their range; a count is their sum. In a "
        f"round, effects are timed for {sizes.seconds:g} s. There are {sizes.samples} cancels, each after at "
        f"least {REST_SECONDS * 1000:g} ms idle; a peer gets as many of them as fit in {sizes.seconds:g} s, "
        "and a p99 of under 100 samples a round is just the slowest. A stop is awaited for "
        f"{sizes.patience:g} s, and a crowd's for {4 * sizes.patience:g} s. A peer's trial that takes over "
        f"{SLOW_SECONDS} s, or is out of time, is not repeated. A payment lands "
        f'{PAYMENT_SECONDS * 1000:g} ms after it is sent, and is "reported" if the system shows it as done '
        f"within {sizes.grace:g} s.",
        _WIDTH,
    )


def _settings(run: Run) -> Iterator[str]:
    yield "\nSettings"
    for name, record in run.records.items():
        gap = next(iter(record.gaps.values()), None)
        text = f"{record.versions}. {record.settings}" if record.versions else _gap(gap)
        yield textwrap.fill(
            text, _WIDTH, initial_indent=f"  {name:{_NAME}}", subsequent_indent=" " * (_NAME + 2)
        )


def _figures(run: Run) -> Iterator[str]:
    for row, cells in run.table.items():
        if cells:
            yield f"\n{title(row, run.sizes)}"
        for name, cell in cells.items():
            shown = _gap(cell) if isinstance(cell, Gap) else _figure(row, cell)
            said = {each.remark for each in run.records[name].rounds.get(ROWS[row].trial, [])} - {""}
            yield f"  {name:{_NAME}}{shown}" + (f"; it had said: {' / '.join(sorted(said))}" if said else "")


def _figure(row: str, figure: Figure) -> str:
    if row == "frozen":
        return f"{figure.value} of {figure.samples}, {figure.reported} reported"
    if row == "late":
        return f"{figure.value} after {figure.samples} cancels, {figure.reported} reported"
    spread = f"{amount(row, figure.lowest)} to {amount(row, figure.highest)}" if figure.rounds > 1 else ""
    return f"{amount(row, figure.value):>9}   {spread:24}rounds: {figure.rounds}, samples: {figure.samples:,}"


def _gap(gap: Gap) -> str:
    return f"{gap.kind}: {gap.reason}"


def _verdicts(run: Run) -> Iterator[str]:
    yield "\nTargets"
    for target, verdict, evidence in run.verdicts:
        yield f"  {verdict:12}{target:47}{evidence}"
