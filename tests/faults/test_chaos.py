"""Short chaos runs, and what the seed fixes."""

import contextlib
import json
import sqlite3
import subprocess
import sys

import pytest

from rescind_controlplane.devtools.chaos import schedule, target, workload


def chaos(*flags, **options):
    command = [sys.executable, "-m", "rescind_controlplane", "chaos", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("topology", "seed", "seconds", "load", "faults"),
    [
        (
            "alone",
            405,
            20,
            1,
            {"restore_redis", "fill_redis_disk", "kill_worker", "kill_plane", "skew_clock"},
        ),
        ("alone", 164, 14, 2, {"lose_journal", "kill_plane"}),
        ("plain", 67, 14, 1, {"split", "kill_plane"}),
        ("sentinel", 812, 14, 1, {"fail_over", "restart_nats"}),
        ("cluster", 812, 14, 1, {"fail_over", "restart_nats"}),
    ],
)
def test_no_guarantee_breaks(topology, seed, seconds, load, faults):
    done = chaos("--seed", seed, "--seconds", seconds, "--topology", topology, "--load", load, "--json")
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert not found["violations"], json.dumps(found["runs"][0]["examples"], indent=1)
    assert done.returncode == 0
    assert faults <= found["faults"].keys()
    assert all(found["counts"][name] for name in ("writes", "revocations", "certain_receipts"))
    # A shorter run may end before its intents are old enough.
    assert seconds < 20 or found["counts"]["archived_intents"]
    assert seconds < 20 or found["counts"]["turns"]


def test_the_seed_fixes_the_faults_and_the_workload():
    def drawn(seed):
        plan = schedule.plan(seed, 30, "alone")
        return plan, workload.script(seed, "intent-0-0"), workload.job(workload.seeded(seed, "worker0.1", 0))

    assert drawn(5) == drawn(5)
    assert all(one != other for one, other in zip(drawn(5), drawn(7), strict=True))


@pytest.mark.parametrize("topology", schedule.TOPOLOGIES)
def test_odd_seeds_lose_data_from_redis_and_even_ones_from_the_journal(topology):
    odd, even = ({fault.kind for fault in schedule.plan(seed, 90, topology)} for seed in (1, 2))
    every = {name for name, kind in schedule.KINDS.items() if topology in kind.topologies}
    assert (odd, even) == (every - {"lose_journal"}, every - {"flush_redis", "restore_redis", "split"})


def test_the_target_hides_no_repeat_and_honours_a_seal():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(target.SCHEMA)

        def ask(verb, attempt, call=""):
            request = {"verb": verb, "intent": "i", "key": "k", "attempt": attempt, "call": call}
            return target.transact(database, request)

        assert [ask("seal", 1), ask("write", 1, "late"), ask("probe", 2)] == [None] * 3
        assert [ask("write", 2, "one"), ask("write", 2, "two"), ask("seal", 2)] == ["one", "two", "one"]
        assert database.execute("SELECT count(*) FROM writes").fetchone() == (2,)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seconds", "nan"], "--seconds"),
        (["--load", "0"], "--load"),
        (["--fault", "fail_over"], "'alone' has no fault 'fail_over'"),
        (["--keep", __file__], "--keep needs a folder"),
    ],
)
def test_bad_options_are_named(flags, cause):
    done = chaos(*flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
