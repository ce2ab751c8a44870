"""`make bench-overload`: that it runs."""

import subprocess
import sys

from benchmarks.scale.site import ROOT


def test_a_part_runs_and_gives_its_figures():
    command = [sys.executable, "-m", "benchmarks.overload", "--only=contention", "--scopes=10"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "commands at once, beside in turn" in ended.stdout
