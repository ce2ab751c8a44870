"""What a forked child may do with its parent's client, and what it cannot do to it."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from rescind import TaskCall
from tests.sdk.test_stopping import gone, submit
from tests.support.harness import PATIENCE, endings, until
from tests.support.paths import ROOT
from tests.support.task_worker import note, notes


@pytest.mark.parametrize("kind", ["blocking", "async"])
async def test_a_child_is_refused_at_once_and_leaves_its_parent_unharmed(world, kind):
    intent, profile = await world.intent(), await world.profile("admin")
    ended = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-W", "ignore::DeprecationWarning", "-m", "tests.support.forking", kind, intent],
        env=os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "child: active\nstatus: 7\n", "")
    assert [event.reason for event in await world.events(intent, "run_ended")] == ["finished"]


@pytest.mark.parametrize(
    ("name", "result"), [("forks", (7, -signal.SIGTERM)), ("forks_apart", -signal.SIGTERM)]
)
async def test_a_task_may_fork_and_end_its_children(world, name, result):
    intent, crew = await world.intent(), await world.crew()
    task = await world.owner.submit(TaskCall(name, {}), intent, version=1)
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value == result
    assert (endings(await world.owner.task(intent, task)), crew.alive) == (["finished"], True)


async def test_a_forked_child_does_not_keep_a_dead_workers_command_alive(world, tmp_path):
    crew = await world.crew()
    world.callback(note, tmp_path, "go")
    await submit(world, "leaves_a_fork", tmp_path)
    fork = await until(lambda: notes(tmp_path, "fork"))
    pids = await until(lambda: notes(tmp_path, "pids"))
    crew.kill()
    await until(lambda: gone(pids))
    assert not gone(fork)
