"""Clean-up that was registered beforehand."""

import asyncio

import pytest
from msgspec.structs import replace

import rescind
from rescind import TaskCall
from rescind_fence.model.operations import Admit
from rescind_fence.model.runs import Mandate
from tests.support.harness import forever, until
from tests.support.shop import charge_effect
from tests.support.task_worker import notes


@pytest.fixture
def unlock():
    @rescind.effect
    async def unlock(op, name: str) -> None:
        unlock.done.append(name)
        if unlock.errors:
            raise unlock.errors.pop()

    unlock.done, unlock.errors = [], []
    return unlock


async def cleaned(world, intent, count=1):
    async def ended():
        found = await world.events(intent, "cleanup_ended")
        return [event.reason for event in found] if len(found) >= count else None

    return await until(ended)


async def test_it_runs_latest_first_as_recorded_operations_though_the_worker_has_died(world, tmp_path):
    intent, doomed = await world.intent(), await world.crew(lease=1)
    await world.owner.submit(TaskCall("locks", {"folder": str(tmp_path)}), intent, version=1)
    await until(lambda: notes(tmp_path, "waiting"))
    doomed.kill()
    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda r: r.runs.lost)
    assert "Clean-up: 2 still to do" in receipt.summary
    assert (await world.owner.get(intent)).status != "cancelled"

    await world.crew()
    await world.status_becomes(intent, "cancelled")
    assert notes(tmp_path, "unlocked") == ["inner", "outer"]
    assert [(op.effect, op.state) for op in await world.owner.operations(intent)] == [
        ("unlock", "committed")
    ] * 2
    receipt = await world.owner.receipt(intent)
    assert (receipt.outcome, receipt.operations, receipt.cleanups.done) == (
        "cancelled_before_execution",
        [],
        2,
    )


@pytest.mark.parametrize(
    "ending", ["success", "failure", "cancel", "group cancel", "completion", "supersede"]
)
async def test_it_runs_once_after_any_ending_and_not_between_attempts(world, worker, unlock, ending):
    intent, ready = await world.intent(groups=["g"], budget={"execution": 1}), asyncio.Event()

    @worker.task(backoff=0)
    async def work(run):
        if run.version == 2:
            return unlock.done
        await run.register_cleanup(unlock("db"))
        if len(run.task.attempts) == 1:
            raise ConnectionError
        assert not unlock.done
        if ending != "supersede":
            await run.spend(1)
        ready.set()
        if ending == "failure":
            raise ValueError
        return None if ending == "success" else await forever()

    await world.serve(worker)
    task = await world.owner.submit(work(), intent, version=1)
    await ready.wait()
    if ending == "supersede":
        await world.owner.supersede(intent, "Other", expected_version=1)
        assert (await world.owner.result(intent, task)).value == ["db"]
    elif stop := {"cancel": world.owner.cancel, "completion": world.owner.complete}.get(ending):
        await stop(intent)
    elif ending == "group cancel":
        await world.owner.cancel_group("g")
    assert (await cleaned(world, intent), unlock.done) == (["done"], ["db"])


async def test_it_waits_until_the_owners_operations_have_been_looked_into(world, bank, hold, unlock):
    client, charge = await world.connect(), charge_effect(bank.port, lose_reply=True, looking=hold)
    intent, other = await world.intent(), await world.intent()
    async with client.run(intent, version=1) as run:
        await run.register_cleanup(unlock("held back"))
        with pytest.raises(rescind.Ambiguous):
            await run.perform(charge(intent, 500), key="pay")
    async with client.run(other, version=1) as run:
        await run.register_cleanup(unlock("free"))

    await cleaned(world, other)
    assert unlock.done == ["free"]
    hold.release()
    await cleaned(world, intent)
    assert unlock.done == ["free", "held back"]


@pytest.mark.parametrize(
    ("errors", "tries", "outcome"),
    [
        ([rescind.NotCommitted()] * 2, 3, "done"),
        ([rescind.NotCommitted()] * 9, 5, "failed"),
        ([OSError()], 1, "failed"),
    ],
)
async def test_it_is_tried_again_only_when_it_certainly_failed(world, unlock, errors, tries, outcome):
    intent, unlock.errors = await world.intent(), list(errors)
    run, _ = await world.idle_run(await world.connect(), intent)
    await run.register_cleanup(unlock("db"))
    await world.owner.cancel(intent)
    assert (await cleaned(world, intent), len(unlock.done)) == ([outcome], tries)
    assert ("1 failed, for a person" in (await world.owner.receipt(intent)).summary) == (outcome == "failed")


async def test_it_is_no_way_round_the_fence(world, bank, unlock):
    intent, client, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    run, stopped = await world.idle_run(client, intent)
    await run.register_cleanup(unlock("db"))
    await world.owner.hold(effect="unlock")
    await world.owner.cancel(intent)
    await stopped
    with pytest.raises(rescind.Revoked):
        await run.register_cleanup(charge(intent, 500))

    [refused, *_] = await until(lambda: world.events(intent, "refused"))
    assert refused.details["reason_code"] == "held"
    claimed = replace(run._state.authority, groups=(), mandate=Mandate(cleanup=True))
    for key in (refused.details["key"], "another"):
        for effect, arguments in ((charge, {"order": intent, "cents": 500}), (unlock, {"name": "other"})):
            admission = await client._call(Admit(claimed, "", key, effect._spec, arguments))
            assert admission.refusal.reason_code == "not_delegated"

    await world.owner.release(effect="unlock")
    assert (await cleaned(world, intent), unlock.done) == (["done"], ["db"])


async def test_a_lock_is_not_released_under_a_task_that_is_still_going(world, hold, unlock):
    intent, other, worker = await world.intent(), await world.intent(), rescind.Worker(stop_window=0)

    @worker.task
    def deaf(run):
        run.register_cleanup(unlock(run.intent.id))
        if run.intent.id == intent:
            hold()

    await world.serve(worker)
    task = await world.owner.submit(deaf(), intent, version=1)
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)
    await world.task_when(intent, task, "cancellation_blocked")
    await world.owner.submit(deaf(), other, version=1)
    await cleaned(world, other)
    assert unlock.done == [other]
    hold.release()
    await cleaned(world, intent)


async def test_it_waits_for_what_its_owner_has_under_way_at_a_target(world, unlock):
    intent, other, client, finding = (
        await world.intent(),
        await world.intent(),
        await world.connect(),
        [rescind.Pending()],
    )
    roll_out = rescind.effect(name="roll out")(lambda op: rescind.Pending())
    roll_out.probe(lambda op: finding[-1])
    for id in (intent, other):
        async with client.run(id, version=1) as run:
            await run.register_cleanup(unlock(id))
            if id == intent:
                await run.perform(roll_out(), key="deploy")
    await cleaned(world, other)
    assert unlock.done == [other]
    finding.append(rescind.Committed())
    await cleaned(world, intent)
