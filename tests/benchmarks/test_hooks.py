"""`python -m benchmarks.hooks`: that it runs."""

import subprocess
import sys

from benchmarks.scale.site import ROOT


def test_it_runs():
    command = [sys.executable, "-m", "benchmarks.hooks", "--calls=5"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "The three hook commands: 5 calls, median" in ended.stdout
