"""`make bench-fleet`: that it runs, and compares the group with another release."""

import subprocess
import sys

from benchmarks.release import ROOT


def test_it_judges_each_target():
    command = [
        sys.executable,
        "-m",
        "benchmarks.fleet",
        "--tasks=200",
        "--quiet=1",
        "--samples=2",
        "--low-priority",
        "--against=.",
    ]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    lines = [line.strip() for line in ended.stdout.splitlines()]
    assert sum(line.startswith("fence") and line.endswith("2x]") for line in lines) == 2
    assert sum("p99" in line and line.endswith("5x]") for line in lines) == 8
    assert lines[-1].startswith("a group, until all is collected")
