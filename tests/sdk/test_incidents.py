import contextlib
import datetime

import pytest

import rescind
from tests.support.harness import answers, perform
from tests.support.shop import charge_effect


async def test_a_held_effect_waits_while_other_work_goes_on_and_goes_ahead_when_released(world, bank):
    intent, refund = await world.intent(), charge_effect(bank.port, name="refund")
    run, _ = await world.idle_run(await world.connect(), intent)
    earlier = await run.perform(refund(intent, -1), key="earlier")
    await world.owner.hold(effect="refund", reason="no refunds for now")
    # A group or a label of the same name is another thing.
    await world.owner.pause_group("charge")
    await world.owner.hold(label="charge")

    with pytest.raises(rescind.Refused, match=r"held: the effect 'refund'.*no refunds for now") as refused:
        await run.perform(refund(intent, -500), key="refund", wait=0)
    assert refused.value.decision.retryable
    refunding = world.spawn(run.perform(refund(intent, -500), key="refund"))
    await run.perform(charge_effect(bank.port)(intent, 20), key="charge")
    assert await run.perform(refund(intent, -1), key="earlier") == earlier
    assert (bank.paid(intent), run.token.revoked) == ([-1, 20], False)

    await world.owner.release(effect="refund")
    await refunding
    assert bank.paid(intent) == [-1, 20, -500]


async def test_a_held_label_keeps_out_the_workers_that_have_it_and_no_others(world, bank):
    intent, charge = await world.intent(), charge_effect(bank.port)
    canary, stable = await world.connect(labels=["eu", "canary"]), await world.connect(labels=["eu"])
    await world.owner.hold(label="canary")

    with pytest.raises(rescind.Refused, match="the label 'canary'"):
        await perform(canary, intent, charge(intent, 1), "pay", wait=0)
    await perform(stable, intent, charge(intent, 2), "pay")
    assert bank.paid(intent) == [2]
    assert [str(fence.selector) for fence in await world.owner.holds()] == ["the label 'canary'"]


async def test_operations_are_found_across_intents_by_effect_state_and_time(world):
    owner, worker = world.owner, await world.connect()

    def act(op, number):
        if number % 3 == 0:
            raise rescind.NotCommitted

    for number in range(30):
        effect = rescind.effect(name="refund" if number % 2 else "charge")(act)
        with contextlib.suppress(rescind.NotCommitted):
            await perform(worker, await world.intent(id=f"{number}"), effect(number), "k")

    async def found(**filters):
        operations, cursor = [], None
        while True:
            page = await owner.search_operations(limit=4, cursor=cursor, **filters)
            operations += page
            if (cursor := page.cursor) is None:
                return operations

    async def numbers(**filters):
        return sorted(int(op.intent) for op in await found(**filters))

    everything = await found()
    assert sorted(int(op.intent) for op in everything) == list(range(30))
    assert [op.admitted_at for op in everything] == sorted(
        (op.admitted_at for op in everything), reverse=True
    )
    assert await numbers(effect="refund", state="not_committed") == [3, 9, 15, 21, 27]
    assert await numbers(state="in_flight") == []
    since, until_ = everything[20].admitted_at, everything[5].admitted_at
    expected = sorted(int(op.intent) for op in everything if since <= op.admitted_at < until_)
    assert await numbers(since=since, until=until_) == expected
    with pytest.raises(rescind.Invalid, match="time zone"):
        await owner.search_operations(since=datetime.datetime(2030, 1, 1))  # noqa: DTZ001


async def test_an_admission_resent_after_a_hold_does_not_start_its_effect(world, bank):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)
    with wire.trap(answers("idempotency_key")) as lost:
        paying = world.spawn(perform(worker, intent, charge_effect(bank.port)(intent, 500), "pay", wait=0))
        await lost.first()
        await world.owner.hold(effect="charge")

    with pytest.raises(rescind.Refused, match="held"):
        await paying
    await world.reaches(intent, "pay", "not_committed")
    assert bank.paid(intent) == []
