"""Child work: what it carries, what it may be given, and how it ends with its version."""

import asyncio

import pytest

import rescind
from rescind import TaskCall
from tests.support.harness import calls, endings, forever, until
from tests.support.shop import charge_effect


async def test_dropping_the_translations_stops_that_subtree_everywhere_and_nothing_else(world, worker):
    intent, launch_day = await world.intent("Launch"), asyncio.Event()

    @worker.task
    async def work(run, depth: int):
        if depth:
            for part in "xy":
                await run.within(part).spawn(work(depth - 1))
            await run.spawn(work(0), delay=3600)
        await launch_day.wait()

    @worker.task
    async def launch(run):
        for area in ("translations", "translations-budget"):
            await run.within(area).spawn(work(2))
        await launch_day.wait()
        with pytest.raises(rescind.Refused, match="intent_cancelled"):
            await run.within("translations/fr").spawn(work(0))

    worker.concurrency = 8
    await world.serve(worker), await world.serve(worker)
    root = await world.owner.submit(launch(), intent, version=1)

    async def grown():
        return await world.owner.count_tasks(intent) == rescind.TaskCounts(waiting=6, running=15, ended=0)

    await until(grown)
    await world.owner.cancel(intent, scope="translations")
    receipt = await world.receipt_when(intent, lambda r: r.runs.stopped == 7)
    assert (receipt.runs.total, receipt.dropped_tasks) == (7, 3)
    live = await world.owner.tasks(intent, version=1, live=True)
    assert sorted(task.state for task in live) == ["queued"] * 3 + ["running"] * 8
    assert {task.scope.split("/")[0] for task in live} == {"", "translations-budget"}

    launch_day.set()
    for task in live:
        if task.state == "running":
            await world.owner.result(intent, task)
    assert [task.state for task in await world.owner.tasks(intent, scope="translations")] == [
        "cancelled"
    ] * 10
    assert len(await world.owner.tasks(intent, parent=root.id)) == 2


async def test_children_spawned_at_the_instant_of_a_cancel_are_refused_or_fenced(world):
    client, proxy = await world.connect(), await world.proxy()

    async def race(delay):
        intent, spawned = await world.intent(), asyncio.Event()

        async def parent():
            async with client.run(intent, version=1) as run:
                while True:
                    await asyncio.gather(*(run.spawn(TaskCall("child", {})) for _ in range(4)))
                    spawned.set()

        running = world.spawn(parent())
        await spawned.wait()
        await asyncio.sleep(delay)
        dropped = (await world.owner.cancel(intent)).dropped_tasks
        with pytest.raises(rescind.Revoked):
            await running
        assert not await world.owner.tasks(intent, live=True)
        assert await world.owner.count_tasks(intent) == rescind.TaskCounts(0, 0, dropped)

    await asyncio.gather(*(race(n / 1000) for n in range(10)))

    intent, late = await world.intent(), await world.connect(via=proxy)
    run, _ = await world.idle_run(late, intent)
    with proxy.trap(calls("task.submit")) as trap:
        spawning = world.spawn(run.spawn(TaskCall("child", {})))
        held = await trap.first()
        await world.owner.cancel(intent)
    held.deliver()
    with pytest.raises(rescind.Revoked):
        await spawning
    assert not await world.owner.tasks(intent)


async def test_a_child_can_be_given_less_than_its_parent_and_never_more(world, worker, bank):
    intent = await world.intent(ceiling="consequential")
    small, large, other = (
        charge_effect(bank.port, name=name, authority=level)
        for name, level in (("small", "minor"), ("large", "consequential"), ("other", "minor"))
    )

    @worker.task
    async def child(run, depth: int):
        for more in ({"effects": [other]}, {"ceiling": "consequential"}, {"budget": {"execution": 11}}):
            with pytest.raises(rescind.Forbidden, match="cannot be given"):
                await run.spawn(child(0), **more)
        for effect, code in ((other, "not_delegated"), (large, "above_ceiling")):
            for way in (run.register_cleanup, lambda call: run.perform(call, key="no")):
                with pytest.raises(rescind.Refused, match=code):
                    await way(effect(intent, 99))
        await run.perform(small(intent, depth), key=f"yes-{depth}")
        await run.spend(4)
        if depth:
            # Given nothing in particular, it has what its parent has.
            await run.result(await run.spawn(child(depth - 1)))
            with pytest.raises(rescind.Refused, match="has 2 left, of 10"):
                await run.spend(4)

    @worker.task
    async def parent(run):
        less = {"effects": [small, large], "ceiling": "minor", "budget": {"execution": 10}}
        await run.result(await run.within("part").spawn(child(1), **less))

    await world.serve(worker)
    await world.owner.result(intent, await world.owner.submit(parent(), intent, version=1))
    assert bank.paid(intent) == [1, 0]
    assert (await world.owner.budget(intent))["execution"].spent == 8


async def test_a_child_that_does_not_deliver_what_was_expected_has_failed(world, worker):
    intent = await world.intent()
    deliver = worker.task(name="deliver")(lambda run, result: result)

    @worker.task
    async def parent(run):
        expected = {"goal": "Fix it", "artifact": "patch", "evidence": ["tests"]}
        with pytest.raises(rescind.NoResult, match="lacks 'tests'"):
            await run.result(await run.spawn(deliver({"patch": "p"}), **expected))
        return (await run.result(await run.spawn(deliver({"patch": "p", "tests": 3}), **expected))).value

    await world.serve(worker)
    task = await world.owner.submit(parent(), intent, version=1)
    assert (await world.owner.result(intent, task)).value == {"patch": "p", "tests": 3}


async def test_a_retried_parent_finds_its_children_and_needs_no_slot_while_it_waits(world, worker):
    intent, worker.concurrency, ran = await world.intent(), 1, []
    await (await world.connect("admin")).set_limits(running=1, speculative=None)
    sample = worker.task(name="sample")(lambda run: ran.append(run.task.id))

    @worker.task(backoff=0)
    async def parent(run):
        for child in [await run.spawn(sample()) for _ in range(3)]:
            await run.result(child)
        if len(run.task.attempts) == 1:
            raise ConnectionError

    await world.serve(worker)
    task = await world.owner.submit(parent(), intent, version=1)
    await world.owner.result(intent, task)
    assert len(ran) == len(set(ran)) == 3


async def test_a_new_version_inherits_nothing_and_may_adopt(world, worker):
    intent, seen = await world.intent(), {}

    @worker.task
    async def part(run, name: str):
        if name != "finished" and run.version == 1:
            await forever()
        return run.version

    @worker.task
    async def root(run):
        if run.version == 1:
            for name in ("finished", "wanted", "unwanted"):
                await run.spawn(part(name), task_id=name)
            await forever()
        seen["before"] = await run.result("finished")
        assert {child.id for child in await run.children()} == {"finished", "wanted", "unwanted"}
        for name in ("finished", "wanted"):
            await run.adopt(name)
            seen[name] = await run.result(name)

    await world.serve(worker)
    task = await world.owner.submit(root(), intent, version=1)

    async def under_way():
        return await world.owner.count_tasks(intent) == rescind.TaskCounts(waiting=0, running=3, ended=1)

    await until(under_way)
    await world.owner.supersede(intent, "Changed", expected_version=1)
    await world.owner.result(intent, task)
    assert {name: (r.value, r.version, r.stale) for name, r in seen.items()} == {
        "before": (1, 1, True),
        "finished": (1, 1, False),
        "wanted": (2, 2, False),
    }
    assert endings(await world.task_when(intent, "unwanted", "superseded")) == ["stopped"]

    await world.owner.cancel(intent)
    await world.owner.reopen(intent, expected_version=3)
    with pytest.raises(rescind.Conflict, match="stopped for good"):
        await world.owner.adopt(intent, "unwanted", version=4)


async def test_a_message_says_where_it_came_from_and_is_flagged_once_stale(world):
    client, ours, theirs = await world.connect(), await world.intent(), await world.intent()
    async with client.run(ours, version=1, scope="review") as receiver:
        assert await receiver.receive("inbox", wait=0) is None
        waiting = world.spawn(receiver.receive("inbox"))
        for intent, scope in ((ours, "a"), (ours, "b"), (theirs, "")):
            async with client.run(intent, version=1, scope=scope) as sender:
                await sender.send("inbox", {"from": scope}, intent=ours)
        assert not (await waiting).stale

        await world.owner.supersede(ours, "Not a", expected_version=1, scope="a")
        await world.owner.cancel(theirs)
        read = [
            await receiver.receive("inbox", after=0),
            await receiver.receive("inbox"),
            await receiver.receive("inbox"),
        ]
    assert [(m.sequence, m.intent, m.version, m.scope, m.stale) for m in read] == [
        (1, ours, 1, "a", True),
        (2, ours, 1, "b", False),
        (3, theirs, 1, "", True),
    ]
