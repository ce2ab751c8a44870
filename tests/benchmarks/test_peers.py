"""`make bench`: that it runs, that it notices work left undone, and how it judges. Speed is not tested."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.peers import figures, rounds, verdicts
from benchmarks.peers.rounds import ENTRANTS, Entrant, Gap, Record
from benchmarks.peers.stage import ROOT
from benchmarks.peers.systems import floor
from benchmarks.peers.trials import Result, Sizes

TINY = Sizes(rounds=1, samples=3, seconds=0.5, at_once=3, crowd=5, freezes=1, interruptions=2, patience=40)
SMALL = [f"--{name.replace('_', '-')}={value}" for name, value in vars(TINY).items()]


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks.peers", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def printed(text, name):
    """Of the last line with this name in the text's Markdown tables."""
    lines = [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines()]
    return [line[1:] for line in lines if line[0] == name][-1]


def test_a_seal_stops_a_frozen_worker_and_without_one_its_payment_is_on_the_receipt(tmp_path):
    ended = bench(*SMALL, f"--json={tmp_path}/json", f"--chart={tmp_path}/svg", "--only", "rescind", "floor")
    assert ended.returncode == 0, ended.stdout + ended.stderr

    run = json.loads((tmp_path / "json").read_text())
    frozen, late = run["figures"]["frozen"]["of"], run["figures"]["late"]["of"]["Rescind"]
    assert (frozen["Rescind"]["value"], frozen["Rescind"]["reported"]) == (1, 1)
    assert frozen["Rescind, sealed target"]["value"] == 0
    assert "the target refused the payment" in ended.stdout
    assert late["reported"] == late["value"]
    assert run["figures"]["stop_p50"]["of"]["Floor"]["samples"] == TINY.samples
    assert printed(ended.stdout, "Effects a second: ahead of Restate")[0] == "NOT JUDGED"
    [rate] = run["entrants"]["Rescind"]["rounds"]["rate"]
    assert {"worker", "server", "store"} <= set(rate["cpu"])
    assert "5 running, all stopped" in "".join(ElementTree.parse(tmp_path / "svg").getroot().itertext())


def test_restate_does_every_trial_and_records_a_frozen_payment_if_it_is_left_to_wait():
    ended = bench(*SMALL, "--only", "restate")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    if "not run: restate-server" in ended.stdout:
        pytest.skip("Restate's server could not be fetched")
    assert printed(ended.stdout, "Restate, defaults")[:3] == ["1 of 1", "0", "[409] killed"]
    assert printed(ended.stdout, "Restate, tuned")[:3] == ["1 of 1", "1", "still running"]


@pytest.mark.parametrize("option", ["--rounds=0", "--only=nobody", "--json=/no/such/folder/run.json"])
def test_a_bad_option_is_refused_before_anything_runs(option):
    ended = bench(option)
    assert ended.returncode == 2
    assert option.partition("=")[2] in ended.stderr.splitlines()[-1]


async def test_unrecorded_effects_and_a_missing_peer_give_a_reason_and_no_figure(monkeypatch):
    async def off_by_one(self, job, recorded=floor.Driver.recorded):
        return {number + 1 for number in await recorded(self, job)}

    monkeypatch.setattr(floor.Driver, "recorded", off_by_one)
    monkeypatch.setitem(sys.modules, "dbos", None)
    entrants = [Entrant("Floor", "floor", "bare", ("effect",)), Entrant("DBOS", "dbos", "tuned", ("effect",))]
    cells = figures.tabulate(await rounds.play(entrants, TINY))["effect_p50"]
    assert (cells["Floor"].kind, cells["DBOS"].kind) == ("failed", "not run")
    assert "its record lacks 1 of the effects" in cells["Floor"].reason
    assert "dbos" in cells["DBOS"].reason


def verdict(target, row, cells, others=None):
    """Each cell is a gap or its rounds' figures. `others` stands for every entrant that has none."""
    trial, records = figures.ROWS[row].trial, {}
    for entrant in ENTRANTS:
        records[entrant.name] = record = Record()
        cell = cells.get(entrant.name, others) if trial in entrant.trials else None
        if isinstance(cell, Gap):
            record.gaps[trial] = cell
        elif cell:
            found = [each if isinstance(each, dict) else dict.fromkeys(figures.ROWS, each) for each in cell]
            record.rounds[trial] = [Result(each, 1) for each in found]
    [judged] = [each for each in verdicts.judge(figures.tabulate(records)) if target in each.target]
    return judged.verdict


@pytest.mark.parametrize(
    ("target", "row", "rival", "enough", "too_little"),
    [
        ("ahead of Restate", "rate", "Restate, defaults", 101, 99),
        ("ahead of Restate", "rate", "Restate, tuned", 101, 99),
        ("at most 2x", "effect_p50", "Floor", 199, 201),
        ("p50 at most 1.5x", "stop_p50", "Floor", 149, 151),
        ("every durable peer", "stop_p50", "Restate, tuned", 99, 101),
        ("every durable peer", "stop_p50", "Temporal, tuned", 99, 101),
        ("ahead of every peer", "all_stopped", "Restate, tuned", 99, 101),
        ("ahead of every peer", "all_stopped", "DBOS, tuned", 99, 101),
    ],
)
def test_a_median_is_judged_against_the_best_rival(target, row, rival, enough, too_little):
    worse = [1 if row == "rate" else 10_000]
    for ours, expected in ((enough, "MET"), (too_little, "MISSED")):
        assert verdict(target, row, {"Rescind": [1, ours, 10_000], rival: [100]}, worse) == expected


def test_a_gap_never_passes_for_a_win():
    def ahead(ours, celery):
        return verdict(
            "ahead of every peer", "all_stopped", {"Rescind": ours, "Celery, defaults": celery}, [2]
        )

    assert ahead([1], Gap("out of time", "only 2 started")) == "MET"
    assert ahead([1], Gap("not run", "no module")) == ahead([1], Gap("failed", "it broke")) == "NOT JUDGED"
    assert ahead([3], Gap("not run", "no module")) == ahead(Gap("out of time", "over 40 s"), [2]) == "MISSED"


def test_a_stop_that_never_came_is_behind_and_a_cancel_that_is_not_durable_is_no_rival():
    def ahead(temporal):
        cells = {"Rescind": [2], "Celery, tuned to stop": [1], "Temporal, defaults": temporal}
        return verdict("every durable peer", "stop_p50", cells, [3])

    assert ahead(Gap("out of time", "over 10 s")) == "MET"
    assert ahead(Gap("out of time", "only 0 started")) == "NOT JUDGED"


def test_one_payment_past_a_seal_or_off_the_receipt_is_a_miss():
    none, hidden = {"frozen": 0, "frozen_reported": 0}, {"frozen": 1, "frozen_reported": 0}
    assert verdict("sealed", "frozen", {"Rescind, sealed target": [none, none, hidden]}) == "MISSED"
    assert verdict("otherwise", "frozen", {"Rescind": [none, none, hidden]}) == "MISSED"
    assert verdict("otherwise", "frozen", {"Rescind": [none]}) == "NOT JUDGED"
