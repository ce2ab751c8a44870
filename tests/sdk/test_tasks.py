"""The queue: order, retries, and what each kind of stop does to a task."""

import asyncio
import itertools
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import rescind
from rescind import TaskCall, TaskCounts
from tests.support.harness import calls, endings, forever, until
from tests.support.shop import charge_effect, unreachable


@dataclass
class Order:
    id: str
    cents: int


def soon(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


@pytest.mark.parametrize("plain", [False, True])
async def test_a_task_gets_its_arguments_as_declared_and_its_result_is_stamped(world, worker, bank, plain):
    intent, charge = await world.intent(), charge_effect(bank.port)

    async def checkout(run, order: Order):
        return await run.perform(charge(order.id, order.cents), key="pay"), run.task.id

    def blocking_checkout(run, order: Order):
        return run.perform(charge(order.id, order.cents), key="pay"), run.task.id

    declared = worker.task(blocking_checkout if plain else checkout)
    task = await world.owner.submit(declared(Order(intent, 500)), intent, version=1, scope="pay")
    await world.serve(worker)

    result = await world.owner.result(intent, task)
    assert (result.value[1], result.intent, result.version, result.scope) == (task.id, intent, 1, "pay")
    assert bank.paid(intent) == [500]
    assert endings(await world.owner.task(intent, task)) == ["finished"]


async def test_the_highest_priority_starts_first_and_speculative_work_last(world, worker):
    intent, started, worker.concurrency = await world.intent(), [], 1
    record = worker.task(name="record")(lambda run, label: started.append(label))
    queued = {
        "guess": {"speculative": True, "priority": 10},
        "low": {"priority": -1},
        "later": {"priority": 10, "delay": 3600},
        "usual": {},
        "high": {"priority": 5},
    }
    for label, options in queued.items():
        await world.owner.submit(record(label), intent, version=1, **options)
    await world.serve(worker)
    await until(lambda: len(started) == 4)
    assert started == ["high", "usual", "low", "guess"]


async def test_each_of_many_tasks_runs_once_across_workers_and_a_repeated_submit(world, worker):
    intent, ran = await world.intent(), []

    @worker.task
    async def count(run, number: int):
        ran.append(number)

    for _ in range(3):
        await world.serve(worker)
    for how_many in (150, 300):
        ids = await world.owner.submit_many(map(count, range(how_many)), intent, version=1, task_id="n")
    for id in ids:
        await world.owner.result(intent, id)
    assert sorted(ran) == list(range(300))
    assert await world.owner.count_tasks(intent) == TaskCounts(waiting=0, running=0, ended=300)

    listed, cursor = [], None
    while (page := await world.owner.tasks(intent, limit=70, cursor=cursor)).cursor:
        listed, cursor = listed + page.items, page.cursor
    assert [task.id for task in listed + page.items] == ids
    with pytest.raises(rescind.Conflict, match="'n-000000' is taken"):
        await world.owner.submit(count(1), intent, version=1, task_id="n-000000")


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ConnectionError("reset"), 3), (KeyError("chosen"), 3), (ValueError("a bug"), 1), (SystemExit(1), 1)],
)
async def test_only_a_transient_failure_is_retried_and_each_attempt_is_recorded(
    world, worker, error, attempts
):
    intent = await world.intent()

    @worker.task(attempts=3, backoff=0.1, retry_on=[KeyError])
    async def flaky(run):
        raise error

    await world.serve(worker)
    with pytest.raises(rescind.NoResult, match=type(error).__name__) as raised:
        await world.owner.result(intent, await world.owner.submit(flaky(), intent, version=1))
    made = raised.value.task.attempts
    assert [attempt.ending for attempt in made] == ["failed"] * attempts
    for number, (earlier, later) in enumerate(itertools.pairwise(made)):
        assert later.started_at - earlier.ended_at >= timedelta(seconds=0.1 * 2**number)


async def test_a_retry_that_is_due_ends_before_any_effect_when_the_user_cancels(world, worker, bank):
    intent, charge, proxy = await world.intent(), charge_effect(bank.port), await world.proxy()
    may_fail = asyncio.Event()

    @worker.task(backoff=0)
    async def pay(run):
        if len(run.task.attempts) == 1:
            await may_fail.wait()
            raise ConnectionError
        await run.perform(charge(intent, 500), key="pay")

    await world.serve(worker, via=proxy)
    task = await world.owner.submit(pay(), intent, version=1)
    await world.task_when(intent, task, "running")
    with proxy.trap(calls("task.start")) as trap:
        may_fail.set()
        retry = await trap.first()
        receipt = await world.owner.cancel(intent)
    retry.deliver()

    assert (receipt.outcome, receipt.dropped_tasks) == ("cancelled_before_execution", 1)
    await world.status_becomes(intent, "cancelled")
    ended = await world.owner.task(intent, task)
    assert (ended.state, endings(ended), bank.paid(intent)) == ("cancelled", ["failed"], [])


@pytest.mark.parametrize("checks", ["seal", None])
async def test_a_task_is_never_retried_over_an_ambiguous_operation(world, worker, bank, hold, checks):
    intent, charge = (
        await world.intent(),
        charge_effect(bank.port, checks=checks, after=unreachable, looking=hold),
    )
    began = []

    @worker.task(backoff=0)
    async def pay(run):
        began.append(run.id)
        await run.perform(charge(intent, 500), key="pay")

    await world.serve(worker)
    task = await world.owner.submit(pay(), intent, version=1)
    assert "settled" in (await world.task_when(intent, task, "blocked")).waiting_for
    assert len(began) == 1

    if checks:
        hold.release()
    else:
        await world.owner.resolve(intent, "pay", "committed", reason="seen on the statement")
    await world.owner.result(intent, task)
    assert (len(began), bank.paid(intent)) == (2, [500])


@pytest.mark.parametrize("restart", [True, False])
async def test_a_delayed_task_never_runs_under_a_version_that_was_superseded(world, worker, restart):
    intent, versions = await world.intent(), []
    remind = worker.task(name="remind")(lambda run: versions.append(run.version))
    far = await world.owner.submit(remind(), intent, version=1, delay=1800, restart=restart)
    near = await world.owner.submit(remind(), intent, version=1, delay=0.2, restart=restart)
    await world.owner.supersede(intent, "Something else", expected_version=1)
    await world.serve(worker)

    if restart:
        await world.owner.result(intent, near)
    else:
        await world.owner.result(intent, await world.owner.submit(remind(), intent, version=2, delay=0.3))
    assert versions == [2]
    after = await world.owner.task(intent, far)
    expected = ("queued", 2, far.due) if restart else ("superseded", 1, None)
    assert (after.state, after.version, after.due) == expected
    with pytest.raises(rescind.Revoked, match="superseded"):
        await world.owner.submit(remind(), intent, version=1)


async def test_queued_tasks_are_dropped_and_collected_with_no_worker_at_all(world):
    intent = await world.intent(id=f"{world.tenant} job".replace(" ", "-"))
    await world.owner.submit_many([TaskCall("nobody has this", {})] * 100, intent, version=1)
    assert (await world.owner.preview(intent)).queued_tasks == 100

    def lines():
        return world.deployment.db.keys(f"*:{intent}:line:*")

    assert lines()
    receipt = await world.owner.cancel(intent)
    assert "100 waiting tasks will not run" in receipt.summary
    assert await world.owner.count_tasks(intent) == TaskCounts(waiting=0, running=0, ended=100)
    assert {task.state for task in await world.owner.tasks(intent)} == {"cancelled"}
    assert (await world.owner.get(intent)).status == "cancelled"

    await until(lambda: not lines())
    assert (await world.owner.receipt(intent)).dropped_tasks == 100
    assert [event.details["count"] for event in await world.events(intent, "tasks_dropped")] == [100]


async def test_a_reopen_or_a_later_supersede_brings_no_cancelled_task_back(world, worker):
    intent, ran = await world.intent(), []
    record = worker.task(name="record")(lambda run, label: ran.append(label))
    old = await world.owner.submit(record("old"), intent, version=1)
    await world.owner.cancel(intent)
    await world.owner.reopen(intent, expected_version=2)
    await world.owner.supersede(intent, "Again", expected_version=3)
    await world.serve(worker)
    await world.owner.result(intent, await world.owner.submit(record("new"), intent, version=4))
    assert (ran, (await world.owner.task(intent, old)).state) == (["new"], "cancelled")


@pytest.mark.parametrize("how", ["intent", "scope", "group"])
async def test_tasks_wait_out_a_pause_and_others_go_past_them(world, worker, how):
    owner, ran = world.owner, []
    intent, other = await world.intent(groups=["g"]), await world.intent()
    record = worker.task(name="record")(lambda run, label: ran.append(label))
    pause, resume, target = (
        (owner.pause_group, owner.resume_group, "g")
        if how == "group"
        else (owner.pause, owner.resume, intent)
    )
    where = {"scope": "a"} if how == "scope" else {}

    before = await owner.submit(record("before"), intent, version=1, scope="a/b")
    await pause(target, **where)
    during = await owner.submit(record("during"), intent, version=1, scope="a")
    await world.serve(worker)
    await owner.result(other, await owner.submit(record("other"), other, version=1))
    assert ran == ["other"]
    assert "resume" in (await owner.task(intent, before)).waiting_for

    await resume(target, **where)
    await owner.result(intent, before), await owner.result(intent, during)
    assert sorted(ran) == ["before", "during", "other"]


async def test_a_deferral_stops_the_work_and_lifts_itself(world, worker):
    intent = await world.intent()

    @worker.task
    async def patient(run):
        if len(run.task.attempts) == 1:
            await forever()

    await world.serve(worker)
    task = await world.owner.submit(patient(), intent, version=1)
    await world.task_when(intent, task, "running")
    until_then = soon(2)
    assert (await world.owner.defer(intent, until_then, reason="after lunch")).status == "deferred"

    await world.owner.result(intent, task)
    first, second = (await world.owner.task(intent, task)).attempts
    assert (first.ending, second.version) == ("stopped", 1)
    assert second.started_at >= until_then - timedelta(milliseconds=1)
    assert [event.source for event in await world.events(intent, "deferred", "resumed")] == ["user", "system"]


async def test_a_deferrals_timer_does_not_lift_a_later_pause(world):
    intent, marker = await world.intent(), await world.intent()
    await world.owner.defer(intent, soon(1.5))
    await world.owner.pause(intent)
    await world.owner.defer(marker, soon(2))
    await world.status_becomes(marker, "active")
    assert (await world.owner.get(intent)).status == "paused"
    with pytest.raises(rescind.Conflict, match="resume it first"):
        await world.owner.defer(intent, soon(60))


async def set_deadline(world, intent):
    """Through a scope that nothing uses, so that the work under way goes on."""
    made = await world.owner.supersede(intent, "Hurry", expected_version=1, scope="other", deadline=soon(2))
    return made.deadline


async def test_a_deadline_ends_the_intent_and_its_tasks(world, worker):
    wait = worker.task(name="wait")(lambda run: run.token.sleep(3600))
    await world.serve(worker)
    intent = await world.intent()
    running = await world.owner.submit(wait(), intent, version=1)
    queued = await world.owner.submit(wait(), intent, version=1, delay=3600)
    await world.task_when(intent, running, "running")
    await set_deadline(world, intent)

    # The history is watched, since reading the intent would itself take the deadline in.
    await until(lambda: world.events(intent, "run_ended"))
    cause = (await world.owner.receipt(intent)).cause
    assert (cause.kind, cause.source, cause.reason) == ("cancelled", "system", "its deadline passed")
    assert [(await world.owner.task(intent, task)).state for task in (running, queued)] == ["cancelled"] * 2
    with pytest.raises(rescind.Conflict, match=r"its deadline passed.* against 3"):
        await world.owner.reopen(intent, expected_version=2)
    with pytest.raises(rescind.Invalid, match="a new deadline must be in the future"):
        await world.owner.reopen(intent, expected_version=3, deadline=soon(-60))
    assert (await world.owner.reopen(intent, expected_version=3)).deadline is None


async def test_the_gate_keeps_a_deadline_with_no_reconciler(worlds, own, bank):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    client, charge = await world.connect(), charge_effect(bank.port)
    tried = []

    async def pay_late(deadline):
        async with client.run(intent := await world.intent(deadline=deadline), version=1) as run:
            await until(lambda: datetime.now(UTC) > deadline)
            tried.append(intent)
            await run.perform(charge(intent, 500), key="pay")

    # Longer each time, should the machine be too slow to open the run before the deadline.
    for seconds in (1, 4, 16):
        if not tried:
            with pytest.raises((rescind.Revoked, rescind.Invalid), match="deadline"):
                await pay_late(soon(seconds))
    assert bank.paid(tried[0]) == []


async def test_a_result_that_cannot_be_kept_does_not_run_the_task_again(world, worker):
    intent = await world.intent()
    odd = worker.task(name="odd")(lambda run, large: "x" * 300_000 if large else object())
    await world.serve(worker)
    for large, why in ((True, "256 KiB"), (False, "JSON")):
        with pytest.raises(rescind.NoResult, match=why) as raised:
            await world.owner.result(intent, await world.owner.submit(odd(large), intent, version=1))
        assert (raised.value.task.state, endings(raised.value.task)) == ("succeeded", ["finished"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 11}, "priority"),
        ({"delay": -1}, "delay"),
        ({"delay": float("nan")}, "delay"),
        ({"budget": {"execution": float("inf")}}, "execution budget"),
        ({"budget": {"fun": 1}}, "exploration, execution"),
        ({"budget": 5}, "names its pots"),
        ({"effects": "charge"}, "takes a list"),
        ({"effects": [print]}, "effects or their names"),
        ({"delay": timedelta(seconds=1)}, "number of seconds"),
        ({"task_id": ""}, "task id is empty"),
        ({"prio": 1}, "no option 'prio'"),
    ],
)
async def test_bad_options_are_named_and_nothing_is_queued(world, options, message):
    intent = await world.intent()
    with pytest.raises(rescind.Invalid, match=message):
        await world.owner.submit(TaskCall("t", {}), intent, version=1, **options)
    assert not await world.owner.tasks(intent)


async def test_odd_names_and_large_arguments_travel_whole(world, worker):
    odd = "a.b *> {0}:é/日本"
    intent, echo = await world.intent(id=odd), worker.task(name=odd)(lambda run, text: text)
    await world.serve(worker)
    large = "é" * 30_000
    ids = await world.owner.submit_many([echo(large)] * 40, intent, version=1, task_id=odd, scope=odd)
    assert [(await world.owner.result(intent, id)).value for id in ids] == [large] * 40


async def test_only_an_owner_submits_and_only_a_worker_serves(world, worker):
    intent, client = await world.intent(), await world.connect()
    with pytest.raises(rescind.Forbidden, match="through its run"):
        await client.submit(TaskCall("t", {}), intent, version=1)
    profile = await world.profile("owner")
    with pytest.raises(rescind.Forbidden, match="worker's token"):
        await worker.serve(profile.url, profile.token).__aenter__()


async def test_a_hold_fails_no_task_and_a_held_worker_is_given_none(world, bank):
    intent, charge = await world.intent(), charge_effect(bank.port)
    held, free = rescind.Worker(labels=["old"]), rescind.Worker()
    held.task(name="pay")(lambda run: pytest.fail("a held worker was given a task"))
    pay = free.task(name="pay", attempts=1)(lambda run: run.perform(charge(intent, 500), key="pay", wait=0))
    await world.owner.hold(label="old"), await world.owner.hold(effect="charge")
    task = await world.owner.submit(pay(), intent, version=1)
    await world.serve(held), await world.serve(free)

    await world.task_when(intent, task, lambda found: endings(found)[:2] == ["waited", "waited"])
    await world.owner.release(effect="charge")
    await world.owner.result(intent, task)
    assert bank.paid(intent) == [500]


async def test_a_root_has_started_again_for_every_reader_before_any_reconciler_has_run(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    intent = await world.intent()
    await world.owner.submit(TaskCall("t", {}), intent, version=1, task_id="root")
    await world.owner.supersede(intent, "Other", expected_version=1)
    again = await world.owner.submit(TaskCall("t", {}), intent, version=2, task_id="root")
    [listed] = await world.owner.tasks(intent, version=2, live=True)
    assert (again.version, listed.version, listed.state) == (2, 2, "queued")
    assert not await world.owner.tasks(intent, version=1)
