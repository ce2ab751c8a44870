"""Steps, checkpoints and handoffs: nothing is repeated, and nothing old passes for authority."""

import asyncio
import contextlib
import io

import pytest

import rescind
from tests.support.harness import calls, endings, forever, until
from tests.support.shop import charge_effect
from tests.support.task_worker import note, notes


async def test_a_pause_lets_the_step_under_way_finish_and_a_resume_repeats_nothing(world, worker):
    intent, done, go_on = await world.intent(), [], asyncio.Event()
    runs = []

    async def work(name: str) -> set[str]:
        done.append(name)
        await go_on.wait()
        return {name}

    @worker.task
    async def report(run):
        runs.append(run)
        found = await run.step("research", work, "research")
        return sorted(found | await run.step("write", work, "write"))

    await world.serve(worker)
    task = await world.owner.submit(report(), intent, version=1)
    await until(lambda: done)
    await world.owner.pause(intent)
    await runs[0].token.wait()
    go_on.set()

    await world.task_when(intent, task, "queued")
    assert done == ["research"]
    assert [(c.task, c.name) for c in (await world.owner.receipt(intent)).checkpoints] == [
        (task.id, "research")
    ]
    await world.owner.resume(intent)
    assert (await world.owner.result(intent, task)).value == ["research", "write"]
    assert done == ["research", "write"]


@pytest.mark.parametrize(
    "stop", ["cancel", "pause, then cancel", "pause of speculative work", "pause past the window"]
)
async def test_a_step_is_interrupted_by_any_other_stop(world, stop):
    worker = rescind.Worker(stop_window=0.2 if "window" in stop else 3600)
    intent, began = await world.intent(), asyncio.Event()

    async def work():
        began.set()
        await forever()

    @worker.task
    async def report(run):
        await run.step("research", work)

    await world.serve(worker)
    task = await world.owner.submit(report(), intent, version=1, speculative="speculative" in stop)
    await began.wait()
    if "pause" in stop:
        await world.owner.pause(intent)
    if "cancel" in stop:
        await world.owner.cancel(intent)
    await world.task_when(intent, task, lambda found: endings(found) == ["stopped"])
    assert not await world.owner.kept(intent, task=task)


async def test_a_superseded_root_starts_again_and_reads_what_was_kept_as_history(world, worker):
    intent, seen = await world.intent("Compare latency"), []

    @worker.task
    async def research(run):
        plan = await run.step("plan", lambda: run.intent.objective)
        seen.append((plan, await run.restore()))
        await run.checkpoint({"sources": run.version})
        if run.version == 1:
            await forever()
        return [(item.name, item.version, item.stale) for item in await run.kept()]

    await world.serve(worker)
    task = await world.owner.submit(research(), intent, version=1)
    await until(lambda: _has(world, intent, task, 2))
    await world.owner.supersede(intent, "Compare cost", expected_version=1)

    kept = (await world.owner.result(intent, task)).value
    (first_plan, nothing), (second_plan, old) = seen
    assert (first_plan, nothing, second_plan) == ("Compare latency", None, "Compare cost")
    assert (old.value, old.version, old.stale) == ({"sources": 1}, 1, True)
    assert kept == [("state", 2, False), ("state", 1, True), ("plan", 2, False), ("plan", 1, True)]


async def _has(world, intent, task, count):
    return len(await world.owner.kept(intent, task=task)) == count


async def test_a_root_that_had_finished_starts_again_too(world, worker):
    intent = await world.intent("First")
    answer = worker.task(name="answer")(lambda run: run.intent.objective)
    await world.serve(worker)
    task = await world.owner.submit(answer(), intent, version=1)
    once = await world.owner.submit(answer(), intent, version=1, restart=False)
    await world.owner.result(intent, task), await world.owner.result(intent, once)
    await world.owner.supersede(intent, "Second", expected_version=1)

    results = [await world.owner.result(intent, each) for each in (task, once)]
    assert [(r.value, r.version, r.stale) for r in results] == [("Second", 2, False), ("First", 1, True)]


@pytest.mark.parametrize("superseded", [False, True])
async def test_a_handoff_fences_its_source_and_a_new_version_makes_its_checkpoint_history(
    world, worker, bank, superseded
):
    intent, charge, proxy = await world.intent(), charge_effect(bank.port), await world.proxy()
    target, sources = rescind.Worker(), []

    @target.task
    async def review(run, depth: int):
        held = await run.restore()
        return depth, run.version, held.value, held.version, held.stale

    @worker.task
    async def draft(run):
        if run.version == 2:
            # Not as `review(3)`: version 1 chose that.
            await run.handoff(review(4))
        sources.append(run)
        await run.checkpoint("the draft")
        await run.handoff(review(3))

    await world.serve(worker, via=proxy)
    await world.serve(target)
    with proxy.trap(calls("run.tell")) as trap:
        task = await world.owner.submit(draft(), intent, version=1)
        await trap.first()
        assert endings(await world.owner.task(intent, task)) == [""]
        if superseded:
            await world.owner.supersede(intent, "Something else", expected_version=1)

    assert (await world.owner.result(intent, task)).value == (
        3 + superseded,
        1 + superseded,
        "the draft",
        1,
        superseded,
    )
    assert endings(await world.owner.task(intent, task)) == ["handed_off"] * (1 + superseded) + ["finished"]
    assert [e.kind for e in await world.events(intent, "run_opened", "run_ended")] == [
        "run_opened",
        "run_ended",
    ] * (2 + superseded)
    with pytest.raises(rescind.Revoked, match="handed"):
        await sources[0].perform(charge(intent, 1), key="late")


async def test_a_task_moves_when_its_lease_expires_and_only_the_new_holder_is_admitted(world, bank, tmp_path):
    intent = await world.intent()
    frozen = await world.crew(bank=bank.port, lease=3)
    task = await world.owner.submit(rescind.TaskCall("pay", {"folder": str(tmp_path)}), intent, version=1)
    await until(lambda: notes(tmp_path, "waiting"))
    frozen.freeze()
    heir = await world.crew(bank=bank.port)
    await until(lambda: len(notes(tmp_path, "waiting")) == 2)

    note(tmp_path, f"go {frozen.process.pid}")
    frozen.thaw()
    await until(lambda: _count(world, intent, "run_ended", 2))
    assert (await world.owner.task(intent, task)).state == "running"
    note(tmp_path, f"go {heir.process.pid}")

    await world.owner.result(intent, task)
    assert [op.key for op in await world.owner.operations(intent)] == [f"pay-{heir.process.pid}"]
    assert (bank.paid(intent), len(notes(tmp_path, "prepared"))) == ([500], 1)
    assert endings(await world.owner.task(intent, task)) == ["lease_lost", "finished"]


async def _count(world, intent, kind, count):
    return len(await world.events(intent, kind)) >= count


async def test_a_run_with_no_task_keeps_its_steps_with_its_scope(world):
    intent, client, called = await world.intent(), await world.connect(), []
    for scope in ("a", "a", "b"):
        async with client.run(intent, version=1, scope=scope) as run:
            await run.step("look", called.append, scope)
    assert called == ["a", "b"]
    with pytest.raises(rescind.Invalid, match="has ended"):
        await run.checkpoint(1)


async def test_two_runs_that_race_through_a_step_get_the_same_result(world):
    intent, client, both = await world.intent(), await world.connect(), asyncio.Barrier(2)

    async def choose(value):
        await both.wait()
        return value

    async def race(value):
        async with client.run(intent, version=1) as run:
            return await run.step("choose", choose, value)

    first, second = await asyncio.gather(race(1), race(2))
    assert first == second


async def test_what_cannot_be_kept_is_refused_by_name_and_the_run_goes_on(world):
    intent, client = await world.intent(), await world.connect()
    async with client.run(intent, version=1) as run:
        with pytest.raises(rescind.Invalid, match="512 KiB"):
            await run.checkpoint("x" * 600_000)
        with pytest.raises(rescind.Invalid, match="step 'odd' cannot be stored"):
            await run.step("odd", object)
        with pytest.raises(rescind.Invalid, match="takes a function"):
            await run.step("called already", asyncio.sleep(0))
        await run.checkpoint("x" * 500_000)
        assert len((await run.restore()).value) == 500_000


async def test_a_step_that_is_skipped_still_counts_for_its_messages_and_its_children(world, worker):
    intent, child = await world.intent(), rescind.TaskCall("child", {})

    @worker.task(backoff=0)
    async def work(run):
        async def turn():
            return (await run.receive()).value, (await run.spawn(child)).id

        first = await run.step("first", run.step, "nested", turn)
        if len(run.task.attempts) == 1:
            raise ConnectionError
        return first, await run.step("second", turn)

    task = await world.owner.submit(work(), intent, version=1)
    async with (await world.connect()).run(intent, version=1) as run:
        await run.send(task, "one"), await run.send(task, "two")
    await world.serve(worker)
    (one, elder), (two, younger) = (await world.owner.result(intent, task)).value
    assert (one, two, elder != younger) == ("one", "two", True)


async def test_a_step_is_never_given_the_result_of_another_with_its_name(world, worker):
    intent = await world.intent()

    @worker.task
    async def second(run):
        with pytest.raises(ZeroDivisionError):
            await run.step("work", divmod, 1, 0)
        found = await run.step("work", str, "second")
        with pytest.raises(rescind.Invalid, match="already has a step named 'work'"):
            await run.step("work", str, "third")
        return found

    @worker.task
    async def first(run):
        await run.step("work", str, "first")
        await run.handoff(second())

    await world.serve(worker)
    assert (
        await world.owner.result(intent, await world.owner.submit(first(), intent, version=1))
    ).value == "second"


async def paused_once(world, worker, function, began, go_on=None):
    """The result of a task that is paused when its step has begun, and resumed when it has stopped."""
    intent = await world.intent()
    await world.serve(worker)
    task = await world.owner.submit(function(), intent, version=1)
    await until(lambda: began)
    await world.owner.pause(intent)
    if go_on:
        await until(lambda: world.events(intent, "run_learned"))
        go_on.set()
    await world.task_when(intent, task, "queued")
    await world.owner.resume(intent)
    return (await world.owner.result(intent, task)).value


async def test_what_the_body_holds_open_stays_open_for_a_step_that_a_pause_lets_finish(world, worker):
    began, go_on = [], asyncio.Event()

    async def read(file):
        began.append(file)
        await go_on.wait()
        return "closed" if file.closed else "open"

    @worker.task
    async def work(run):
        with io.StringIO() as file:
            return await run.step("read", read, file)

    assert (await paused_once(world, worker, work, began, go_on), len(began)) == ("open", 1)


@pytest.mark.parametrize("how", ["swallows its cancellation", "polls the token"])
async def test_a_step_that_returns_early_because_of_a_stop_is_not_kept(world, how):
    began, worker = [], rescind.Worker(stop_window=3600 if "polls" in how else 0.2)

    async def stream(run):
        began.append(run)
        if len(began) > 1:
            return "whole"
        with contextlib.suppress(asyncio.CancelledError):
            await (until(lambda: run.token.revoked) if "polls" in how else forever())
        return "half"

    @worker.task
    async def work(run):
        return await run.step("stream", stream, run)

    assert await paused_once(world, worker, work, began) == "whole"


async def test_a_step_in_a_cancelled_scope_does_not_begin(world, tmp_path):
    intent = await world.intent()
    run, _ = await world.idle_run(await world.connect(), intent)
    await world.owner.cancel(intent, scope="build")
    await until(lambda: run.revoked_scopes)
    build, trace = run.within("build"), tmp_path / "ran"
    for work in (build.step("touch", trace.touch), build.execute(["touch", trace])):
        with pytest.raises(rescind.Refused, match="intent_cancelled"):
            await work
    assert not trace.exists()
