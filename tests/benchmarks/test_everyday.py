"""`make bench-everyday`: that it runs, and times every call but those that warm it up."""

import re
import subprocess
import sys

from benchmarks.scale.site import ROOT


def test_it_gives_each_row_its_figures():
    command = [sys.executable, "-m", "benchmarks.everyday", "--rounds=2", "--samples=3"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "| 6 calls of each |" in ended.stdout
    p50 = {what: float(ms) for what, ms in re.findall(r"\| (.+?) \| ([\d.]+) \| [\d.]+ \|", ended.stdout)}
    assert len(p50) == 10
    assert p50["A tool that writes, fenced"] > p50["A tool that writes, bare"]
