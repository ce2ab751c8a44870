"""Admissions, reports and findings that arrive after the world has moved on."""

import asyncio

import pytest

import rescind
from rescind_fence import subjects
from rescind_fence.model import runs
from tests.support.harness import PATIENCE, answers, calls, perform, states, until
from tests.support.shop import charge_effect


async def test_an_effect_is_not_started_on_an_admission_that_has_lapsed(world):
    wire, intent, paid = await world.proxy(), await world.intent(), []
    pay = rescind.effect(name="pay", timeout=0.5, trust_probe=True)(lambda op: paid.append(op.attempt))
    pay.probe(lambda op: rescind.Committed() if paid else rescind.Absent())
    run, _ = await world.idle_run(await world.connect(via=wire), intent)
    other = await world.connect(effects=[pay])

    with wire.trap(lambda message: message.subject.startswith(subjects.INBOXES)) as stalled:
        paying = world.spawn(run.perform(pay(), key="pay"))
        await world.reaches(intent, "pay", "not_found")
        await perform(other, intent, pay(), "pay")
        for message in stalled.caught:
            message.deliver()

    await paying
    assert paid == [2]


async def test_an_effect_is_not_started_once_its_run_has_ended(world, bank):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)
    with wire.trap(answers("idempotency_key")) as slow:
        async with worker.run(intent, version=1) as run:
            stray = world.spawn(run.perform(charge_effect(bank.port)(intent, 500), key="pay"))
            admission = await slow.first()
        admission.deliver()

    await asyncio.wait([stray])
    await world.reaches(intent, "pay", "not_committed")
    assert bank.paid(intent) == []


async def test_a_failed_retry_is_ambiguous_while_the_first_attempt_could_still_land(world, hold):
    intent = await world.intent()

    @rescind.effect(timeout=0.2, idempotent=True)
    def pay(op):
        if hold.arrivals:
            raise rescind.NotCommitted("connection refused")
        hold()

    pay.probe(lambda op: rescind.Absent())
    run, stopped = await world.idle_run(await world.connect(), intent)
    for cause in ("did not finish", "an earlier one may have landed"):
        with pytest.raises(rescind.Ambiguous, match=cause):
            await run.perform(pay(), key="pay")

    await world.owner.cancel(intent)
    assert (await stopped).unresolved == ("pay",)


async def test_a_retry_of_what_was_not_found_is_still_stopped_by_what_it_replaces(world, bank):
    intent, worker = await world.intent(), await world.connect()
    card = rescind.effect(name="card", timeout=0.1, idempotent=True)(lambda op: 1 / 0)
    card.probe(lambda op: rescind.Absent())
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, card(), "card")
    await world.reaches(intent, "card", "not_found")
    await perform(worker, intent, charge_effect(bank.port)(intent, 500), "transfer")

    with pytest.raises(rescind.Refused, match="predecessor_committed"):
        await perform(worker, intent, card(), "card", replaces=["transfer"])


async def test_a_key_that_committed_twice_on_a_persons_word_is_put_before_a_person(world, bank, hold):
    intent, worker, charge = (
        await world.intent(),
        await world.connect(),
        charge_effect(bank.port, checks=None),
    )
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker,
            intent,
            charge_effect(bank.port, checks=None, timeout=0.2, before=hold)(intent, 500),
            "pay",
        )
    await world.owner.resolve(intent, "pay", "not_committed", reason="not at the bank")
    second = await perform(worker, intent, charge(intent, 450), "pay")
    hold.release()
    await until(lambda: world.events(intent, "receipt_corrected"))

    assert await perform(worker, intent, charge(intent, 450), "pay") == second
    receipt = await world.owner.cancel(intent)
    assert (receipt.outcome, receipt.certain, bank.paid(intent)) == (
        "reconciliation_required",
        False,
        [450, 500],
    )
    assert "attempts 1 and 2 each committed" in receipt.summary
    await world.owner.resolve(intent, "pay", "committed", reason="refunded the 500")
    assert (await world.owner.receipt(intent)).settled


async def test_the_effects_own_result_replaces_what_a_probe_knew_of_it(world, hold):
    intent, worker = await world.intent(), await world.connect()
    pay = rescind.effect(name="pay")(lambda op: hold() or "payment-1")
    pay.probe(lambda op: rescind.Committed())
    old = world.spawn(perform(worker, intent, pay(), "pay"))
    await until(lambda: hold.arrivals)
    await world.owner.supersede(intent, "Again", expected_version=1)
    await world.reaches(intent, "pay", "committed")
    hold.release()
    await asyncio.wait([old])

    assert await perform(worker, intent, pay(), "pay", version=2) == "payment-1"


async def test_a_cancel_ends_the_longer_grace_that_a_pause_gave(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    world.spawn(perform(worker, intent, charge_effect(bank.port, before=hold)(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    await world.owner.pause(intent)
    await world.receipt_when(intent, lambda receipt: receipt.operations[0].open_when_revoked)
    # Put the pause's look out of reach, so that a seal can only be the cancel's doing.
    db = world.deployment.db
    [(queue, job)] = [
        (q, job) for q in db.keys("*:inquiries:*") for job in db.zrange(q, 0, -1) if intent in job
    ]
    db.zincrby(queue, 3_600_000, job)

    assert states(await world.owner.cancel(intent, wait=PATIENCE)) == [("pay", "not_committed", "sealed")]


async def test_an_abort_is_tried_until_it_works_even_with_no_probe_and_after_a_pause(world):
    intent, tries = await world.intent(), []
    deploy = rescind.effect(name="deploy")(lambda op: rescind.Pending("r-1"))

    @deploy.abort
    def halt(op):
        tries.append(op.handle)
        if len(tries) < 3:
            raise ConnectionError

    await perform(await world.connect(), intent, deploy(), "deploy")
    await world.owner.pause(intent)
    await world.owner.cancel(intent)

    receipt = await world.receipt_when(intent, lambda receipt: receipt.needs_person)
    assert tries[:3] == ["r-1"] * 3
    assert "it was aborted" in receipt.operations[0].detail


async def test_a_run_that_heard_only_of_a_scope_beneath_it_is_not_taken_to_know_of_its_own_end(world):
    wire, intent = await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(via=wire), intent)

    with wire.trap(lambda message: b'"superseded"' in message.payload):
        await world.owner.supersede(intent, "Other", expected_version=1)
        await world.owner.cancel(intent, scope="docs")
        await until(lambda: world.events(intent, "run_learned"))
        assert not run.token.revoked

    await stopped
    await until(lambda: world.events(intent, "run_ended"))
    learned = await world.events(intent, "run_learned", "run_blocked")
    assert [event.details.get("revocation") for event in learned] == [3, 2]


@pytest.mark.parametrize("ending", [runs.Ending.STOPPED, runs.Ending.ABANDONED])
@pytest.mark.parametrize("ends_after", [0, 1, 2])
async def test_a_run_learns_of_its_stop_once_in_whatever_order_it_says_so(world, ending, ends_after):
    agent, intent = await world.connect(), await world.intent()
    opened = await agent._call(runs.OpenRun(intent, version=1, scope="", session="a" * 24, lease_seconds=600))
    await world.owner.cancel(intent)
    name, learned = runs.RunName(intent, opened.authority.run), runs.Learned(2, runs.Channel.EVENT, 1)
    # The loop and the standby thread may each acknowledge, and neither waits for the ending.
    said = [runs.RunNews(name, learned, window_seconds=600)] * 2
    said.insert(ends_after, runs.RunNews(name, learned, run_outcome=runs.RunOutcome(ending)))

    for news in said:
        await agent._call(runs.TellRuns([news]))

    told = await world.events(intent, "run_learned", "run_ended")
    assert [event.kind for event in told] == ["run_learned", "run_ended"]


async def test_a_resume_from_a_client_unsure_of_the_time_does_not_lift_a_later_pause(world):
    wire, intent = await world.proxy(), await world.intent()
    profile = await world.profile("owner", via=wire)
    await world.owner.pause(intent)
    # Its one reading of the store's clock takes seconds, and is that uncertain.
    with wire.trap(calls("hello")) as lost:
        connecting = world.spawn(
            world.enter_async_context(rescind.connect(profile.url, profile.token, timeout=30))
        )
        await until(lambda: len(lost.caught) > 1)
    unsure = await connecting

    with wire.trap(calls("intent.resume")) as buffer:
        resuming = world.spawn(unsure.resume(intent))
        await until(lambda: len(buffer.caught) > 1)
        await world.owner.pause(intent)
    buffer.caught[0].deliver()

    with pytest.raises(rescind.Conflict, match="stays paused"):
        await resuming


async def test_an_exception_that_is_falsy_is_still_an_exception(world):
    class NoErrors(Exception):
        def __len__(self):
            return 0

    def pay(op):
        raise NoErrors

    with pytest.raises(rescind.Ambiguous, match="NoErrors"):
        await perform(await world.connect(), await world.intent(), rescind.effect(pay)(), "pay")
