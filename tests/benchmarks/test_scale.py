"""`make bench-scale`: that it runs, owns up to a store that it could not fill, and does its sums."""

import re
import subprocess
import sys

import pytest

from benchmarks.scale import report
from benchmarks.scale.estimate import estimate
from benchmarks.scale.idling import Beating, Footprint
from benchmarks.scale.site import ROOT, Cpu
from benchmarks.scale.working import Costs


def printed(arguments):
    command = [sys.executable, "-m", "benchmarks.scale", *arguments.split()]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_it_says_when_it_stored_fewer_operations_than_it_was_asked_to():
    out = printed("--only growth --fill-seconds=1e-9 --rounds=1 --samples=2 --seconds=0.2")
    assert "MISSED: 1,000,000 stored. Time ran out at 100;" in out
    assert "ESTIMATE" not in out


@pytest.mark.timeout(300)
def test_the_estimate_runs_the_parts_that_it_is_made_from():
    out = printed(
        "--only estimate --rounds=1 --runs=10 --runs-each=2 --connections=10 --idle-seconds=1.5 --requests=5 "
        "--seconds=0.2 --replicas=2 --repeats=1 --load-seconds=0.5"
    )
    assert float(re.search(r"A settled operation in Redis \| 2 KiB \| \**(\S+) KiB", out)[1]) > 0
    assert "40 runs take" in " ".join(out.split())
    shapes = re.findall(r"^\| (\d) \| (\d) \| [1-9][\d,]* \(", out, re.MULTILINE)
    assert shapes == [("1", "1"), ("2", "1"), ("1", "3"), ("2", "3")]
    assert "on 2 replicas and 3 shards" in " ".join(out.split())


def test_both_releases_search_past_the_first_page():
    out = printed("--only search --intents=1500 --repeats=1")
    assert "| This code |" in out
    assert re.search(r"\| Release 0.1 \| .*? \| [2-9] \|", out)


@pytest.mark.parametrize(("plane", "verdict"), [(0.112, "MET"), (0.115, "MISSED")])
def test_idle_cost_is_judged_by_how_it_grows_with_the_runs_above_a_stack_with_none(capsys, plane, verdict):
    cores = {0: 0.1, 50: 0.105, 500: 0.11, 20_000: plane}
    report.heartbeats([Beating(5, runs, 5, 100, Cpu(0, used, 0, 0)) for runs, used in cores.items()], [])
    assert f"{verdict}: idle cost" in capsys.readouterr().out


@pytest.mark.parametrize(("spread", "factor", "replicas"), [(0.0005, 1, 62), (0.002, 2, 90)])
def test_the_estimate_scales_each_cost_by_its_rate_and_by_what_more_nodes_add(spread, factor, replicas):
    free, millisecond = Cpu(0, 0, 0, 0), Cpu(0, 0.001, 0, 0)
    costs = Costs(lone_effect=free, effect=millisecond, create=free, run=free, cancel=millisecond)
    beating = Beating(connections=5, runs=5000, heartbeats=5, commands=0, cores=Cpu(0, 0.12, 0, 0))
    idle, run = Cpu(0, 0.02, 0.01, 0), Footprint(worker=20_000, redis=3000)
    found = estimate(costs, Cpu(0, spread, 0, 0), beating, idle, run, 1000)

    # 200 times the heartbeats above idle; 16,667 effects and 167 cancels a second.
    assert found.total.plane == pytest.approx(20 + factor * (16.667 + 0.167), abs=0.01)
    assert (found.connections, found.provisioned.plane, found.total.redis) == (1000, replicas, 0)
    assert (found.worker_bytes, found.live_bytes) == (20e9, 8e9)
