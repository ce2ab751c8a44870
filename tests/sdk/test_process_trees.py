"""A stop ends all that a program started. Unstopped, the program is as under `subprocess.run`."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

import rescind
from rescind import TaskCall
from rescind_controlplane.devtools.local.child import Child
from tests.sdk.test_stopping import gone, submit
from tests.support.harness import PATIENCE, endings, forever, news, until
from tests.support.task_worker import note, notes

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs a subreaper, setsid and timeout")

# In the same group, in another group, in another session, and an orphan in another session.
ESCAPES = "sh one & timeout 3600 sh one & setsid sh one & (setsid sh one &); wait"
ONCE_STARTED = "until [ -s pids ]; do sleep 0.05; done"


@pytest.fixture(autouse=True)
def no_survivors(tmp_path):
    """The script `one` ends once it has been removed, so a test that fails leaves nothing running."""
    yield
    (tmp_path / "one").unlink(missing_ok=True)


def descendant(folder, *, obeys):
    """Writes the script `one`, which notes each SIGTERM."""
    trap = "echo $$ >> asked" + "; exit" * obeys
    loop = "while [ -e one ]; do sleep 0.1 & wait; done"
    (folder / "one").write_text(f"trap '{trap}' TERM; echo $$ >> pids; {loop}")


async def started(folder, count):
    await until(lambda: len(notes(folder, "pids")) == count)
    return notes(folder, "pids")


@linux
@pytest.mark.parametrize("obeys", [True, False])
@pytest.mark.parametrize("name", ["execute", "shell_apart", "execute_apart"])
async def test_a_stop_ends_every_descendant_before_the_run_has_stopped(world, tmp_path, name, obeys):
    descendant(tmp_path, obeys=obeys)
    # A task that waits in `subprocess.run` always uses up its window.
    patient = obeys and name != "shell_apart"
    await world.crew(stop_window=3600 if patient else 0.5)
    bystander = world.enter_context(Child(["sleep", "3600"]))
    intent, task = await submit(world, name, tmp_path, script=ESCAPES)
    pids = await started(tmp_path, 4)
    await world.owner.cancel(intent)

    await world.task_when(intent, task, "cancelled")
    assert gone(pids)
    assert bystander.alive
    if patient:
        assert set(notes(tmp_path, "asked")) == set(pids)


@linux
@pytest.mark.parametrize("name", ["execute", "shell_apart", "execute_apart"])
async def test_the_death_of_the_worker_ends_every_descendant(world, tmp_path, name):
    descendant(tmp_path, obeys=False)
    crew = await world.crew(stop_window=3600)
    await submit(world, name, tmp_path, script=ESCAPES)
    pids = await started(tmp_path, 4)
    crew.kill()
    await until(lambda: gone(pids))


@linux
async def test_a_caller_that_gives_up_ends_the_tree_and_not_the_run(world, tmp_path):
    descendant(tmp_path, obeys=False)
    client = await world.connect(stop_window=0.2)
    async with client.run(await world.intent(), version=1) as run:
        executing = world.spawn(run.execute(["sh", "-c", f"({ESCAPES}) & kill -STOP $$"], cwd=tmp_path))
        pids = await started(tmp_path, 4)
        executing.cancel()
        await asyncio.wait([executing])
        assert gone(pids)
        await run.check()


@linux
@pytest.mark.parametrize("name", ["execute", "execute_apart"])
async def test_what_a_program_leaves_running_outlives_a_run_that_nobody_stops(world, tmp_path, name):
    crew = await world.crew()
    # It still has the output that it was started with.
    daemon = "(until [ -e go ]; do sleep 0.05; done; echo late; echo late >&2; echo $$ > alive) &"
    world.callback(note, tmp_path, "go")
    intent, task = await submit(world, name, tmp_path, script=daemon)
    await world.task_when(intent, task, "succeeded")
    await asyncio.to_thread(crew.stop)
    note(tmp_path, "go")
    await until(lambda: notes(tmp_path, "alive"))


@linux
async def test_what_a_finished_program_left_running_is_stopped_with_its_run(world, tmp_path):
    descendant(tmp_path, obeys=True)
    intent, client, finished = await world.intent(), await world.connect(stop_window=3600), asyncio.Event()

    async def work():
        async with client.run(intent, version=1) as run:
            await run.execute(["sh", "-c", "setsid sh one &"], cwd=tmp_path)
            finished.set()
            await forever()

    working = world.spawn(work())
    await finished.wait()
    pids = await started(tmp_path, 1)
    await world.owner.cancel(intent)
    with pytest.raises(rescind.Revoked):
        await working
    assert (gone(pids), notes(tmp_path, "asked")) == (True, pids)


async def test_a_pause_leaves_a_step_the_server_that_it_started(world, worker, tmp_path):
    intent, paused = await world.intent(), asyncio.Event()
    descendant(tmp_path, obeys=True)

    @worker.task
    async def check(run):
        async def with_a_server() -> bool:
            await run.execute(["sh", "-c", "sh one &"], cwd=tmp_path)
            await paused.wait()
            return gone(notes(tmp_path, "pids"))

        return await run.step("test", with_a_server)

    await world.serve(worker)
    task = await world.owner.submit(check(), intent, version=1)
    pids = await started(tmp_path, 1)
    await world.owner.pause(intent)
    await until(lambda: world.events(intent, "run_learned"))
    paused.set()
    await world.task_when(intent, task, "queued")
    assert gone(pids)
    await world.owner.resume(intent)
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value is False


@linux
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", ["execute_and_stay", "execute_and_stay_apart"])
async def test_a_stop_of_a_scope_ends_its_commands_and_not_the_task(world, tmp_path, name, background):
    descendant(tmp_path, obeys=False)
    await world.crew(stop_window=0.3)
    script = "setsid sh one &" + " wait" * (not background)
    intent, task = await submit(world, name, tmp_path, script=script, scope="build/docs")
    pids = await started(tmp_path, 1)
    if background:
        await until(lambda: notes(tmp_path, "executed"))
    await world.owner.cancel(intent, scope="build")
    if background:
        await until(lambda: gone(pids))
    else:
        assert await until(lambda: notes(tmp_path, "refused")) == ["intent_cancelled"]
        assert gone(pids)
    assert (await world.owner.task(intent, task)).state == "running"


async def test_a_stop_of_a_scope_spares_the_commands_of_other_scopes(world, tmp_path):
    intent, client = await world.intent(), await world.connect(stop_window=3600)
    async with client.run(intent, version=1) as run:
        pids = {}
        for scope in ("", "builder", "build"):
            (folder := tmp_path / scope).mkdir(exist_ok=True)
            descendant(folder, obeys=True)
            world.callback((folder / "one").unlink)
            await run.within(scope).execute(["sh", "-c", "sh one &"], cwd=folder)
            pids[scope] = await started(folder, 1)
        await world.owner.cancel(intent, scope="build")
        await until(lambda: gone(pids["build"]))
    assert (gone(pids[""]), gone(pids["builder"])) == (False, False)


async def test_a_command_does_not_start_in_a_scope_whose_stop_is_still_on_its_way(world, tmp_path):
    intent, proxy = await world.intent(), await world.proxy()
    async with (await world.connect(via=proxy)).run(intent, version=1) as run:
        await run.within("build").execute(["touch", tmp_path / "before"])
        with proxy.trap(news):
            await world.owner.cancel(intent, scope="build")
            with pytest.raises(rescind.Refused, match="intent_cancelled"):
                await run.within("build").execute(["touch", tmp_path / "after"])
    assert not (tmp_path / "after").exists()


@pytest.mark.parametrize("then", ["finishes", "is cancelled"])
async def test_a_pause_of_a_scope_lets_a_command_in_a_step_finish(world, tmp_path, then):
    descendant(tmp_path, obeys=True)
    intent, client = await world.intent(), await world.connect(stop_window=3600)
    async with client.run(intent, version=1) as run:

        async def build() -> str:
            try:
                await run.within("build").execute(["sh", "one"], cwd=tmp_path)
            except rescind.Refused:
                return "is cancelled"
            return "finishes"

        building = world.spawn(run.step("build", build))
        await started(tmp_path, 1)
        await world.owner.pause(intent, scope="build")
        await until(lambda: run.revoked_scopes)
        if then == "finishes":
            (tmp_path / "one").unlink()
        else:
            await world.owner.cancel(intent, scope="build")
        assert await building == then


@linux
@pytest.mark.parametrize("ending", ["retry", "handoff", "raise", "return"])
@pytest.mark.parametrize("name", ["leaves_running", "leaves_running_apart"])
async def test_an_attempt_that_does_not_succeed_leaves_nothing_running(world, tmp_path, name, ending):
    descendant(tmp_path, obeys=False)
    await world.crew(stop_window=0.3)
    call = TaskCall(name, {"script": "setsid sh one &", "folder": str(tmp_path), "ending": ending})
    intent = await world.intent()
    # So one that returns nothing has failed too.
    task = await world.owner.submit(call, intent, version=1, artifact="report")
    pids = await started(tmp_path, 2 if name.endswith("apart") else 1)
    note(tmp_path, "go")
    ended = await world.task_when(intent, task, lambda task: task.attempts[0].ended_at)
    assert gone(pids)
    assert endings(ended)[0] == {"handoff": "handed_off", "return": "finished"}.get(ending, "failed")


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
async def test_a_run_whose_block_raises_leaves_nothing_running(world, tmp_path, error):
    descendant(tmp_path, obeys=True)
    intent, client = await world.intent(), await world.connect(stop_window=3600)
    with contextlib.suppress(error):
        async with client.run(intent, version=1) as run:
            await run.execute(["sh", "-c", "sh one &"], cwd=tmp_path)
            pids = await started(tmp_path, 1)
            raise error
    await until(lambda: world.events(intent, "run_ended"))
    assert (gone(pids), notes(tmp_path, "asked")) == (True, pids)


# Kills its own group, but only if that is in a session which a supervisor leads, and so is the test's own.
KILL_GROUP = """
import os, psutil
assert any(word.endswith("supervisor.py") for word in psutil.Process(os.getsid(0)).cmdline())
open("killed", "w").write("yes")
os.kill(0, 9)
"""


@linux
@pytest.mark.parametrize("name", ["execute_and_stay", "execute_and_stay_apart", "shell_apart"])
async def test_a_program_that_kills_its_own_group_frees_no_descendant(world, tmp_path, name):
    descendant(tmp_path, obeys=True)
    (tmp_path / "kill_group.py").write_text(KILL_GROUP)
    await world.crew()
    script = f"(setsid sh one &); {ONCE_STARTED}; {sys.executable} kill_group.py"
    intent, task = await submit(world, name, tmp_path, script=script)
    await until(lambda: notes(tmp_path, "killed"))
    # A kill from `shell_apart` takes the task with it.
    await until(lambda: notes(tmp_path, "asked" if name == "shell_apart" else "executed"))
    await world.owner.cancel(intent)
    # One that kills itself may have used up its attempts before the cancel.
    await world.task_when(intent, task, lambda found: found.state in ("cancelled", "failed"))
    await until(lambda: gone(notes(tmp_path, "pids")))


@linux
@pytest.mark.parametrize("exits", [True, False])
async def test_a_supervisor_that_is_killed_takes_its_session_with_it(world, tmp_path, exits):
    descendant(tmp_path, obeys=False)
    script = "echo $PPID > supervisor; sh one & timeout 3600 setsid sh one &" + " wait" * (not exits)
    async with (await world.connect()).run(await world.intent(), version=1) as run:
        executing = world.spawn(run.execute(["sh", "-c", script], cwd=tmp_path, check=False))
        pids = await started(tmp_path, 2)
        if exits:
            await executing
        supervisor = psutil.Process(int(notes(tmp_path, "supervisor")[0]))
        assert supervisor.ppid() == os.getpid()
        supervisor.kill()
        await until(lambda: gone(pids))


@linux
async def test_a_program_may_start_a_session(world):
    async with (await world.connect()).run(await world.intent(), version=1) as run:
        await run.execute([sys.executable, "-S", "-c", "import os; os.setsid()"])


SIGNALS = "import signal as s; print([s.getsignal(n) for n in (1, 3, 15, 17)], s.pthread_sigmask(0, []))"


async def test_an_unstopped_program_is_as_under_subprocess_run(world, tmp_path):
    (tmp_path / "not-executable").write_text("true")
    (tmp_path / "here").write_text("#!/bin/sh\necho here")
    (tmp_path / "here").chmod(0o755)
    cases = [
        (["sh", "-c", "echo out; echo err >&2; exit 3"], {}),
        (["sh", "-c", "echo one >&2; echo two > /dev/stderr; echo three >&2"], {}),
        (["sh", "-c", "kill -TERM $$"], {}),
        (["sh", "-c", "kill -KILL $$"], {}),
        (["sh", "-c", "trap '' TERM; kill 0; echo survived"], {}),
        (["sh", "-c", "kill -KILL 0"], {}),
        (["sh", "-c", "yes | head -1"], {}),
        (["cat"], {"input": os.urandom(3_000_000)}),
        (["/usr/bin/env"], {"env": {"PYTHONHOME": "/nowhere", "odd.name": "caf\udce9", "LANG": "C"}}),
        (["/usr/bin/env"], {"env": {}}),
        (["printf", "%s|", "", "a b", "$HOME", tmp_path], {}),
        (["ls", "/dev/fd/"], {}),
        ([sys.executable, "-S", "-c", SIGNALS], {}),
        (["./here"], {"cwd": tmp_path}),
        (["here"], {"env": {"PATH": str(tmp_path)}}),
        (["no-such-program"], {}),
        (["./not-executable"], {"cwd": tmp_path}),
        (["true"], {"cwd": str(tmp_path / "nowhere")}),
        (["echo", "nul\0"], {}),
    ]

    async def outcome(running):
        try:
            ended = await running
        except (OSError, ValueError) as error:
            return type(error), str(error)
        return ended.args, ended.returncode, ended.stdout, ended.stderr

    async with (await world.connect()).run(await world.intent(), version=1) as run:
        for command, options in cases:
            plain = {"input": b"", "capture_output": True, "start_new_session": True} | options
            bare = await outcome(asyncio.to_thread(subprocess.run, command, **plain))
            assert await outcome(run.execute(command, check=False, **options)) == bare, command


async def test_a_program_is_done_when_it_exits_under_uvloop_too(world):
    intent, _ = await world.intent(), await world.crew()
    task = await world.owner.submit(TaskCall("shell", {"script": "sleep 3600 & echo $!"}), intent, version=1)
    pid = int((await world.owner.result(intent, task, wait=PATIENCE)).value)
    assert not gone([pid])
    os.kill(pid, signal.SIGKILL)
