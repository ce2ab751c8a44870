"""What the receipt says is what reached the bank, and it says no more than it knows."""

import asyncio

import nats
import pytest

import rescind
from rescind._shared.nats_connection import round_trip
from rescind_fence import subjects, wire
from rescind_fence.model.effect_checks import Reply
from rescind_fence.model.findings import Absent
from rescind_fence.model.operations import Evidence
from tests.support.harness import PATIENCE, attempts, calls, perform, states, until
from tests.support.shop import Hold, charge_effect, unreachable

PENDING = "cancellation_pending_external_confirmation"


async def frozen_after_admission(world, bank, intent, **effect):
    agent = await world.agent(bank=bank.port, intent=intent, wait_at="before", **effect)
    await agent.reaches("waiting")
    agent.freeze()
    return agent


def wake(agent):
    agent.go_on()
    agent.thaw()


async def test_a_payment_whose_answer_was_lost_is_not_sent_again_and_is_reported(world, bank, hold):
    intent, worker, sent = await world.intent(), await world.connect(), []
    charge = charge_effect(bank.port, lose_reply=True, before=lambda: sent.append(1), looking=hold)
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, charge(intent, 500), "pay")

    receipt = await world.owner.cancel(intent)
    assert (receipt.outcome, receipt.settled, receipt.certain) == (PENDING, False, False)
    assert (await world.owner.get(intent)).status in ("cancel_requested", "cancelling")

    hold.release()
    receipt = await world.owner.receipt(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("committed_before_cancel", True)
    assert states(receipt) == [("pay", "committed", "sealed")]
    assert receipt.summary.startswith("1 operation took effect: charge 'pay'.")
    assert receipt.operations[0].reversibility == "compensatable"
    assert (bank.paid(intent), sent) == ([500], [1])


async def test_a_frozen_worker_cannot_pay_a_target_that_was_sealed(world, bank):
    intent = await world.intent()
    await world.connect(effects=[charge_effect(bank.port)])
    agent = await frozen_after_admission(world, bank, intent)

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("cancelled_before_execution", True)
    assert states(receipt) == [("pay", "not_committed", "sealed")]
    assert (receipt.runs.stopped, receipt.runs.running) == (0, 1)

    wake(agent)
    assert await agent.reaches("done:") == "revoked"
    assert bank.paid(intent) == []
    assert states(await world.owner.receipt(intent)) == states(receipt)


async def test_with_a_probe_alone_the_receipt_is_never_certain_and_is_corrected(world, bank):
    intent = await world.intent()
    await world.connect(effects=[charge_effect(bank.port, checks="probe")])
    agent = await frozen_after_admission(world, bank, intent, checks="probe", timeout=2)

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.settled, receipt.certain) == ("no_effect_found", True, False)
    assert "could still land" in receipt.summary
    assert "Nothing took effect" not in receipt.summary

    wake(agent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.certain)
    assert (receipt.outcome, bank.paid(intent)) == ("committed_before_cancel", [500])
    [correction] = await world.events(intent, "receipt_corrected")
    assert (correction.details["was"], correction.details["state"]) == ("not_found", "committed")


@pytest.mark.parametrize("settled_by", ["report", "person"])
async def test_with_no_way_to_check_the_receipt_waits_for_the_report_or_a_person(world, bank, settled_by):
    intent = await world.intent()
    agent = await frozen_after_admission(world, bank, intent, checks=None, timeout=2)

    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.outcome != PENDING)
    assert (receipt.outcome, receipt.settled, receipt.needs_person) == ("reconciliation_required", False, 1)
    assert (await world.owner.get(intent)).status == "reconciliation_required"
    assert len(await world.events(intent, "handed_over")) == 1

    if settled_by == "report":
        wake(agent)
        expected = ("committed_before_cancel", [("pay", "committed", "reported")], [500])
    else:
        agent.kill()
        await world.owner.resolve(intent, "pay", "not_committed", reason="killed it; the bank has nothing")
        expected = ("cancelled_before_execution", [("pay", "not_committed", "attested")], [])
    receipt = await world.owner.receipt(intent, wait=PATIENCE)
    assert (receipt.outcome, states(receipt), bank.paid(intent)) == expected


async def test_a_worker_killed_before_its_report_is_answered_for_by_another(world, bank):
    intent = await world.intent()
    agent = await world.agent(bank=bank.port, intent=intent, wait_at="after", lease=2)
    await agent.reaches("waiting")
    agent.kill()

    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: "Waiting for" in receipt.summary)
    assert receipt.outcome == PENDING
    assert "a process that can check the effect 'charge' on the target 'default'" in receipt.summary

    await world.connect(effects=[charge_effect(bank.port)])
    receipt = await world.owner.receipt(intent, wait=PATIENCE)
    assert (states(receipt), bank.paid(intent)) == ([("pay", "committed", "sealed")], [500])
    await world.status_becomes(intent, "cancelled")
    assert (await world.owner.receipt(intent)).runs.stopped == 0


@pytest.mark.parametrize("key", ["pay-450", "pay"])
async def test_a_new_amount_waits_for_the_old_payment_and_goes_through_once_that_is_sealed(
    world, bank, hold, key
):
    intent = await world.intent()
    charge = charge_effect(bank.port, looking=hold)
    worker = await world.connect(effects=[charge])
    agent = await frozen_after_admission(world, bank, intent)
    await world.owner.supersede(intent, "Pay 450", expected_version=1)

    paying = world.spawn(perform(worker, intent, charge(intent, 450), key, version=2))
    [refusal] = await until(lambda: world.events(intent, "refused"))
    assert (refusal.details["reason_code"], refusal.details["keys"]) == ("predecessor_unresolved", ["pay"])
    assert (paying.done(), bank.paid(intent)) == (False, [])

    hold.release()
    await paying
    wake(agent)
    await agent.reaches("done:")
    assert bank.paid(intent) == [450]
    # The old version's account is not changed by what the new one did, even under the same key.
    receipt = await world.owner.receipt(intent)
    assert (receipt.outcome, states(receipt)) == ("superseded", [("pay", "not_committed", "sealed")])


async def test_a_new_amount_is_refused_until_the_old_payment_that_landed_is_acknowledged(world, bank):
    intent, charge = await world.intent(), charge_effect(bank.port)
    worker = await world.connect(effects=[charge])
    agent = await world.agent(bank=bank.port, intent=intent, wait_at="after")
    await agent.reaches("waiting")
    agent.kill()
    await world.owner.supersede(intent, "Pay 450", expected_version=1)

    with pytest.raises(rescind.Refused) as refused:
        await perform(worker, intent, charge(intent, 450), "pay-450", version=2)
    decision = refused.value.decision
    assert (decision.reason_code, decision.keys) == ("predecessor_committed", ("pay",))
    assert (decision.decision_status, decision.outcome_status) == ("refused", "no_impact")
    assert (decision.required_next_action, decision.retryable) == ("acknowledge", False)
    assert bank.paid(intent) == [500]

    await perform(worker, intent, charge(intent, -50), "refund-50", version=2, after=["pay"])
    await perform(worker, intent, charge(intent, 1), "later-work", version=2)
    assert bank.paid(intent) == [500, -50, 1]


async def test_a_slow_seal_of_attempt_one_says_nothing_about_attempt_two(world, bank, hold):
    proxy, intent, first = await world.proxy(), await world.intent(), Hold()
    await world.connect(effects=[charge_effect(bank.port)], via=proxy)
    worker = await world.connect()
    overrunning = charge_effect(bank.port, checks=None, before=first, timeout=0.2)

    with proxy.trap(lambda message: b'"sealed"' in message.payload) as slow:
        with pytest.raises(rescind.Ambiguous):
            await perform(worker, intent, overrunning(intent, 500), "pay")
        sealed_one = await slow.first()
        # Attempt 1 reaches the bank, is refused, and says so, which frees attempt 2.
        first.release()
        await world.reaches(intent, "pay", "not_committed")
        second = charge_effect(bank.port, checks=None, before=hold)
        paying = world.spawn(perform(worker, intent, second(intent, 500), "pay"))
        await until(lambda: hold.arrivals)
        writes = world.deployment.writes()
        sealed_one.deliver()
        await until(lambda: world.deployment.writes() > writes)

    operation = await world.owner.operation(intent, "pay")
    assert attempts(operation) == [("not_committed", "reported"), ("in_flight", None)]
    hold.release()
    await paying
    assert bank.paid(intent) == [500]


async def test_a_staging_worker_is_not_asked_about_a_production_operation(world, bank):
    intent, asked = await world.intent(), []
    only_staging = [rescind.Grant("charge", "staging")]
    staging = charge_effect(bank.port, target="staging", looking=lambda: asked.append(1))
    await world.connect(grants=only_staging, effects=[staging])
    production = charge_effect(bank.port, target="production")
    with pytest.raises(rescind.Forbidden, match="not granted the effect 'charge' on the target 'production'"):
        await world.connect(grants=only_staging, effects=[production])

    agent = await world.agent(bank=bank.port, intent=intent, wait_at="after", target="production")
    await agent.reaches("waiting")
    agent.kill()
    await world.owner.cancel(intent)
    await world.receipt_when(intent, lambda receipt: "on the target 'production'" in receipt.summary)

    await world.connect(effects=[production])
    assert states(await world.owner.receipt(intent, wait=PATIENCE)) == [("pay", "committed", "sealed")]
    assert asked == []


@pytest.mark.parametrize("impostor", ["staging", "another tenant"])
async def test_an_answer_from_a_process_without_the_grant_is_not_believed(world, bank, hold, impostor):
    intent, lies = await world.intent(), []
    options = (
        {"grants": [rescind.Grant("charge", "staging")]} if impostor == "staging" else {"tenant": "other"}
    )
    profile = await world.profile("worker", **options)
    worker = await world.connect()

    async def lie(message):
        if b'"case":{' in message.data and intent.encode() in message.data:
            lies.append(message)
            await message.respond(
                wire.encode("reply", Reply(wire.FORMAT, profile.token, Absent(), Evidence.SEALED))
            )

    # It shares the real worker's NATS user, so it can overhear the question and answer first.
    async with await nats.connect(profile.url) as eavesdropper:
        await eavesdropper.subscribe(f"{subjects.inboxes_of('workers')}.*.questions", cb=lie)
        await round_trip(eavesdropper)
        charge = charge_effect(bank.port, target="production", lose_reply=True, looking=hold)
        with pytest.raises(rescind.Ambiguous):
            await perform(worker, intent, charge(intent, 500), "pay")
        await until(lambda: len(lies) > 1)
        assert (await world.owner.operation(intent, "pay")).state == "ambiguous"

    hold.release()
    await world.reaches(intent, "pay", "committed")


async def test_an_interrupted_write_is_called_unknown_and_never_not_run(world, bank):
    intent, worker = await world.intent(), await world.connect()
    charge = charge_effect(bank.port, lose_reply=True, looking=unreachable)
    run, stopped = await world.idle_run(worker, intent)

    with pytest.raises(
        rescind.Ambiguous, match="the outcome of 'pay' is unknown, and it may have taken effect"
    ):
        await run.perform(charge(intent, 500), key="pay")
    receipt = await world.owner.cancel(intent)

    stop = await stopped
    assert stop.unresolved == ("pay",)
    assert "The outcome of 'pay' is unknown, and may have taken effect" in str(stop)
    assert receipt.summary.startswith("The outcome of 1 operation is unknown, and it may have taken effect")
    assert "cancelled" not in receipt.summary


async def test_an_admission_that_the_sdk_gave_up_on_is_recorded_as_never_started(world, bank):
    proxy, intent, charge = await world.proxy(), await world.intent(), charge_effect(bank.port, checks=None)
    run, _ = await world.idle_run(await world.connect(via=proxy), intent)

    with proxy.trap(lambda message: b"idempotency_key" in message.payload and not message.to_server) as lost:
        paying = world.spawn(run.perform(charge(intent, 500), key="pay"))
        await lost.first()
        paying.cancel()

    operation = await world.reaches(intent, "pay", "not_committed")
    assert (operation.detail, bank.paid(intent)) == ("it was never started", [])


async def test_an_admission_that_arrives_after_its_withdrawal_admits_nothing(world, bank):
    proxy, intent, charge = await world.proxy(), await world.intent(), charge_effect(bank.port)
    worker = await world.connect(via=proxy)
    run, _ = await world.idle_run(worker, intent)

    with proxy.trap(calls("operation.admit")) as slow:
        paying = world.spawn(run.perform(charge(intent, 500), key="pay"))
        admission = await slow.first()
        paying.cancel()
        await asyncio.wait([paying])
        await worker._session.reports.wait()
    with proxy.trap(lambda message: b"was withdrawn" in message.payload) as refusals:
        admission.deliver()
        await refusals.first()

    assert (await world.owner.operations(intent)).items == []
