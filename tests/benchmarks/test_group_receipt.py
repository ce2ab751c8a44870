"""`python -m benchmarks.group_receipt`: that it runs."""

import subprocess
import sys

from benchmarks.scale.site import ROOT


def test_it_gives_both_ratios():
    command = [sys.executable, "-m", "benchmarks.group_receipt", "--small=5", "--large=20", "--rounds=1"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert [line[:14] for line in ended.stdout.splitlines()[-2:]] == ["Just after the", "Once collected"]
