"""A mass stop in small: its order and its fairness. `benchmarks/fleet` has it at full size."""

import asyncio
import contextvars

import pytest

import rescind
from rescind import TaskCall
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import FairQueue, queue_as
from rescind_fence.transactions.jobs import Job, Rank
from rescind_reconciler.group_order import held_back
from tests.support.harness import forever, news, until


@pytest.mark.parametrize("shape", ["intent", "group"])
async def test_irreversible_operations_are_examined_first_within_the_targets_limit(own, worlds, shape):
    own.start_plane("--role", "gate")
    world, sealed, under_way, release = await worlds(own), [], [], asyncio.Event()

    def hanging(reversibility):
        @rescind.effect(name=reversibility, reversibility=reversibility, timeout=600)
        async def call(op):
            under_way.append(op.key)
            await release.wait()
            raise rescind.NotCommitted

        @call.seal
        async def seal(op):
            sealed.append(reversibility)
            return rescind.Absent()

        return call

    # More than one batch of a sweep, with the irreversible ones in the middle by both key and age.
    kinds = ["reversible"] * 140 + ["irreversible"] * 10 + ["reversible"] * 140
    effects = {kind: hanging(kind) for kind in kinds}
    client = await world.connect(effects=effects.values())
    intents = (
        [await world.intent(groups=["g"]) for _ in kinds]
        if shape == "group"
        else [await world.intent()] * 290
    )

    async def operate(number):
        async with client.run(intents[number], version=1) as run:
            await run.perform(effects[kinds[number]](), key=f"op-{number:03}")

    try:
        for number in range(len(kinds)):
            world.spawn(operate(number))
        await until(lambda: len(under_way) == len(kinds))
        await (world.owner.cancel_group("g") if shape == "group" else world.owner.cancel(intents[0]))
        await asyncio.to_thread(own.start_plane, "--role", "reconciler", "--limit", "1/4")
        await until(lambda: len(sealed) > 11)
    finally:
        release.set()
    # The first check may begin before a second operation has been swept.
    assert sealed[:11].count("irreversible") == 10


@pytest.mark.parametrize(("phase", "waits"), [(0, True), (1, True), (2, False)])
def test_a_member_that_heard_early_is_not_swept_before_irreversible_operations_are_found(phase, waits):
    sweeps = [
        (Job("revocation", "acme", "heard-early", "2"), Rank.MEMBER),
        (Job("revocation", "acme", "stopped-alone", "2"), Rank.PROMPT),
        (Job("revocation", "other", "member", "2"), Rank.MEMBER),
    ]
    assert list(held_back(sweeps, [Job("triage", "acme", "g", f"{phase}.")])) == [waits, False, False]


async def test_new_tasks_do_not_wait_behind_dead_ones(own, worlds, worker):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    job = worker.task(name="job")(lambda run: sum(own.db.zcard(key) for key in own.db.keys("*:ready:*")))

    async def doomed(tasks):
        await world.owner.submit_many(
            [job()] * tasks, await world.intent(groups=["g"]), version=1, priority=1
        )

    await asyncio.gather(doomed(1000), *(doomed(1) for _ in range(600)))
    await world.owner.cancel_group("g")
    task = await world.owner.submit(job(), intent := await world.intent(), version=1)

    worker.concurrency = 1
    await world.serve(worker)
    # With no reconciler it is the worker that clears dead lines, and it has not had to clear them all.
    assert (await world.owner.result(intent, task)).value > 100


async def test_the_fence_is_the_same_writes_for_many_tasks_as_for_one(own, worlds):
    own.start_plane("--role", "gate")
    world, writes = await worlds(own), []
    for tasks in (1, 1000):
        await world.owner.submit_many([TaskCall("t", {})] * tasks, intent := await world.intent(), version=1)
        with own.recording() as commands:
            assert (await world.owner.cancel(intent)).dropped_tasks == tasks
        writes.append(commands)
    assert writes[0] == writes[1] != []


async def test_a_task_that_completes_its_intent_succeeds_and_ends_the_others(world, worker):
    intent = await world.intent()

    @worker.task
    async def idle(run):
        await forever()

    @worker.task
    async def finish(run):
        await run.complete("the order was delivered")
        return "done"

    await world.serve(worker)
    others = [await world.owner.submit(idle(), intent, version=1, delay=delay) for delay in (0, 3600)]
    await world.task_when(intent, others[0], "running")
    result = await world.owner.result(intent, await world.owner.submit(finish(), intent, version=1))
    assert (result.value, result.stale) == ("done", False)
    for task in others:
        await world.task_when(intent, task, "cancelled")


def test_a_backlog_keeps_neither_a_stop_nor_another_tenant_out_of_the_next_round():
    turns = FairQueue()

    def add(priority, tenant, count):
        queue_as(priority, tenant)
        for _ in range(count):
            turns.add((priority, tenant), steps=10)

    crowd = [(priority, "large", 10_000) for priority in (Priority.WORK, Priority.BACKGROUND)]
    late = [(Priority.STOP, "large", 1), (Priority.WORK, "small", 1), (Priority.BACKGROUND, "small", 1)]
    for arrival in crowd + late:
        contextvars.copy_context().run(add, *arrival)
    taken = turns.next_round(now=1)
    assert taken[0] == (Priority.STOP, "large")
    assert set(taken) == {arrival[:2] for arrival in crowd + late}
    assert len(taken) < 120


async def test_one_tenants_many_stops_do_not_come_before_anothers_only_one(own, worlds):
    own.start_plane("--role", "gate")
    large, small = await worlds(own), await worlds(own)

    async def stopped(world):
        return (await world.owner.cancel(await world.intent())).intent

    async def swept_at(world, intent):
        return (await until(lambda: world.events(intent, "reconciliation_finished")))[0].at

    many, only = await asyncio.gather(*(stopped(large) for _ in range(400))), await stopped(small)
    await asyncio.to_thread(own.start_plane, "--role", "reconciler")
    its_turn = await swept_at(small, only)
    assert sum([await swept_at(large, intent) < its_turn for intent in many]) < 100


async def test_a_fenced_run_is_refused_without_reading_what_the_stop_left_open(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    proxy, start = await world.proxy(), rescind.effect(name="start")(lambda op: rescind.Pending())
    client, reads = await world.connect(via=proxy), []
    # The least of three, since the journal's own rounds read too, and may fall within a count.
    for left_open in (1, 100) * 3:
        run, _ = await world.idle_run(client, intent := await world.intent())
        await asyncio.gather(*(run.perform(start(), key=str(n)) for n in range(left_open)))
        with proxy.trap(news):
            await world.owner.cancel(intent)
            own.db.config_resetstat()
            with pytest.raises(rescind.Revoked):
                await run.perform(start(), key="late")
            reads.append(own.db.info("commandstats")["cmdstat_hget"]["calls"])
    assert min(reads[1::2]) < min(reads[::2]) + 70


def bulk_in_rounds(turns, beside, milliseconds):
    """The steps of a backlog that each round takes, when there is one round in a millisecond."""

    def add(priority, tenant, steps):
        queue_as(priority, tenant)
        turns.add((priority, steps), steps)

    for now in milliseconds:
        for arrival in [(Priority.BACKGROUND, "large", 64)] * 8 + beside:
            contextvars.copy_context().run(add, *arrival)
        yield sum(steps for kind, steps in turns.next_round(1 + now / 1000) if kind is Priority.BACKGROUND)


def test_bulk_waits_out_another_tenants_request_and_takes_little_between_requests():
    turns = FairQueue()
    assert set(bulk_in_rounds(turns, [], range(10))) == {128}
    assert set(bulk_in_rounds(turns, [(Priority.WORK, "small", 10)], range(10, 60))) == {0}
    # The small tenant has only just had its answer, and its next command may be still to come.
    assert list(bulk_in_rounds(turns, [], (60, 62, 66))) == [0, 0, 128]


def test_bulk_gets_a_third_of_the_rounds_beside_a_tenant_that_never_rests():
    taken = list(bulk_in_rounds(FairQueue(), [(Priority.WORK, "busy", 10)], range(405)))
    assert not any(taken[:100])
    assert set(taken[105:]) == {0, 512}
    assert 99 <= taken[105:].count(512) <= 101


def test_bulk_gives_way_again_soon_after_an_outage():
    turns, busy = FairQueue(), [(Priority.WORK, "busy", 10)]
    assert list(bulk_in_rounds(turns, busy, [0])) == [0]
    assert 0 in bulk_in_rounds(turns, busy, range(60_000, 60_100))


def test_bulk_keeps_up_with_its_own_tenants_load():
    assert set(bulk_in_rounds(FairQueue(), [(Priority.WORK, "large", 500)], range(10))) == {512}
