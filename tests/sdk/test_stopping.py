"""The two phases of a stop, processes that will not stop, and drains."""

import asyncio
import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

import rescind
from rescind import TaskCall
from tests.support.harness import calls, endings, forever, until
from tests.support.task_worker import note, notes


def gone(pids):
    def alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, pids))


async def submit(world, name, folder, **arguments):
    intent = await world.intent()
    return intent, await world.owner.submit(
        TaskCall(name, {"folder": str(folder), **arguments}), intent, version=1
    )


async def phases(world, intent):
    return [(e.kind, e.reason) for e in await world.events(intent, "run_learned", "run_blocked", "run_ended")]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_task_acknowledges_cleans_up_and_reports_with_its_last_checkpoint(world, worker, fails):
    intent, ready, tidied = await world.intent(), asyncio.Event(), asyncio.Event()

    @worker.task
    async def work(run):
        async def tidy(stop):
            await tidied.wait()
            await run.checkpoint(stop.reason, "parting")
            if fails:
                raise OSError("disk full")

        run.on_stop(tidy)
        ready.set()
        await forever()

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1)
    await ready.wait()
    await world.owner.cancel(intent, reason="enough")
    await world.task_when(intent, task, "cancelling")
    await world.status_becomes(intent, "cancelling")
    tidied.set()

    await world.task_when(intent, task, "failed" if fails else "cancelled")
    assert await phases(world, intent) == [
        ("run_learned", "cancelling"),
        ("run_ended", "failed" if fails else "stopped"),
    ]
    assert [c.name for c in (await world.owner.receipt(intent)).checkpoints] == ["parting"]
    assert [item.value for item in await world.owner.kept(intent, task=task)] == ["enough"]


async def test_clean_up_that_hangs_is_cut_short_at_the_window(world):
    intent, worker, ready = await world.intent(), rescind.Worker(stop_window=0.2), asyncio.Event()

    @worker.task
    async def work(run):
        run.on_stop(lambda stop: forever())
        ready.set()
        await forever()

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1)
    await ready.wait()
    await world.owner.cancel(intent)
    assert "stop window" in (await world.task_when(intent, task, "failed")).error


async def test_a_task_that_returns_because_it_was_stopped_has_not_succeeded(world, worker):
    intent = await world.intent()

    @worker.task
    def sly(run):
        try:
            run.token.sleep(3600 if len(run.task.attempts) == 1 else 0)
        except rescind.Revoked:
            return "half"
        return "whole"

    await world.serve(worker)
    task = await world.owner.submit(sly(), intent, version=1)
    await world.task_when(intent, task, "running")
    await world.owner.pause(intent)
    await world.task_when(intent, task, "queued")
    await world.owner.resume(intent)
    assert (await world.owner.result(intent, task)).value == "whole"


async def test_an_isolated_task_that_ignores_the_stop_is_killed_with_its_process_group(world, tmp_path):
    await world.crew(stop_window=0.5)
    intent, task = await submit(world, "stubborn", tmp_path)
    pids = await until(lambda: notes(tmp_path, "pids"))
    await world.owner.cancel(intent)

    assert endings(await world.task_when(intent, task, "cancelled")) == ["killed"]
    await until(lambda: gone(pids))
    learned, *_, ended = await world.events(intent, "run_learned", "run_ended")
    assert (learned.reason, ended.reason, ended.details["checkpoint"]) == ("cancelling", "killed", "progress")
    assert (ended.at - (await world.owner.receipt(intent)).cause.at).total_seconds() >= 0.5


async def test_the_window_counts_from_the_end_of_an_effect_under_way(world, tmp_path):
    await world.crew(stop_window=0.2)
    intent, task = await submit(world, "stubborn", tmp_path, effect=True)
    await until(lambda: notes(tmp_path, "effect began"))
    await world.owner.cancel(intent)

    # One that is stopped later, and has no effect under way, is killed meanwhile.
    (other := tmp_path / "other").mkdir()
    later, later_task = await submit(world, "stubborn", other)
    await until(lambda: notes(other, "pids"))
    await world.owner.cancel(later)
    await world.task_when(later, later_task, "cancelled")
    assert (await world.owner.task(intent, task)).state == "cancelling"

    note(tmp_path, "end effect")
    assert endings(await world.task_when(intent, task, "cancelled")) == ["killed"]
    assert notes(tmp_path, "effect ended")


async def test_a_task_that_cannot_be_killed_shows_as_blocked_until_it_ends(world, hold):
    intent, worker = await world.intent(), rescind.Worker(stop_window=0.1)
    deaf = worker.task(name="deaf")(lambda run: hold())
    await world.serve(worker)
    task = await world.owner.submit(deaf(), intent, version=1)
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)

    await world.task_when(intent, task, "cancellation_blocked")
    assert (await world.owner.receipt(intent)).outcome == "cancellation_blocked"
    hold.release()
    await world.task_when(intent, task, "cancelled")
    assert [kind for kind, _ in await phases(world, intent)] == ["run_learned", "run_blocked", "run_ended"]


async def test_an_isolated_task_is_retried_after_a_crash_and_hears_a_pause(world, tmp_path):
    crew = await world.crew()
    intent, task = await submit(world, "apart", tmp_path, crash=True)
    await until(lambda: notes(tmp_path, "waiting"))
    await world.owner.pause(intent)
    await world.task_when(intent, task, "queued")
    await world.owner.resume(intent)
    async with (await world.connect()).run(intent, version=1) as run:
        await run.send(task, "hello")

    result = (await world.owner.result(intent, task)).value
    assert len({result["first"], result["last"], crew.process.pid}) == 3
    assert (result["heard"], notes(tmp_path, "stopped")) == ("hello", ["paused"])
    assert endings(await world.owner.task(intent, task)) == ["failed", "stopped", "finished"]


async def test_an_isolated_task_does_not_outlive_its_worker(world, tmp_path):
    crew = await world.crew()
    await submit(world, "stubborn", tmp_path)
    pids = await until(lambda: notes(tmp_path, "pids"))
    crew.kill()
    await until(lambda: gone(pids))


@pytest.mark.parametrize("obeys", [True, False])
async def test_a_subprocess_is_asked_to_stop_and_then_killed_with_its_group(world, tmp_path, obeys):
    intent, client = await world.intent(), await world.connect(stop_window=3600 if obeys else 0.3)
    on_term = "echo asked > term; exit" if obeys else ""
    script = f"trap '{on_term}' TERM; sleep 3600 & echo $$ $! > pids; wait"

    async def build():
        async with client.run(intent, version=1) as run:
            assert (await run.execute(["cat"], input=b"; $(not a shell)")).stdout == b"; $(not a shell)"
            await run.execute(["sh", "-c", script], cwd=tmp_path)

    building = world.spawn(build())
    pids = await until(lambda: notes(tmp_path, "pids"))
    await world.owner.cancel(intent)
    with pytest.raises(rescind.Revoked):
        await building
    assert gone(pids[:1])
    await until(lambda: gone(pids))
    assert notes(tmp_path, "term") == ["asked"] * obeys


async def test_a_drain_lets_the_effect_finish_and_moves_the_task_on_with_nothing_cancelled(world, tmp_path):
    leaving = await world.crew()
    intent, task = await submit(world, "deploy", tmp_path)
    _, waiting = await submit(world, "locks", tmp_path)
    await until(lambda: notes(tmp_path, "effect began") and notes(tmp_path, "waiting"))
    leaving.process.send_signal(signal.SIGTERM)
    await world.task_when(waiting.intent, waiting, "queued")
    note(tmp_path, "end effect")
    assert await asyncio.to_thread(leaving.process.wait) == 0

    assert (notes(tmp_path, "finished"), notes(tmp_path, "unlocked")) == ([], [])
    await world.crew()
    assert (await world.owner.result(intent, task)).value == "done"
    assert len(notes(tmp_path, "effect began")) == 1
    assert endings(await world.owner.task(intent, task)) == ["drained", "finished"]
    assert ((await world.owner.get(intent)).status, (await world.owner.get(intent)).epoch) == ("active", 1)


async def test_a_drain_leaves_behind_a_task_that_ignores_it_and_lets_it_move(world, tmp_path):
    leaving = await world.crew(stop_window=0.2)
    intent, task = await submit(world, "deaf", tmp_path)
    await until(lambda: notes(tmp_path, "waiting"))
    leaving.process.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(leaving.process.wait) == 0
    assert endings(await world.task_when(intent, task, "queued")) == ["abandoned"]


async def test_a_drain_leaves_queued_a_task_that_was_still_starting(world):
    intent, proxy, ran = await world.intent(), await world.proxy(), []
    worker = rescind.Worker(timeout=20, stop_window=0.1)

    @worker.task
    async def work(run):
        ran.append(True)

    drain = await world.serve(worker, via=proxy)
    with proxy.trap(calls("task.start")) as trap:
        task = await world.owner.submit(work(), intent, version=1)
        await trap.first()
        await drain()
    assert (ran, (await world.owner.task(intent, task)).state) == ([], "queued")


async def test_stop_acknowledgements_travel_in_batches(world, worker):
    intent, proxy, started, worker.concurrency = await world.intent(), await world.proxy(), [], 200
    told = []

    @worker.task
    async def wait(run):
        started.append(run)
        await forever()

    await world.serve(worker, via=proxy)
    await world.owner.submit_many([wait()] * 200, intent, version=1)
    await until(lambda: len(started) == 200)
    with proxy.trap(lambda message: calls("run.tell")(message) and told.append(message.payload[:200])):
        await world.owner.cancel(intent)
        await world.receipt_when(intent, lambda receipt: receipt.runs.stopped == 200)
    assert 0 < len(set(told)) <= 12


async def test_tasks_outlast_a_control_plane_that_is_away_for_less_than_a_lease(worlds, own):
    plane, worker = own.start_plane(), rescind.Worker(timeout=2)
    world, go_on, stepped = await worlds(own), asyncio.Event(), []
    intent = await world.intent()

    async def slow():
        stepped.append("began")
        await go_on.wait()
        stepped.append("ended")

    @worker.task
    async def work(run):
        await run.step("slow", slow)
        return "whole"

    profile = await world.profile("worker")
    await world.enter_async_context(worker.serve(profile.url, profile.token))
    task = await world.owner.submit(work(), intent, version=1)
    await until(lambda: stepped)
    plane.kill()
    go_on.set()
    with pytest.raises(rescind.Unavailable):
        await rescind.connect(profile.url, profile.token, timeout=3).__aenter__()
    await asyncio.to_thread(own.start_plane)

    assert (await world.owner.result(intent, task)).value == "whole"
    assert (stepped, endings(await world.owner.task(intent, task))) == (["began", "ended"], ["finished"])


SCRIPT = """
import asyncio, pickle, rescind
worker = rescind.Worker(timeout=20)

def helper(): ...

@worker.task(isolation="process", attempts=1)
def apart(run):
    return pickle.loads(pickle.dumps(helper)) is helper

async def main():
    async with worker.serve() as client:
        intent = (await client.create("Once")).id
        print((await client.result(intent, await client.submit(apart(), intent, version=1))).value)

if GUARD:
    asyncio.run(main())
"""


@pytest.mark.parametrize("guarded", [True, False])
async def test_an_isolated_task_in_a_script_never_runs_the_script_again(world, tmp_path, guarded):
    (script := tmp_path / "app.py").write_text(
        SCRIPT.replace("GUARD", '__name__ == "__main__"' if guarded else "True")
    )
    profile = await world.profile("admin")
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    ended = await asyncio.to_thread(
        subprocess.run, [sys.executable, script], env=env, capture_output=True, text=True
    )
    assert (ended.stdout, "if __name__ == '__main__'" in ended.stderr) == (
        ("True\n", False) if guarded else ("", True)
    )
    assert len(await world.owner.list()) == 1


@pytest.mark.parametrize("hook", ["awaits what it cancelled", "is refused"])
async def test_whatever_a_hook_raises_the_run_ends(world, worker, hook):
    intent, ready = await world.intent(), asyncio.Event()

    @worker.task
    async def work(run):
        helper = world.spawn(forever())

        async def tidy(stop):
            helper.cancel()
            await (run.checkpoint("x" * 600_000) if hook == "is refused" else helper)

        run.on_stop(tidy)
        ready.set()
        await forever()

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1)
    await ready.wait()
    await world.owner.cancel(intent)
    await world.task_when(intent, task, "failed" if hook == "is refused" else "cancelled")


async def test_a_cancel_respects_a_steps_shields_and_is_not_reported_before_they_end(world, hold):
    intent, worker = await world.intent(), rescind.Worker(stop_window=3600)

    @worker.task
    async def work(run):
        async def think():
            try:
                await anyio.to_thread.run_sync(hold)
            finally:
                await run.spend(3, incurred=True)

        await run.step("think", think)

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1)
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)
    await world.task_when(intent, task, "cancelling")
    hold.release()
    await world.task_when(intent, task, "cancelled")
    assert (await world.owner.budget(intent))["execution"].spent == 3


@pytest.mark.parametrize("in_a_step", [False, True])
async def test_sys_exit_ends_its_task_and_not_the_worker(world, tmp_path, in_a_step):
    crew = await world.crew()
    intent, task = await submit(world, "exits", tmp_path, in_a_step=in_a_step)
    assert (await world.task_when(intent, task, "failed")).error == "SystemExit: 2"
    assert crew.alive


async def test_sigterm_to_an_isolated_task_drains_it(world, tmp_path):
    await world.crew()
    intent, task = await submit(world, "deploy_apart", tmp_path)
    [pid] = await until(lambda: notes(tmp_path, "effect began"))
    os.kill(int(pid), signal.SIGTERM)
    await until(lambda: notes(tmp_path, "told"))
    note(tmp_path, "end effect")
    assert (await world.owner.result(intent, task)).value == "done"
    assert (notes(tmp_path, "effect ended"), endings(await world.owner.task(intent, task))) == (
        [pid],
        ["drained", "finished"],
    )
