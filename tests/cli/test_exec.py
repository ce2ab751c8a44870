"""`rescind exec` ends a command's whole tree of processes, and its receipts claim nothing unproven."""

import asyncio
import signal
import sys

import psutil
import pytest

from tests.support.commands import alive, wrapper
from tests.support.harness import until

# Three print their pids, once ready for a signal. One has left the session, and one outlasts SIGTERM.
TREE = r"""
(setsid sh -c 'trap "echo asked >> asked; exit" TERM; sh -c "echo \$\$; exec sleep 600" & wait' &)
sh -c 'trap "" TERM; echo $$; exec sleep 600' &
echo $$; wait
"""
# Never the same process for long, so a list of processes misses it.
DAEMON = """
import os, time
os.closerange(0, 3)
while not os.fork() and not os.path.exists("enough"):
    time.sleep(0.001)
os._exit(3)
"""


@pytest.fixture
async def wrapped(world, tmp_path):
    return await wrapper(world, tmp_path)


async def test_a_cancel_asks_the_whole_tree_to_end_waits_for_it_and_prints_the_receipt(
    world, wrapped, tmp_path
):
    intent = await world.intent()
    job = wrapped.start("--intent", intent, "--stop-window", "60", "--", "sh", "-c", TREE)
    processes = await job.processes(3)
    first = await world.owner.cancel(intent, reason="wrong \x1b[2J branch")
    await until(lambda: len(alive(processes)) == 1)
    assert job.process.poll() is None
    alive(processes)[0].kill()
    status, output, errors = await job.ended()
    assert (status, output, alive(processes), (tmp_path / "asked").read_text()) == (124, b"", [], "asked\n")
    assert (first.certain, first.unfenced) == (False, ("the command sh",))
    for words in ("the command was stopped", "outside the gate is not known", "1 of 1 run stopped"):
        assert words in errors
    assert "\x1b" not in errors

    status, _, errors = await wrapped.run("--intent", intent, "--", "touch", "ran")
    assert (status, "not started" in errors, (tmp_path / "ran").exists()) == (124, True, False)


@pytest.mark.parametrize("victim", ["exec", "group", "holder", "supervisor"])
async def test_the_tree_does_not_survive_a_sigkill_of(victim, world, wrapped):
    intent = await world.intent()
    job = wrapped.start("--intent", intent, "--stop-window", "0.2", "--", "sh", "-c", TREE)
    processes = await job.processes(3)
    ours = psutil.Process(job.pid).children(recursive=True)
    [holder] = [child for child in psutil.Process(job.pid).children() if child.children()]
    if victim == "group":
        job.signal_group(signal.SIGKILL)
    else:
        {"exec": psutil.Process(job.pid), "holder": holder, "supervisor": holder.children()[0]}[victim].kill()
    status, _, _ = await job.ended()
    assert status == (125 if victim == "holder" else -signal.SIGKILL)
    await until(lambda: not alive([*processes, *ours]))
    receipt = await world.owner.cancel(intent)
    assert (receipt.certain, receipt.outcome) == (False, "no_effect_found")
    # The run was closed, unless nobody was left to close it.
    assert receipt.runs.running == (victim == "holder")


async def test_a_lost_lease_ends_the_tree(world, tmp_path):
    proxy, intent = await world.proxy(), await world.intent()
    wrapped = await wrapper(world, tmp_path, via=proxy)
    job = wrapped.start("--intent", intent, "--lease", "3", "--stop-window", "0.2", "--", "sh", "-c", TREE)
    processes = await job.processes(3)
    with proxy.trap(lambda message: True):
        status, _, errors = await job.ended()
    assert (status, alive(processes), "lost its lease" in errors, "not known" in errors) == (
        124,
        [],
        True,
        True,
    )


async def test_a_pause_or_a_new_version_ends_it_by_force_and_the_next_runs_under_the_latest(world, wrapped):
    intent = await world.intent()
    command = (
        "--intent",
        intent,
        "--scope",
        "a",
        "--stop-window",
        "0.2",
        "--",
        "sh",
        "-c",
        "trap '' TERM; echo $RESCIND_INTENT_VERSION; exec sleep 600",
    )
    job = wrapped.start(*command)
    assert await job.line() == "1"
    await world.owner.pause(intent, scope="a")
    status, _, errors = await job.ended()
    assert (status, "paused" in errors) == (124, True)
    assert (await wrapped.run(*command))[:2] == (124, b"")
    await world.owner.resume(intent, scope="a")
    job = wrapped.start(*command)
    assert await job.line() == "1"
    await world.owner.supersede(intent, "Pay 50", expected_version=1)
    assert (await job.ended())[0] == 124
    assert (await wrapped.run("--version", "1", *command))[:2] == (124, b"")
    assert await wrapped.start(*command).line() == "2"


async def test_what_a_command_leaves_running_goes_on_until_a_stop_reaches_it(world, wrapped):
    intent = await world.intent()
    script = "setsid sleep 600 >/dev/null 2>&1 & echo $!; exit 3"
    job = wrapped.start("--intent", intent, "--", "sh", "-c", script)
    [server] = await job.processes(1)
    assert await job.ended() == (3, b"", "")
    holder = server.parent().parent()
    assert alive([server])
    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.runs.stopped)
    assert (alive([server]), receipt.certain) == ([], False)
    await until(lambda: not alive([holder]))


async def test_it_does_not_wait_for_a_daemon_that_is_still_forking(world, wrapped, tmp_path):
    job = wrapped.start("--intent", await world.intent(), "--", sys.executable, "-I", "-S", "-c", DAEMON)
    try:
        assert await job.ended() == (3, b"", "")
    finally:
        (tmp_path / "enough").touch()


async def test_it_creates_the_intent_if_the_token_may_and_keeps_the_token_to_itself(world, wrapped, tmp_path):
    show = "--", "sh", "-c", 'echo "$RESCIND_INTENT:$RESCIND_TOKEN:$RESCIND_URL"'
    missing, forbidden = await asyncio.gather(
        wrapped.run("--intent", "new", *show),
        wrapped.run("--intent", "new", "--create", "Tidy", *show),
    )
    assert (missing[:2], "--create" in missing[2]) == ((125, b""), True)
    assert (forbidden[:2], "may not create" in forbidden[2]) == ((125, b""), True)
    admin = await wrapper(world, tmp_path, role="admin")
    assert await admin.run("--intent", "new", "--create", "Tidy", *show) == (0, b"new::\n", "")
    _, output, _ = await wrapped.run("--intent", "new", "--create", "Tidy", "--pass-token", *show)
    assert wrapped.env["RESCIND_TOKEN"] in output.decode()
    receipt = await world.owner.cancel("new")
    assert (receipt.certain, receipt.runs.running) == (False, 0)
