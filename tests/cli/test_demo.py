"""The demo, from the checkout and as a user would install it."""

import json
import shutil
import subprocess
import sys

import pytest

import rescind
from rescind_controlplane.devtools.demo import report
from rescind_controlplane.devtools.demo.processes import Payment
from tests.support.paths import ROOT


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def install(tmp_path, requirement):
    run(
        sys.executable,
        ROOT / "scripts/bootstrap.py",
        tmp_path / "venv",
        "-c",
        ROOT / "constraints.txt",
        requirement,
    )
    return tmp_path / "venv/bin/rescind"


@pytest.mark.timeout(600)
def test_from_a_wheel_the_receipts_match_the_bank_and_the_plain_flag_does_not(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    results = json.loads(run(install(tmp_path, next(tmp_path.glob("*.whl"))), "demo", "--json", cwd=tmp_path))

    assert [result["rescind"]["receipt"]["outcome"] for result in results] == [
        "cancelled_before_execution",
        "cancelled_before_execution",
        "committed_before_cancel",
        "superseded",
        "cancelled_before_execution",
    ]
    assert [result["rescind"]["paid"] for result in results] == [0, 0, 500, 450, 0]
    assert [result["flag"]["paid"] for result in results] == [0, 500, 500, 950, 500]


@pytest.mark.timeout(600)
@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git and a clone")
def test_from_a_git_url_it_prints_its_verdict(tmp_path):
    shown = run(install(tmp_path, f"git+{ROOT.as_uri()}"), "demo", cwd=tmp_path)
    assert shown.splitlines()[-1] == "True to the bank: Rescind in 5 of 5 stories, the plain flag in 1."


async def test_the_audit_catches_a_receipt_that_differs_from_the_bank(world):
    receipt, paid = await world.owner.cancel(await world.intent()), [Payment(1, "k", 500)]
    assert report.audit(receipt, {"k": (rescind.State.COMMITTED, 500)}, paid, promised=500) == []
    assert report.audit(receipt, {"k": (rescind.State.NOT_COMMITTED, 500)}, paid, promised=0) == [
        "Rescind says [] was paid, and the bank has [500]",
        "the bank took 500, where it should have taken 0",
    ]


def test_a_mismatch_with_the_bank_fails_the_demo():
    # The first story, held to a promise that the bank will not bear out.
    script = """
from rescind_controlplane.cli import main
from rescind_controlplane.devtools.demo.scenarios import SCENARIOS
SCENARIOS[:] = [SCENARIOS[0]._replace(promised=1)]
main()
"""
    ended = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "the bank took 0, where it should have taken 1" in ended.stdout
