"""From rounds to figures: one for each row and entrant."""

import statistics
from typing import NamedTuple

from benchmarks.peers.rounds import Gap, Record
from benchmarks.peers.trials import Sizes


class Row(NamedTuple):
    trial: str
    title: str
    # A count is summed over the rounds. Anything else is their median.
    unit: str


ROWS = {
    "stop_p50": Row("stop", "Cancel to stop, p50", "seconds"),
    "stop_p99": Row("stop", "Cancel to stop, p99", "seconds"),
    "effect_p50": Row("effect", "One effect, p50", "seconds"),
    "rate": Row("rate", "Effects a second, {at_once} at once", "a second"),
    "all_stopped": Row("crowd", "{crowd:,} running, all stopped", "seconds"),
    "frozen": Row("frozen", "A frozen worker pays after a cancel", "count"),
    "late": Row("late", "Land after a cancel has returned", "count"),
}


class Figure(NamedTuple):
    value: float
    lowest: float
    highest: float
    rounds: int
    samples: int
    # Of a count: how many of those effects the system's record shows as done.
    reported: int | None = None


# By row, then by entrant.
Table = dict[str, dict[str, Figure | Gap]]


def tabulate(records: dict[str, Record]) -> Table:
    return {
        row: {name: cell for name, record in records.items() if (cell := _cell(row, record))} for row in ROWS
    }


def _cell(row: str, record: Record) -> Figure | Gap | None:
    trial = ROWS[row].trial
    if gap := record.gaps.get(trial):
        return gap
    if not (results := record.rounds.get(trial)):
        return None
    values = [result.figures[row] for result in results]
    spread = min(values), max(values), len(values), sum(result.samples for result in results)
    if ROWS[row].unit == "count":
        return Figure(sum(values), *spread, sum(result.figures[f"{row}_reported"] for result in results))
    return Figure(statistics.median(values), *spread)


def title(row: str, sizes: Sizes) -> str:
    return ROWS[row].title.format_map(vars(sizes))


def amount(row: str, value: float) -> str:
    if ROWS[row].unit != "seconds":
        return f"{value:,.0f}"
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1000:.{2 if value < 0.01 else 1 if value < 0.1 else 0}f} ms"
