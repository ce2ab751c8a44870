"""Once a stop has returned, nothing is admitted under the old authority, whatever the network does."""

import asyncio

import anyio
import pytest

import rescind
from rescind_controlplane.devtools.local.proxy import events
from tests.support.harness import PATIENCE, answers, calls, news, perform, states, until
from tests.support.shop import charge_effect


@pytest.mark.parametrize("swept", [False, True])
async def test_with_the_event_dropped_the_gate_refuses(world, bank, swept):
    wire, intent, charge = await world.proxy(), await world.intent(), charge_effect(bank.port)
    worker = await world.connect(via=wire)
    run, _ = await world.idle_run(worker, intent)

    with wire.trap(news):
        await world.owner.cancel(intent, reason="ordered by mistake")
        if swept:
            # Until then the gate reads before it decides. Afterwards its guards alone must refuse.
            await until(lambda: world.events(intent, "reconciliation_finished"))
        assert not run.token.revoked
        with pytest.raises(rescind.Revoked) as stop:
            await run.perform(charge(intent, 500), key="pay")

    assert (stop.value.kind, stop.value.actor, stop.value.reason) == (
        "cancelled",
        "ana",
        "ordered by mistake",
    )
    assert run.token.via == "gate"
    assert bank.paid(intent) == []
    [refusal] = await world.events(intent, "refused")
    assert refusal.details["reason_code"] == "intent_cancelled"


async def test_with_the_event_dropped_the_next_heartbeat_fires_the_token(world):
    wire, intent = await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(via=wire), intent)

    with wire.trap(events) as dropped:
        await world.owner.cancel(intent, reason="ordered by mistake")
        with wire.trap(answers('"missed":[[')) as pulses:
            first_to_carry_it = await pulses.first()
            assert not run.token.revoked
            first_to_carry_it.deliver()
            await until(lambda: run.token.revoked)

    stop = await stopped
    assert dropped.caught
    assert (stop.kind, stop.actor, stop.reason, run.token.via) == (
        "cancelled",
        "ana",
        "ordered by mistake",
        "heartbeat",
    )
    [learned] = await until(lambda: world.events(intent, "run_learned"))
    assert (learned.details["via"], learned.details["revocation"]) == ("heartbeat", 2)


async def test_late_repeated_and_reordered_events_stop_old_work_and_never_new(world, bank):
    wire, intent, charge = await world.proxy(), await world.intent(), charge_effect(bank.port)
    worker = await world.connect(via=wire)
    old, _ = await world.idle_run(worker, intent)
    unaware, stopped = await world.idle_run(worker, intent)

    with wire.trap(news) as delayed:
        await world.owner.supersede(intent, "Pay 450", expected_version=1)
        await world.owner.cancel(intent)
        await world.owner.reopen(intent, expected_version=3)
        with pytest.raises(rescind.Revoked):
            await old.perform(charge(intent, 500), key="old")
        new, _ = await world.idle_run(worker, intent, version=4)

        await until(lambda: any(b'"reopened"' in message.payload for message in delayed.caught))
        for message in 2 * [message for message in reversed(delayed.caught) if events(message)]:
            message.deliver()
        await stopped

    assert unaware.token.via == "event"
    await new.perform(charge(intent, 450), key="new")
    assert not new.token.revoked
    assert bank.paid(intent) == [450]


async def test_of_two_changes_to_one_version_one_wins_and_the_other_is_told(world):
    intent, ben = await world.intent(), await world.connect("owner", actor="ben")
    for version in range(1, 21):
        changes = (
            c.supersede(intent, c.principal.actor, expected_version=version) for c in (world.owner, ben)
        )
        results = await asyncio.gather(*changes, return_exceptions=True)

        [winner] = [result for result in results if isinstance(result, rescind.Intent)]
        [conflict] = [result for result in results if isinstance(result, rescind.Conflict)]
        assert conflict.current_version == winner.version == version + 1
        assert f"{winner.actor!r} made version {version + 1}" in str(conflict)
        assert (await ben.get(intent)).objective == winner.actor


async def test_an_admission_resent_after_the_cancel_never_starts_its_effect(world, bank):
    wire, intent, charge = await world.proxy(), await world.intent(), charge_effect(bank.port, checks=None)
    run, _ = await world.idle_run(await world.connect(via=wire), intent)

    with wire.trap(news):
        with wire.trap(answers("idempotency_key")) as lost:
            paying = world.spawn(run.perform(charge(intent, 500), key="pay"))
            await lost.first()
            assert (await world.owner.cancel(intent)).outcome == "cancellation_pending_external_confirmation"
        with pytest.raises(rescind.Revoked):
            await paying

    receipt = await world.owner.receipt(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("cancelled_before_execution", True)
    assert states(receipt) == [("pay", "not_committed", "reported")]
    assert [event.details["resent"] for event in await world.events(intent, "refused")] == [True]
    assert bank.paid(intent) == []


async def test_a_resume_that_was_held_up_does_not_lift_a_later_pause(world):
    wire, intent = await world.proxy(), await world.intent()
    held_up = await world.connect("owner", via=wire)
    await world.owner.pause(intent)

    with wire.trap(calls("intent.resume")) as buffer:
        resuming = world.spawn(held_up.resume(intent))
        await until(lambda: len(buffer.caught) > 1)
        await world.owner.pause(intent, reason="still not safe")
    buffer.caught[0].deliver()

    with pytest.raises(rescind.Conflict, match=r"stays paused.*still not safe"):
        await resuming
    assert (await world.owner.get(intent)).status == "paused"


async def test_a_request_that_sat_past_its_deadline_does_nothing(world):
    wire, intent = await world.proxy(), await world.intent()
    await world.owner.pause(intent)
    held_up = await world.connect("owner", via=wire, timeout=2)

    with wire.trap(calls("intent.resume")) as buffer, pytest.raises(rescind.Unavailable):
        await held_up.resume(intent)
    with wire.trap(answers("deadline had passed")) as refusals:
        buffer.caught[0].deliver()
        await refusals.first()

    assert (await world.owner.get(intent)).status == "paused"


async def test_cancelling_a_scope_stops_what_is_beneath_it_and_nothing_beside_it(world, bank):
    intent, worker, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    runs = {scope: await world.idle_run(worker, intent, scope=scope) for scope in ("", "a", "a/b", "ab", "c")}

    await world.owner.cancel(intent, scope="a")

    assert [(await runs[scope][1]).kind for scope in ("a", "a/b")] == ["cancelled", "cancelled"]
    for cents, scope in enumerate(("", "ab", "c"), 1):
        run = runs[scope][0]
        await run.perform(charge(intent, cents), key=f"pay-{cents}")
        assert (run.version, run.token.revoked) == (1, False)

    above = runs[""][0]
    await until(lambda: "a" in above.revoked_scopes)
    with pytest.raises(rescind.Refused) as refused:
        await above.within("a/b").perform(charge(intent, 500), key="pay")
    assert refused.value.decision.reason_code == "intent_cancelled"
    assert not above.token.revoked
    assert bank.paid(intent) == [1, 2, 3]
    assert (await world.owner.get(intent)).status == "active"
    receipt = await world.receipt_when(intent, lambda receipt: receipt.runs.stopped == 2)
    assert (receipt.runs.total, receipt.operations) == (2, [])


async def test_work_whose_stop_arrived_first_never_starts(world):
    intent, worker = await world.intent(), await world.connect()
    await world.owner.cancel(intent)

    with pytest.raises(rescind.Revoked):
        async with worker.run(intent, version=1):
            pytest.fail("the body ran")


async def test_an_id_not_yet_created_is_not_found_unless_a_fence_is_left_for_it(world):
    with pytest.raises(rescind.NotFound):
        await world.owner.cancel("order-9")

    receipt = await world.owner.cancel("order-9", leave_fence=True)

    assert receipt.outcome == "cancelled_before_execution"
    with pytest.raises(rescind.Conflict, match="was cancelled"):
        await world.owner.create("Pay", id="order-9")
    with pytest.raises(rescind.Revoked):
        await (await world.connect()).run("order-9", version=1).__aenter__()
    with pytest.raises(rescind.Conflict, match="needs an objective"):
        await world.owner.reopen("order-9", expected_version=1)
    assert (await world.owner.reopen("order-9", "Pay after all", expected_version=1)).status == "active"


async def test_parallel_tools_all_stop_and_the_one_in_mid_effect_is_recorded(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    charge, stopped = charge_effect(bank.port, checks=None, before=hold), []

    async def tool(run, name):
        try:
            if name == "pay":
                await run.perform(charge(intent, 500), key="pay")
            await anyio.sleep_forever()
        finally:
            stopped.append(name)

    async def agent():
        async with worker.run(intent, version=1) as run, anyio.create_task_group() as tools:
            for name in ("search", "pay", "draft"):
                tools.start_soon(tool, run, name)

    working = world.spawn(agent())
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)
    await until(lambda: len(stopped) == 2)
    assert "pay" not in stopped
    hold.release()

    with pytest.raises(rescind.Revoked) as stop:
        await working
    assert (stopped[-1], stop.value.unresolved) == ("pay", ())
    assert states(await world.owner.receipt(intent)) == [("pay", "committed", "reported")]
    assert bank.paid(intent) == [500]


async def test_a_cancel_reaches_the_run_whichever_of_twenty_replicas_has_it(world):
    wire, intent = await world.proxy(), await world.intent()
    replicas = [await world.connect(via=wire) for _ in range(20)]
    # All of them listen for this intent, so an event that was load-balanced would miss most.
    runs = [await world.idle_run(replica, intent, scope=f"part-{n}") for n, replica in enumerate(replicas)]

    with wire.trap(answers('"missed":[[')):
        await world.owner.cancel(intent, scope="part-13")
        await runs[13][1]
        assert [n for n, (run, _) in enumerate(runs) if run.token.revoked] == [13]
        await world.owner.cancel(intent)
        await asyncio.gather(*(stopped for _, stopped in runs))

    assert {run.token.via for run, _ in runs} == {"event"}


async def test_if_the_control_plane_dies_after_the_write_the_relay_publishes_and_a_resend_is_answered(
    own, worlds
):
    direct = own.start_plane("--role", "gate")
    world = await worlds(own)
    its_wire, workers_wire, intent = await world.proxy(), await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(via=workers_wire), intent)
    doomed = await asyncio.to_thread(own.start_plane, "--role", "gate", nats_port=its_wire.port)
    direct.stop()

    with (
        workers_wire.trap(answers('"missed":[[')),
        its_wire.trap(lambda message: message.to_server) as unsent,
    ):
        changing = world.spawn(world.owner.supersede(intent, "Pay 450", expected_version=1))
        await until(lambda: any(map(events, unsent.caught)))
        doomed.kill()
        assert not run.token.revoked
        await asyncio.to_thread(own.start_plane)
        assert (await stopped).kind == "superseded"

    assert run.token.via == "event"
    assert (await changing).version == 2
    assert len(await world.events(intent, "superseded")) == 1


async def test_no_admission_follows_a_cancel_however_they_race(world):
    worker, started = await world.connect(), []

    @rescind.effect
    async def step(op):
        started.append((op.intent, op.key))

    async def work(intent, name):
        with pytest.raises(rescind.Revoked):  # noqa: PT012
            async with worker.run(intent, version=1) as run:
                for number in range(10_000):
                    await run.perform(step(), key=f"{name}-{number}")

    for _ in range(5):
        intent, before = await world.intent(), len(started)
        working = asyncio.gather(*(work(intent, name) for name in range(16)))
        await until(lambda before=before: len(started) > before + 20)
        receipt = await world.owner.cancel(intent, wait=PATIENCE)
        await working

        kinds = [event.kind for event in await world.owner.history(intent)]
        assert "admitted" not in kinds[kinds.index("cancel_requested") :]
        assert receipt.certain
        assert receipt.counts["committed"] == len(started) - before


async def test_a_run_cannot_pass_old_work_off_as_new(world, bank):
    intent, worker = await world.intent(), await world.connect()
    await world.owner.supersede(intent, "Pay 450", expected_version=1, reason="keep it small")

    with pytest.raises(rescind.Revoked, match=r"superseded.*'ana'.*keep it small.*Plan again"):
        await perform(worker, intent, charge_effect(bank.port)(intent, 500), "pay")
    with pytest.raises(rescind.Conflict, match="no version 3"):
        await perform(worker, intent, charge_effect(bank.port)(intent, 500), "pay", version=3)
    assert bank.paid(intent) == []
