"""`python -m benchmarks.turns`: that it runs, and that its counts are flat over a short conversation."""

import re
import subprocess
import sys

from benchmarks.scale.site import ROOT


def test_it_runs_and_counts_the_gate_and_the_reconciler_apart():
    command = [sys.executable, "-m", "benchmarks.turns", "--turns=30", "--rounds=1"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "Turns 2 to 6, and turns 32 to 41" in ended.stdout
    assert re.search(r"gate: commands a turn +[1-9].* MET", ended.stdout)
    assert re.search(r"reconciler: commands a turn +[1-9]", ended.stdout)
    assert re.search(r"to remove it, a turn +[1-9]", ended.stdout)
