import asyncio

import pytest

import rescind
from tests.support.harness import endings, until


async def test_a_task_waits_for_an_answer_without_a_worker_and_keeps_its_steps(world, reviewer):
    worker, ran = rescind.Worker(concurrency=1, timeout=20), []

    @worker.task
    def book(run):
        run.step("search", lambda: ran.append("search"))
        return run.ask("Which seat?", options=["aisle", "window"])

    @worker.task
    async def other(run):
        return "ran"

    drain, intent = await world.serve(worker), await world.intent()
    task = await world.owner.submit(book(), intent, version=1)
    question, parked = await world.request(intent), await world.parked(intent, task)
    assert (question.task, parked.due, "Which seat?" in parked.waiting_for) == (task.id, None, True)
    assert (await world.owner.preview(intent)).runs == 0
    await world.owner.result(intent, await world.owner.submit(other(), intent, version=1))
    await drain()

    with pytest.raises(rescind.Invalid, match="one of 'aisle', 'window'"):
        await world.owner.answer(intent, question, "wing")
    await world.owner.answer(intent, question, "aisle")
    assert (await reviewer.answer(intent, question, "window")).answer == "aisle"
    await world.serve(worker)
    assert ((await world.owner.result(intent, task)).value, ran) == ("aisle", ["search"])
    assert endings(await world.owner.task(intent, task)) == ["waited", "finished"]


async def test_an_answer_that_comes_while_the_task_is_being_parked_is_not_lost(world, worker):
    @worker.task
    async def ask(run):
        async def answer_now(stop):
            await world.owner.answer(run.intent.id, await world.request(run.intent.id), "now")
            # Let the reconciler deal with the answer while the task is still running.
            await asyncio.sleep(0.5)

        run.on_stop(answer_now)
        return await run.ask("When?")

    await world.serve(worker)
    task = await world.owner.submit(ask(), intent := await world.intent(), version=1)
    assert (await world.owner.result(intent, task, wait=40)).value == "now"


async def test_a_question_is_void_once_its_version_is_and_the_new_one_asks_again(world, worker):
    @worker.task
    async def ask(run):
        return await run.ask("Sure?")

    await world.serve(worker)
    task = await world.owner.submit(ask(), intent := await world.intent(), version=1)
    old = await world.request(intent)
    await world.parked(intent, task)
    await world.owner.amend(intent, expected_version=1, objective="Other")
    assert (await world.owner.answer(intent, old, "stale")).state == "void"
    await world.owner.answer(intent, await world.request(intent), "fresh")
    assert (await world.owner.result(intent, task)).value == "fresh"


async def test_a_run_with_no_task_waits_in_place_and_a_late_answer_is_only_history(world):
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        asking = world.spawn(run.ask("Colour?"))
        await world.owner.answer(intent, await world.request(intent), "red")
        assert await asking == await run.ask("Colour?") == "red"
        with pytest.raises(rescind.GaveUp) as gave_up:
            await run.ask("Colour?", key="second", timeout=0.1)
        assert (await world.owner.answer(intent, gave_up.value.about, "blue")).state == "expired"


async def test_a_wait_tells_progress_from_no_change_from_not_being_able_to_see(world):
    shown = iter(
        [rescind.Pending(1), rescind.Pending(1), ConnectionError("down"), rescind.Pending(2), "built"]
    )

    def look():
        if isinstance(now := next(shown), Exception):
            raise now
        return now

    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        assert [await run.wait_for("ci-7", look, every=0.01) for _ in range(2)] == ["built"] * 2
    states = [event.details["state"] for event in await world.events(intent, "noted")]
    assert states == ["progressing", "unchanged", "unobservable", "progressing", "done"]


@pytest.mark.parametrize(
    ("look", "state", "words"),
    [
        (lambda: rescind.Pending("3%"), "stalled", "no change"),
        (lambda: 1 / 0, "unobservable", "may be going on"),
    ],
)
async def test_a_wait_gives_up_saying_which_it_was(world, look, state, words):
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        with pytest.raises(rescind.GaveUp, match=words):
            await run.wait_for("ci-7", look, every=0.01, patience=0.1)
    [wait] = (await world.owner.ledgers(intent)).waits
    assert (wait.id, wait.state, wait.next_look) == ("ci-7", state, None)


async def test_a_task_is_parked_until_its_next_look_unless_its_version_changes(world, worker):
    looks = []

    @worker.task
    async def build(run):
        return await run.wait_for(
            f"ci-{run.version}", lambda: looks.append(run.version) or rescind.Pending(), every=3600
        )

    await world.serve(worker)
    task = await world.owner.submit(build(), intent := await world.intent(), version=1)
    parked, [wait] = await world.parked(intent, task), (await world.owner.ledgers(intent)).waits
    assert (wait.next_look - wait.at).total_seconds() == 3600
    assert (parked.due - wait.at).total_seconds() > 3500
    await world.owner.amend(intent, expected_version=1, objective="Other")
    await until(lambda: looks == [1, 2])


async def test_a_task_with_another_wait_under_way_is_not_parked_on_just_one(world, worker):
    @worker.task
    async def both(run):
        job = asyncio.ensure_future(run.wait_for("ci", rescind.Pending, every=3600))
        try:
            await run.ask("Anyone?", timeout=3)
        finally:
            job.cancel()

    await world.serve(worker)
    task = await world.owner.submit(both(), intent := await world.intent(), version=1)
    assert endings(await world.task_when(intent, task, "failed")) == ["failed"]


async def test_time_out_of_sight_does_not_count_towards_a_stall(world):
    shown = iter([rescind.Pending(), None, rescind.Pending(), "built"])

    async def look():
        if (now := next(shown)) is None:
            await asyncio.sleep(1.1)
            raise ConnectionError
        return now

    async with (await world.connect()).run(await world.intent(), version=1) as run:
        assert await run.wait_for("ci", look, every=0.01, patience=1) == "built"
