"""A run's figures, settings and verdicts, as text with Markdown tables, and as JSON."""

import json
import statistics
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.peers.figures import ROWS, Figure, Table, title
from benchmarks.peers.rounds import SLOW_SECONDS, Gap, Record
from benchmarks.peers.target import PAYMENT_SECONDS
from benchmarks.peers.trials import REST_SECONDS, Sizes
from benchmarks.peers.verdicts import MISSED, Verdict

_WIDTH = 110
_NAME = 28
_COLUMN = 48
_PROCESSES = {"worker": "Worker", "server": "Server", "store": "Redis or PostgreSQL", "NATS": "NATS"}


class Run(NamedTuple):
    machine: str
    sizes: Sizes
    records: dict[str, Record]
    table: Table
    verdicts: list[Verdict]


def as_text(run: Run) -> str:
    parts = _method, _settings, _speeds, _samples, _cpu, _payments, _verdicts
    return "\n".join([run.machine, *(line for part in parts for line in part(run))])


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


def _speeds(run: Run) -> Iterator[str]:
    rows = [row for row, cells in run.table.items() if cells and ROWS[row].unit != "count"]
    titles = [title(row, run.sizes) + (", ms" if ROWS[row].unit == "seconds" else "") for row in rows]
    lines = [[name, *(_speed(row, run.table[row].get(name)) for row in rows)] for name in run.records]
    return _table(["System", *titles], lines)


def _speed(row: str, cell: Figure | Gap | None) -> str:
    if not isinstance(cell, Figure):
        return _gap(cell)
    scale = 1000 if ROWS[row].unit == "seconds" else 1
    value, lowest, highest = (_number(each * scale) for each in (cell.value, cell.lowest, cell.highest))
    return f"{value} ({lowest}\N{EN DASH}{highest})" if cell.rounds > 1 else value


def _number(value: float) -> str:
    return f"{value:,.{2 if value < 1 else 1 if value < 10 else 0}f}"


def _cpu(run: Run) -> Iterator[str]:
    lines = []
    for name, cell in run.table["rate"].items():
        if isinstance(cell, Figure):
            spent = [result.cpu for result in run.records[name].rounds["rate"]]
            parts = [statistics.median(each.get(part, 0) for each in spent) for part in _PROCESSES]
            lines.append([name, *(f"{part * 1000:.2f}" if part else "" for part in [*parts, sum(parts)])])
    return _table(["CPU for each effect, ms", *_PROCESSES.values(), "In all"], lines)


def _payments(run: Run) -> Iterator[str]:
    lines = []
    for name, record in run.records.items():
        frozen, late = (run.table[row].get(name) for row in ("frozen", "late"))
        said = " / ".join(sorted({each.remark for each in record.rounds.get("frozen", [])}))
        lines.append([name, *_count(frozen, "{} of {}"), said, *_count(late, "{} after {} cancels")])
    frozen, late = (title(row, run.sizes) for row in ("frozen", "late"))
    return _table(["System", frozen, "Reported", "Said before the thaw", late, "Reported"], lines)


def _count(cell: Figure | Gap | None, shape: str) -> tuple[str, str]:
    if not isinstance(cell, Figure):
        return _gap(cell), ""
    return shape.format(cell.value, cell.samples), str(cell.reported) if cell.value else ""


def _gap(gap: Gap | None) -> str:
    return "" if not gap else gap.reason if gap.kind == "out of time" else f"{gap.kind}: {gap.reason}"


def _samples(run: Run) -> list[str]:
    cells = run.table["stop_p50"].items()
    counts = [f"{name} {cell.samples:,}" for name, cell in cells if isinstance(cell, Figure)]
    return ["", *textwrap.wrap(f"Cancels timed: {'; '.join(counts)}.", _WIDTH)] if counts else []


def _verdicts(run: Run) -> Iterator[str]:
    lines = [
        [target, f"**{verdict}**" if verdict == MISSED else verdict, evidence]
        for target, verdict, evidence in run.verdicts
    ]
    return _table(["Target", "Verdict", "Result"], lines)


def _table(titles: list[str], lines: list[list[str]]) -> Iterator[str]:
    """Markdown, lined up so that it reads in a terminal too. A line with only its name is left out."""
    if not (lines := [line for line in lines if any(line[1:])]):
        return
    lines = [[" ".join(cell.replace("|", "/").split()) for cell in line] for line in [titles, *lines]]
    widths = [min(max(map(len, column)), _COLUMN) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    yield ""
    for line in lines:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"
