"""Budgets, admission limits, and a control plane with no room."""

import asyncio

import pytest

import rescind
from rescind import Balance, TaskCall
from rescind_controlplane.server.load_shedding import LoadShedder
from rescind_fence.requests import Priority
from tests.support.harness import forever, until
from tests.support.shop import charge_effect


async def test_racing_spenders_never_overdraw_a_pot_and_sums_are_exact(world):
    intent, client = await world.intent(budget={"execution": 1}), await world.connect()

    async def spend():
        async with client.run(intent, version=1) as run:
            await run.spend(0.1)

    outcomes = await asyncio.gather(*(spend() for _ in range(30)), return_exceptions=True)
    assert outcomes.count(None) == 10
    assert {error.decision.reason_code for error in outcomes if error} == {"budget_exhausted"}
    assert (await world.owner.budget(intent))["execution"] == Balance(allowed=1, spent=1, left=0)


async def test_an_empty_pot_refuses_new_work_and_never_a_report_or_a_probe(world, bank, hold):
    intent, client = (
        await world.intent(budget=dict.fromkeys(rescind.Pot, 0) | {"execution": 5}),
        await world.connect(),
    )
    charge = charge_effect(bank.port, after=hold)
    lost = charge_effect(bank.port, name="lost", lose_reply=True, looking=hold)
    async with client.run(intent, version=1) as run:
        with pytest.raises(rescind.Ambiguous):
            await run.perform(lost(intent, 1), key="lost")
        paying = world.spawn(run.perform(charge(intent, 2), key="reported"))
        await until(lambda: hold.arrivals == 2)
        await run.spend(7, incurred=True)
        for new_work in (
            run.perform(charge(intent, 3), key="new"),
            run.spawn(TaskCall("t", {})),
            run.spend(0),
        ):
            with pytest.raises(rescind.Refused, match="execution budget of the intent is empty"):
                await new_work
        hold.release()
        assert await paying == await run.perform(charge(intent, 2), key="reported")
    await world.reaches(intent, "lost", "committed")
    assert bank.paid(intent) == [1, 2]
    assert (await world.owner.budget(intent))["execution"] == Balance(allowed=5, spent=7, left=0)


async def test_a_revocation_zeroes_the_working_pots_for_the_old_work_and_keeps_the_reserves(world, worker):
    intent, ready, refused = await world.intent(budget=dict.fromkeys(rescind.Pot, 10)), asyncio.Event(), []

    @worker.task
    async def work(run):
        async def tidy(stop):
            for pot in rescind.Pot:
                try:
                    await run.spend(1, pot)
                except rescind.Revoked:
                    refused.append(pot)

        run.on_stop(tidy)
        ready.set()
        await forever()

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1, restart=False)
    await ready.wait()
    await world.owner.supersede(intent, "Other", expected_version=1)
    await world.task_when(intent, task, "superseded")
    assert refused == ["exploration", "execution"]
    for version, left in ((1, [0, 0, 9, 9]), (2, [10, 10, 9, 9])):
        assert [pot.left for pot in (await world.owner.budget(intent, version=version)).values()] == left


async def test_queued_tasks_wait_for_their_own_pot_to_be_filled(world, worker):
    intent, ran = await world.intent(), []
    record = worker.task(name="record")(lambda run, label: ran.append(label))
    sure = await world.owner.submit(record("sure"), intent, version=1)
    guess = await world.owner.submit(record("guess"), intent, version=1, speculative=True)
    await world.owner.set_budget(intent, {"execution": 0})
    await world.serve(worker)
    await world.owner.result(intent, guess)
    assert ran == ["guess"]
    await world.owner.set_budget(intent, {"execution": None})
    await world.owner.result(intent, sure)


async def test_a_tenants_limits_hold_across_intents_workers_and_replicas(world, worker):
    await (await world.connect("admin")).set_limits(running=3, speculative=1)
    now, most, full = {False: 0, True: 0}, {False: 0, True: 0}, asyncio.Event()

    @worker.task
    async def work(run):
        kind = run.task.terms.speculative
        now[kind] += 1
        most[kind] = max(most[kind], now[kind])
        if now == {False: 3, True: 1}:
            full.set()
        await full.wait()
        await asyncio.sleep(0.02)
        now[kind] -= 1

    intents = [await world.intent() for _ in range(20)]
    tasks = [
        await world.owner.submit(work(), id, version=1, speculative=kind) for id in intents for kind in now
    ]
    for _ in range(3):
        await world.serve(worker)
    for task in tasks:
        await world.owner.result(task.intent, task)
    assert most == {False: 3, True: 1}


@pytest.mark.parametrize("whole_group", [False, True])
async def test_a_cancel_frees_the_slot_of_a_task_that_has_not_stopped(world, hold, whole_group):
    await (await world.connect("admin")).set_limits(running=1, speculative=None)
    worker, first, second = (
        rescind.Worker(stop_window=3600),
        await world.intent(groups=["g"]),
        await world.intent(),
    )
    stuck, quick = worker.task(name="stuck")(lambda run: hold()), worker.task(name="quick")(lambda run: 1)
    await world.serve(worker)
    await world.owner.submit(stuck(), first, version=1, scope="a/b")
    await until(lambda: hold.arrivals)
    task = await world.owner.submit(quick(), second, version=1)
    with pytest.raises(rescind.NoResult, match="queued"):
        await world.owner.result(second, task, wait=0.3)

    await (world.owner.cancel_group("g") if whole_group else world.owner.cancel(first, scope="a"))
    await world.owner.result(second, task)
    assert (await world.owner.count_tasks(first)).running == 1
    hold.release()


def test_a_tenant_that_fills_its_share_leaves_room_for_others_and_for_its_own_stops():
    room = LoadShedder(100)
    assert sum(room.enter(Priority.WORK, "greedy") for _ in range(1000)) == 50
    assert not room.enter(Priority.BACKGROUND, "greedy")
    assert room.enter(Priority.STOP, "greedy")
    assert room.enter(Priority.REPORT, "greedy")
    assert room.enter(Priority.WORK, "modest")


async def test_under_overload_new_work_is_told_when_to_retry_and_a_cancel_is_served(worlds, own):
    own.start_plane("--room", "2")
    world = await worlds(own)
    intent, hasty = await world.intent(), await world.connect("owner")
    hasty._session.caller.timeout = 0.15

    # Sent together, so that many are there before the first is answered.
    creating = [world.spawn(hasty.create("More", id=f"n{n}")) for n in range(50)]
    receipt = await world.owner.cancel(intent)
    errors = await asyncio.gather(*creating, return_exceptions=True)
    assert receipt.fenced
    turned_away = [n for n, error in enumerate(errors) if getattr(error, "retry_after", None)]
    made = {found.id for found in await world.owner.list()}
    assert not any(errors[n].result_unknown or f"n{n}" in made for n in turned_away)
    assert turned_away

    assert len(await asyncio.gather(*(world.owner.create("Patient") for _ in range(5)))) == 5


async def test_neither_working_pot_is_a_way_round_the_other(world, worker):
    intent = await world.intent()

    @worker.task
    async def guess(run):
        with pytest.raises(rescind.Forbidden, match="exploration pot"):
            await run.spend(1, "execution")

    @worker.task
    async def spent(run):
        await run.spend(1)
        with pytest.raises(rescind.Refused, match="execution budget of the task"):
            await run.spawn(guess(), speculative=True)

    await world.serve(worker)
    for call, options in ((guess(), {"speculative": True}), (spent(), {"budget": {"execution": 1}})):
        await world.owner.result(intent, await world.owner.submit(call, intent, version=1, **options))
