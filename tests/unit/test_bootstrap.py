import subprocess
import sys

from tests.support.paths import ROOT


def test_pip_can_be_fetched_before_anything_is_installed():
    script = "import runpy; print(runpy.run_path('scripts/bootstrap.py')['import_fetch']().sources.__name__)"
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("sources\n", "")
