"""Chaos can fail: with one safeguard cut out of a copy of the source, it finds the guarantee that breaks."""

import os
import re
import shutil

import pytest

from tests.faults.test_chaos import chaos
from tests.support.paths import ROOT

FOLDERS = ("fence", "reconciler", "workers", "controlplane")

# The file, what is replaced in it, the run, and the checks of which one must object.
MUTANTS = {
    "the fence check": (
        "fence/rescind_fence/records/runs.py",
        {"*fences.passable(keys, scope, authority.version, authority.epoch),": ""},
        "--seconds 6 --fault drop_events --fault delay_events",
        "Fence",
    ),
    # It looks without sealing, and takes what it sees for final.
    "the seal": (
        "workers/rescind/_connection/responder.py",
        {'else ("seal", "probe")': 'else ("probe", "seal")', 'if way == "seal"': 'if "seal" in hooks'},
        "--seconds 12 --fault freeze_worker",
        "Certain|Once|Account",
    ),
    "the replica wait": (
        "fence/rescind_fence/store/connection.py",
        {"return max(online, self.fewest) if self.replicas is None else self.replicas": "return 0"},
        "--seconds 4 --topology sentinel --fault fail_over",
        "Durable",
    ),
    # A replica takes the primary that it reaches for the right one, and nobody waits for it.
    "the admission lease": (
        "controlplane/rescind_controlplane/journal/lease.py",
        {
            "self.fresh and entry.alone and entry.primary == self._known.primary.get(partition)": "True",
            "return self.register.of(partition).primary": "return self._known.primary[partition]",
            "self._known.replaced[number] = entry.replaced": "pass",
            "entry.position = max(entry.position, self._known.seen.get(number, 0))": "pass",
        },
        "--seconds 12 --topology plain --fault split",
        "Fence|Certain|Account|Once|History",
    ),
    # Every error passes for the tool's answer, a timeout included.
    "the judgement of timeouts": (
        "workers/rescind/tools/_failures.py",
        {"return not any(map(_unanswered, _chain(error)))": "return True"},
        "--seconds 6 --fault delay_events",
        "Failed",
    ),
    # A turn is told only of what is still unresolved.
    "the record of interrupted turns": (
        "fence/rescind_fence/rules/turns.py",
        {"since = self.conversation.cut_short_from or before.epoch": "since = 0"},
        "--seconds 4 --fault drop_events",
        "Briefed",
    ),
    # A member that has acted goes on being counted as unused.
    "the removal of summaries": (
        "fence/rescind_fence/records/group_summaries.py",
        {"for summary in seen if untrue is None else untrue:": "for summary in ():"},
        "--seconds 4 --fault delay_events",
        "Group",
    ),
    "the counts in a summary": (
        "fence/rescind_fence/rules/group_summaries.py",
        {"Summary(Standing.STOPPED, runs, dropped)": "Summary(Standing.STOPPED)"},
        "--seconds 4 --fault delay_events",
        "Group",
    ),
    "the request id": (
        "fence/rescind_fence/store/store.py",
        {'answer_key = ctx.answer_key(partition) if once else ""': 'answer_key, once = "", None'},
        "--seconds 4 --fault repeat_requests --fault lose_replies",
        "History",
    ),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("without", MUTANTS)
def test_chaos_catches(without, tmp_path):
    file, cuts, flags, guarantees = MUTANTS[without]
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    source = (tmp_path / file).read_text()
    for old, new in cuts.items():
        assert source.count(old) == 1, f"{file} has changed, so this mutant must too"
        source = source.replace(old, new)
    (tmp_path / file).write_text(source)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(tmp_path / folder) for folder in FOLDERS)}

    # A seed does not fix the timing, and a slow machine does little in a few seconds.
    for seed in (2, 4, 6, 8, 10):
        done = chaos("--seed", seed, "--keep", tmp_path / "kept", *flags.split(), env=env)
        print(done.stdout, done.stderr)
        if re.search(
            rf"^({guarantees}): (intent|chat|group)-.*\n +[0-9]+\.[0-9]{{3}}  ", done.stdout, re.MULTILINE
        ):
            break
    else:
        pytest.fail(f"chaos found nothing wrong without {without}")
    assert done.returncode == 1
    assert f"rescind chaos --seed {seed} " in done.stdout
    assert list((tmp_path / "kept").glob(f"*-{seed}-*/target.db"))
