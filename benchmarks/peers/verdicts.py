"""The targets, each judged against figures of the same run."""

from typing import NamedTuple

from benchmarks.peers.figures import ROWS, Figure, Table, amount
from benchmarks.peers.rounds import ENTRANTS, Gap

MET, MISSED, NOT_JUDGED = "MET", "MISSED", "NOT JUDGED"
FLOORS, RESTATE = ("floor",), ("restate",)
# Celery's cancel returns before anything is written.
DURABLE_PEERS = (*RESTATE, "temporal", "dbos")
PEERS = (*DURABLE_PEERS, "celery")


class Verdict(NamedTuple):
    target: str
    verdict: str
    evidence: str


def judge(table: Table) -> list[Verdict]:
    return [
        Verdict(target, *found)
        for target, found in {
            "Effects a second: ahead of Restate": _beside(table, "rate", RESTATE, 1),
            "One effect: at most 2x the floor": _beside(table, "effect_p50", FLOORS, 2),
            "Cancel to stop: p50 at most 1.5x the floor": _beside(table, "stop_p50", FLOORS, 1.5),
            "Cancel to stop: ahead of every durable peer": _beside(table, "stop_p50", DURABLE_PEERS, 1),
            "All stopped: ahead of every peer": _beside(table, "all_stopped", PEERS, 1),
            "Frozen worker: never acts on a sealed target": _never(
                table["frozen"].get("Rescind, sealed target")
            ),
            "Frozen worker: otherwise on the receipt": _reported(table["frozen"].get("Rescind")),
            "Late effects: all on the receipt": _reported(table["late"].get("Rescind")),
        }.items()
    ]


def _beside(table: Table, row: str, systems: tuple[str, ...], factor: float) -> tuple[str, str]:
    """Rescind against the best of the others. One that is absent can turn a pass into no verdict."""
    cells = table[row]
    if not isinstance(ours := cells.get("Rescind"), Figure):
        return _without(ours)
    rivals = [each.name for each in ENTRANTS if each.system in systems and ROWS[row].trial in each.trials]
    values = {name: cell.value for name in rivals if isinstance(cell := cells.get(name), Figure)}
    if not values:
        return NOT_JUDGED, "nothing to compare it with"
    more_is_better = ROWS[row].unit == "a second"
    best = (max if more_is_better else min)(values, key=values.__getitem__)
    ratio = ours.value / values[best]
    evidence = f"{amount(row, ours.value)} is {ratio:.2f}x the {amount(row, values[best])} of {best}"
    if ratio < factor if more_is_better else ratio > factor:
        return MISSED, evidence
    behind = [name for name in rivals if _is_behind(row, cells.get(name))]
    if absent := [name for name in rivals if name not in {*values, *behind}]:
        return NOT_JUDGED, f"{evidence}, but there is no figure for {'; '.join(absent)}"
    return MET, evidence


def _never(acts: Figure | Gap | None) -> tuple[str, str]:
    if not isinstance(acts, Figure):
        return _without(acts)
    return MISSED if acts.value else MET, f"{acts.value} of {acts.samples}"


def _reported(landed: Figure | Gap | None) -> tuple[str, str]:
    if not isinstance(landed, Figure):
        return _without(landed)
    if not landed.value:
        return NOT_JUDGED, "none landed"
    return MET if landed.reported == landed.value else MISSED, f"{landed.reported} of {landed.value}"


def _without(gap: Gap | None) -> tuple[str, str]:
    return (MISSED, f"{gap.kind}: {gap.reason}") if gap and gap.kind != "not run" else (NOT_JUDGED, "not run")


def _is_behind(row: str, cell: Figure | Gap | None) -> bool:
    """It did not stop in time, or could not start its crowd. Another gap may hide a better figure."""
    if not isinstance(cell, Gap) or cell.kind != "out of time":
        return False
    return row == "all_stopped" or (row == "stop_p50" and cell.reason.startswith("over"))
