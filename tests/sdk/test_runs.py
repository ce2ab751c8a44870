import asyncio
import contextlib

import anyio
import pytest

import rescind
from tests.support.harness import answers, calls, news, perform, until
from tests.support.shop import charge_effect


async def test_a_body_that_swallows_its_cancellation_still_ends_in_revoked(world):
    intent, worker = await world.intent(), await world.connect()

    async def stubborn():
        async with worker.run(intent, version=1):
            with contextlib.suppress(asyncio.CancelledError):
                await world.owner.cancel(intent)
                await anyio.sleep_forever()

    with pytest.raises(rescind.Revoked):
        await stubborn()


async def test_a_body_that_finishes_without_hearing_of_the_cancel_is_not_taken_for_a_success(world):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)

    with wire.trap(news), pytest.raises(rescind.Revoked, match="cancelled"):
        async with worker.run(intent, version=1):
            await world.owner.cancel(intent)


async def test_the_bodys_own_errors_and_outer_cancellation_pass_through_unwrapped(world):
    intent, profile = await world.intent(), await world.profile("worker")
    with pytest.raises(ZeroDivisionError):
        async with rescind.connect(profile.url, profile.token) as worker, worker.run(intent, version=1):
            raise ZeroDivisionError

    with anyio.CancelScope() as outer:
        async with rescind.connect(profile.url, profile.token) as worker, worker.run(intent, version=1):
            outer.cancel()
            await anyio.sleep_forever()

    assert outer.cancelled_caught
    assert [event.reason for event in await world.events(intent, "run_ended")] == ["failed", "stopped"]
    with pytest.raises(rescind.Invalid, match="closed"):
        await worker.get(intent)


async def test_a_thread_can_poll_the_token_and_sleep_on_it(world):
    intent = await world.intent()
    run, _ = await world.idle_run(await world.connect(), intent)
    assert (run.token.revoked, run.token.kind, run.token.reason, run.intent.objective) == (
        False,
        None,
        None,
        "Pay 500",
    )
    sleeping = world.spawn(asyncio.to_thread(run.token.sleep, 3600))

    await world.owner.supersede(intent, "Pay 450", expected_version=1, reason="typo")

    with pytest.raises(rescind.Revoked):
        await sleeping
    assert (run.token.kind, run.token.actor, run.token.reason) == ("superseded", "ana", "typo")


async def test_an_event_that_overtakes_the_answer_to_an_open_is_not_missed(world):
    wire, intent = await world.proxy(), await world.intent()
    worker, bystander = await world.connect(via=wire), await world.connect(via=wire)
    _, heard = await world.idle_run(bystander, intent)

    with wire.trap(answers('"authority"')) as slow:
        opening = world.spawn(worker.run(intent, version=1).__aenter__())
        opened = await slow.first()
        await world.owner.cancel(intent)
        await heard
        await worker.get(intent)
        opened.deliver()

    with pytest.raises(rescind.Revoked):
        await opening
    await world.status_becomes(intent, "cancelled")


async def test_one_heartbeat_serves_all_of_a_processs_runs(world):
    wire = await world.proxy()
    worker = await world.connect(via=wire)
    intents = [await world.intent() for _ in range(40)]
    leases = {(await world.idle_run(worker, intent))[0]._state.lease.id for intent in intents * 2}

    with wire.trap(calls("heartbeat")) as beats:
        await until(lambda: any(all(id.encode() in m.payload for id in leases) for m in beats.caught))


async def test_a_heartbeat_catches_up_on_more_revocations_than_one_answer_carries(world):
    wire, intent = await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(via=wire), intent, scope="mine")

    with wire.severed():
        for number in range(230):
            await world.owner.pause(intent, scope=f"other-{number}")
        await world.owner.cancel(intent, scope="mine")

    assert ((await stopped).kind, run.revoked_scopes) == ("cancelled", {})


async def test_a_token_fires_by_itself_when_the_lease_cannot_be_renewed_and_the_work_can_start_again(
    world, bank
):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire, lease=2)
    run, stopped = await world.idle_run(worker, intent)

    with wire.severed():
        assert ((await stopped).kind, run.token.via) == ("lease_lost", "timer")
        [ended] = await until(lambda: world.events(intent, "run_ended"))
    assert ended.reason == "lease_lost"

    await perform(worker, intent, charge_effect(bank.port)(intent, 500), "pay")
    assert bank.paid(intent) == [500]


async def test_a_blocked_event_loop_cannot_hide_an_expired_lease_from_the_token(world):
    wire = await world.proxy()
    run, _ = await world.idle_run(await world.connect(via=wire, lease=2), await world.intent())
    with wire.severed(), pytest.raises(rescind.Revoked):
        run.token.sleep(3600)
    assert (run.token.kind, run.token.via) == ("lease_lost", "timer")


@pytest.mark.parametrize("told_by", ["gate", "heartbeat"])
async def test_a_lease_that_expired_in_the_store_is_never_revived(world, bank, told_by):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)
    run, stopped = await world.idle_run(worker, intent)
    [lease] = world.deployment.db.keys(f"*:lease:*:{run._state.authority.session}")

    with wire.trap(calls("heartbeat") if told_by == "gate" else lambda _: False):
        world.deployment.db.pexpireat(lease, 1)
        newer, _ = await world.idle_run(worker, intent)
        if told_by == "gate":
            with pytest.raises(rescind.Revoked):
                await run.perform(charge_effect(bank.port)(intent, 500), key="pay")
        assert ((await stopped).kind, run.token.via) == ("lease_lost", told_by)

    await newer.perform(charge_effect(bank.port)(intent, 450), key="pay")
    assert bank.paid(intent) == [450]


async def test_a_run_that_will_not_stop_shows_as_blocked_until_it_does(world):
    intent, worker = await world.intent(), await world.connect(stop_window=0.2)
    working, give_in = asyncio.Event(), asyncio.Event()

    async def stubborn():
        async with worker.run(intent, version=1):
            with anyio.CancelScope(shield=True):
                working.set()
                await give_in.wait()

    world.spawn(stubborn())
    world.callback(give_in.set)
    await working.wait()
    await world.owner.cancel(intent)

    receipt = await world.receipt_when(intent, lambda receipt: receipt.outcome == "cancellation_blocked")
    assert "0 of 1 run stopped, 1 told but still going" in receipt.summary
    await world.status_becomes(intent, "cancelling")
    give_in.set()
    await world.status_becomes(intent, "cancelled")
    assert (await world.owner.receipt(intent)).outcome == "cancelled_before_execution"


async def test_a_run_whose_opener_gave_up_does_not_linger(world):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)
    await world.idle_run(worker, intent, scope="keeps-the-lease-alive")

    with wire.trap(answers('"authority"')) as lost:
        opening = world.spawn(worker.run(intent, version=1).__aenter__())
        await lost.first()
        opening.cancel()

    assert [event.scope for event in await until(lambda: world.events(intent, "run_ended"))] == [""]


async def test_a_run_cannot_be_used_after_its_block(world, bank):
    intent, worker = await world.intent(), await world.connect()
    async with worker.run(intent, version=1) as run:
        await run.check()
    with pytest.raises(rescind.Invalid, match="has ended"):
        await run.perform(charge_effect(bank.port)(intent, 500), key="pay")
