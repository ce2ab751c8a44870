"""`make bench-scale`: that it runs, owns up to a store that it could not fill, and does its sums."""

import re
import subprocess
import sys

import pytest

from benchmarks.scale.estimate import estimate
from benchmarks.scale.idling import Beating, Footprint
from benchmarks.scale.site import ROOT, Cpu
from benchmarks.scale.working import Costs


def test_it_runs_and_says_when_it_stored_fewer_operations_than_it_was_asked_to():
    sizes = "--fill-seconds=1e-9 --rounds=1 --samples=2 --runs=10 --connections=10 --requests=5 --seconds=0.2"
    ended = subprocess.run(
        [sys.executable, "-m", "benchmarks.scale", *sizes.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"1,000,000 stored +MISSED: time ran out at 100;", ended.stdout)
    assert float(re.search(r"a settled operation in Redis +(\S+) KiB", ended.stdout)[1]) > 0
    assert "AN ESTIMATE, NOT A MEASUREMENT" in ended.stdout


def test_the_estimate_scales_each_cost_by_its_rate():
    free, millisecond = Cpu(0, 0, 0, 0), Cpu(0, 0.001, 0, 0)
    costs = Costs(lone_effect=free, effect=millisecond, create=free, run=free, cancel=millisecond)
    beating = Beating(connections=5, runs=5000, heartbeats_a_second=5, cores=Cpu(0, 0.12, 0, 0))
    found = estimate(costs, beating, Cpu(0, 0.02, 0, 0), Footprint(worker=20_000, redis=3000), 1000)

    # 200 times the heartbeats above idle; 16,667 effects and 167 cancels a second.
    assert found.total.plane == pytest.approx(20 + 16.667 + 0.167, abs=0.01)
    assert (found.connections, found.provisioned.plane) == (1000, 62)
    assert (found.worker_bytes, found.live_bytes) == (20e9, 8e9)
