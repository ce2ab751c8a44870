"""The README's example is the first thing that a newcomer runs, and they will run it again."""

import asyncio
import os
import subprocess
import sys

from tests.docs.test_manual import examples
from tests.support.paths import ROOT


async def test_the_example_can_be_run_twice(world, tmp_path):
    [(source, shown)] = examples(ROOT / "README.md")
    (script := tmp_path / "example.py").write_text(source)
    profile = await world.profile("admin")
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    for _ in range(2):
        ended = await asyncio.to_thread(
            subprocess.run, [sys.executable, "-W", "error", script], env=env, capture_output=True, text=True
        )
        assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", shown)
