"""A live process keeps its leases whatever its event loop is doing, and a frozen one does not."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, suppress

import pytest

import rescind
from rescind import TaskCall
from rescind_fence import limits
from tests.sdk.test_stopping import gone, submit
from tests.support.harness import PATIENCE, answers, endings, until
from tests.support.task_worker import note, notes

LEASE = 3
# A lease lasts for three heartbeats more than was asked for.
PAST_THE_LEASE = 2 * LEASE


def block(seconds=PAST_THE_LEASE):
    time.sleep(seconds)


async def turn(times):
    for _ in range(times):
        await asyncio.sleep(0)


async def test_a_blocking_task_runs_once_and_so_does_its_neighbour(world):
    intent, worker = await world.intent(), rescind.Worker(lease=LEASE, timeout=20)
    waiting, blocked = asyncio.Event(), asyncio.Event()

    @worker.task
    async def neighbour(run):
        waiting.set()
        await blocked.wait()
        await run.check()

    @worker.task
    async def scan(run):
        await waiting.wait()
        block()
        blocked.set()
        await run.check()

    await world.serve(worker)
    tasks = [await world.owner.submit(call(), intent, version=1) for call in (neighbour, scan)]
    for task in tasks:
        assert endings(await world.task_when(intent, task, "succeeded")) == ["finished"]


async def test_runs_that_open_or_end_as_the_loop_blocks_are_kept_too(world):
    """One run at each stage of its opening, and one at each of its ending, on leases of their own."""
    intent, blocked = await world.intent(), asyncio.Event()
    clients = [await world.connect(lease=LEASE) for _ in range(12)]
    ends = [asyncio.Event() for _ in range(6)]
    opened = []

    async def work(client, done):
        async with client.run(intent, version=1) as run:
            opened.append(run)
            await done.wait()

    runs = [world.spawn(work(client, done)) for client, done in zip(clients, ends, strict=False)]
    await until(lambda: len(opened) == len(ends))
    for client, done in zip(clients[len(ends) :], ends, strict=True):
        runs.append(world.spawn(work(client, blocked)))
        done.set()
        await turn(1)
    block()
    blocked.set()

    await asyncio.gather(*runs)

    async def all_ended():
        found = await world.events(intent, "run_ended")
        return found if len(found) >= len(clients) else None

    assert [event.reason for event in await until(all_ended)] == ["finished"] * len(clients)


async def test_requests_under_way_are_not_timed_out_by_a_block(world):
    owner = await world.connect("owner", timeout=LEASE)
    creating = []
    for number in range(8):
        creating.append(world.spawn(owner.create(f"Number {number}")))
        await turn(1)
    block()
    assert len(await asyncio.gather(*creating)) == len(await owner.list()) == 8


async def test_a_change_is_not_sent_again_once_the_store_may_have_forgotten_it(world):
    wire = await world.proxy()
    owner = await world.connect("owner", via=wire, timeout=5)
    with wire.trap(answers("Only once")) as lost:
        creating = world.spawn(owner.create("Only once"))
        await lost.first()
        # So that no earlier copy is answered either.
        with wire.severed():
            await turn(10)
            block(31)
    with pytest.raises(rescind.Unavailable) as unanswered:
        await creating
    assert unanswered.value.result_unknown


async def test_an_effect_under_way_is_not_timed_out_by_a_block(world):
    intent, client = await world.intent(), await world.connect()
    began, answered = asyncio.Event(), asyncio.Event()

    @rescind.effect(timeout=2)
    async def publish(op) -> str:
        began.set()
        await answered.wait()
        await asyncio.sleep(0.05)
        return "published"

    async with client.run(intent, version=1) as run:
        publishing = world.spawn(run.perform(publish(), key="report"))
        await began.wait()
        block(4)
        answered.set()
        assert await publishing == "published"
    await world.reaches(intent, "report", "committed")


@pytest.mark.parametrize("name", ["blocks", "blocks_apart"])
@pytest.mark.parametrize("whole_group", [False, True])
async def test_blocking_code_hears_of_a_cancel_from_its_token(world, tmp_path, name, whole_group):
    await world.crew(lease=3600, stop_window=3600)
    intent = await world.intent(groups=["nightly"])
    task = await world.owner.submit(TaskCall(name, {"folder": str(tmp_path)}), intent, version=1)
    await until(lambda: notes(tmp_path, "waiting"))
    await (world.owner.cancel_group("nightly") if whole_group else world.owner.cancel(intent))

    assert endings(await world.task_when(intent, task, "cancelled")) == ["stopped"]
    assert notes(tmp_path, "woke") == ["cancelled"]


async def test_a_loop_that_never_wakes_does_not_hold_its_task_from_the_next_version(world, tmp_path):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    intent, task = await submit(world, "hangs_once", tmp_path)
    await until(lambda: notes(tmp_path, "waiting"))
    await world.crew()
    await world.owner.supersede(intent, "Pay 450", expected_version=1)
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value == 2


@pytest.mark.parametrize("passes", [0, 3])
async def test_nor_does_a_loop_that_hangs_once_it_has_heard_of_the_stop(world, tmp_path, passes):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    intent, task = await submit(world, "hangs_as_it_stops", tmp_path, passes=passes)
    await until(lambda: notes(tmp_path, "waiting"))
    await world.crew()
    await world.owner.supersede(intent, "Pay 450", expected_version=1)
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value == 2
    assert (
        len(await world.events(intent, "run_learned")) == len(await world.events(intent, "run_blocked")) == 1
    )


async def test_nor_does_one_that_was_blocked_during_an_effect_and_hangs_after_it(world, tmp_path):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    intent, task = await submit(world, "hangs_after_its_effect", tmp_path)
    await until(lambda: notes(tmp_path, "effect began"))
    await submit(world, "blocks_until_told", tmp_path)
    await until(lambda: notes(tmp_path, "blocking"))
    await world.owner.supersede(intent, "Pay 450", expected_version=1)
    await until(lambda: world.events(intent, "run_learned"))
    note(tmp_path, "unblock")
    await world.crew()
    note(tmp_path, "end effect")
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value == 2


@pytest.mark.parametrize(("passes", "ending"), [(0, "abandoned"), (3, "drained")])
async def test_a_drain_that_hangs_the_loop_lets_every_task_move(world, tmp_path, passes, ending):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    prompt = await submit(world, "waits", tmp_path)
    await until(lambda: notes(tmp_path, "waiting"))
    hanging = await submit(world, "hangs_as_it_stops", tmp_path, passes=passes)
    await until(lambda: len(notes(tmp_path, "waiting")) == 2)
    hung.process.terminate()
    for intent, task in (hanging, prompt):
        assert endings(await world.task_when(intent, task, "queued")) == [ending]


async def test_nor_does_it_hold_a_task_that_was_handing_off(world, tmp_path):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    intent, task = await submit(world, "hands_off_slowly", tmp_path)
    await submit(world, "hangs_as_it_stops", tmp_path, passes=0)
    await until(lambda: notes(tmp_path, "handing off") and notes(tmp_path, "waiting"))
    hung.process.terminate()
    assert endings(await world.task_when(intent, task, "queued")) == ["abandoned"]


async def test_nor_does_it_lose_the_result_of_an_isolated_task_that_had_finished(world, tmp_path):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    intent, task = await submit(world, "returns_apart_when_told", tmp_path)
    child = await until(lambda: notes(tmp_path, "child"))
    await submit(world, "blocks_and_hangs_as_it_stops", tmp_path)
    await until(lambda: notes(tmp_path, "blocking"))
    note(tmp_path, "act")
    await until(lambda: gone(child))
    hung.process.terminate()
    note(tmp_path, "unblock")
    assert (await world.owner.result(intent, task, wait=PATIENCE)).value == "first"


async def test_the_window_of_an_isolated_task_counts_from_an_effect_that_began_in_the_block(world, tmp_path):
    hung = await world.crew(stop_window=0.1)
    world.callback(hung.kill)
    world.callback(note, tmp_path, "end effect")
    # More reports of effects than a socket holds.
    intent, _ = await submit(world, "acts_apart_when_told", tmp_path, before=160)
    await until(lambda: notes(tmp_path, "waiting"))
    neighbour, _ = await submit(world, "blocks_until_told", tmp_path)
    await until(lambda: notes(tmp_path, "blocking"))
    note(tmp_path, "act")
    await until(lambda: notes(tmp_path, "effect began"))

    await world.owner.cancel(intent)
    await until(lambda: world.events(intent, "run_learned"))
    # A window that opened later, and has no effect to wait for.
    await world.owner.cancel(neighbour)
    await until(lambda: world.events(neighbour, "run_blocked"))
    assert not await world.events(intent, "run_blocked")
    note(tmp_path, "end effect")
    await until(lambda: world.events(intent, "run_blocked"))


async def test_more_stops_than_fit_a_batch_are_each_acknowledged_once(world, tmp_path):
    count = limits.BATCH + 2
    hung = await world.crew(stop_window=0.1, concurrency=count + 1)
    world.callback(hung.kill)
    intent, call = await world.intent(), TaskCall("waits", {"folder": str(tmp_path)})
    await world.owner.submit_many([call] * count, intent, version=1)
    await until(lambda: len(notes(tmp_path, "waiting")) == count)
    await submit(world, "blocks_until_told", tmp_path)
    await until(lambda: notes(tmp_path, "blocking"))
    await world.owner.cancel(intent)

    async def all_blocked():
        return len(await world.events(intent, "run_blocked")) == count

    await until(all_blocked)
    assert len(await world.events(intent, "run_learned")) == count


async def test_a_process_that_is_frozen_while_blocked_loses_its_lease(world, tmp_path):
    crew = await world.crew(lease=LEASE)
    intent, task = await submit(world, "blocks", tmp_path)
    await until(lambda: notes(tmp_path, "waiting"))
    crew.freeze()
    assert endings(await world.task_when(intent, task, "queued")) == ["lease_lost"]
    crew.thaw()
    assert await until(lambda: notes(tmp_path, "woke")) == ["lease_lost"]
    note(tmp_path, "go")
    await world.task_when(intent, task, "succeeded")


async def test_a_lease_that_the_store_has_lost_wakes_blocking_code(world):
    client = await world.connect(lease=3600)
    run, stopped = await world.idle_run(client, await world.intent())
    world.deployment.db.delete(*world.deployment.db.keys(f"*:lease:*:{run._state.authority.session}"))
    with pytest.raises(rescind.Revoked):
        run.token.sleep(PATIENCE)
    assert ((await stopped).kind, run.token.via) == ("lease_lost", "heartbeat")


async def test_a_task_that_keeps_losing_its_worker_fails_and_says_why(world):
    intent, _ = await world.intent(), await world.crew(lease=0.5)
    task = await world.owner.submit(TaskCall("holds_the_gil", {"microseconds": 900_000}), intent, version=1)
    failed = await world.task_when(intent, task, "failed")
    assert "lost 10 times" in failed.error
    assert "holds the GIL" in failed.error


async def test_a_client_with_a_short_lease_does_not_hide_a_block_from_another(world):
    intent, long, short = await world.intent(), await world.connect(lease=5), await world.connect(lease=0.5)
    async with long.run(intent, version=1) as run:
        with suppress(rescind.Revoked):
            async with short.run(intent, version=1):
                pass
        block(10)
        await run.check()


async def test_clients_share_a_standby_thread_which_ends_with_the_last_of_them(world, caplog):
    profile, before = await world.profile("worker"), set(threading.enumerate())

    async def open_run(stack, lease):
        client = await stack.enter_async_context(
            rescind.connect(profile.url, profile.token, lease=lease, timeout=20)
        )
        return await stack.enter_async_context(client.run(await world.intent(), version=1))

    async with AsyncExitStack() as staying:
        runs = [await open_run(staying, lease) for lease in (3600, LEASE, LEASE)]
        async with AsyncExitStack() as leaving:
            await open_run(leaving, LEASE)
            block(2)
        [standby] = [t for t in set(threading.enumerate()) - before if t.name == "rescind-standby"]
        block(PAST_THE_LEASE + 2)
        for run in runs:
            await run.check()
    await until(lambda: not standby.is_alive())
    assert caplog.text.count("the event loop is blocked") == 1
