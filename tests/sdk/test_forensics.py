"""Real stories, whose replay must be what the store answered at the time, and whose explanation true."""

import asyncio
from datetime import UTC, datetime, timedelta

import anyio
import pytest

import rescind
from tests.support.harness import calls, forever, news, perform, refusal, until
from tests.support.replay_recorder import Witness
from tests.support.shop import charge_effect


@pytest.fixture
async def story(world):
    intent = await world.intent(groups=["shop"])
    return intent, await world.connect(actor="bot"), Witness(world, intent)


def survivors(explained):
    return [(found.kind, found.outcome, found.fenced) for found in explained.survivors]


def said(explained):
    return "\n".join(explained.sentences)


async def test_a_commit_that_lands_after_a_cancel(world, story, board, hold):
    intent, agent, witness = story
    pay = rescind.effect(name="pay", target="bank")(lambda op: hold() or "receipt-77")
    paying = world.spawn(perform(agent, intent, pay(), "pay"))
    await until(lambda: hold.arrivals)
    before = await witness.note()
    await world.owner.cancel(intent, reason="wrong order")
    await until(lambda: world.events(intent, "run_learned"))
    during = await witness.note()
    hold.release()
    await asyncio.wait([paying])
    await world.status_becomes(intent, "cancelled")
    assert (await witness.agrees()).status == "cancelled"

    [cancel] = await world.events(intent, "cancel_requested")
    first, fenced, told = [await world.owner.replay(intent, at=n) for n in (before, cancel.sequence, during)]
    assert (first.status, first.operations[0].state, first.runs[0].fenced_by) == ("active", "in_flight", None)
    assert (fenced.status, fenced.runs[0].learned, fenced.runs[0].unreported) == ("cancel_requested", [], [2])
    assert ([(h.epoch, h.via) for h in told.runs[0].learned], told.runs[0].unreported) == ([(2, "event")], [])

    explained = await world.owner.explain(intent, "pay")
    [origin] = explained.versions
    assert (origin.version.objective, origin.replaced.sequence) == ("Pay 500", cancel.sequence)
    assert survivors(explained) == [("attempt", "committed", True), ("run", "stopped", True)]
    assert "'pay' ('pay' on 'bank') is committed, on its worker's report." in explained.sentences[1]
    assert "learned of revocation 2 from the event" in said(explained)
    assert "no retry, and no run of a child task, after revocation 2" in said(explained)


async def test_a_deaf_worker_learns_from_the_gate_of_a_key_that_is_only_ever_refused(world, story, board):
    (intent, _, witness), wire = story, await world.proxy()
    run, stopped = await world.idle_run(await world.connect(via=wire), intent)
    with wire.trap(news):
        await world.owner.supersede(intent, "Pay 450", expected_version=1)
        deaf = await world.owner.replay(intent, at=await witness.note())
        with pytest.raises(rescind.Revoked):
            await run.perform(board.effect("pay")(500), key="pay")
        await stopped
    await until(lambda: world.events(intent, "run_ended"))
    await witness.agrees()
    assert (deaf.version.version, deaf.runs[0].version, deaf.runs[0].unreported) == (2, 1, [2])

    explained = await world.owner.explain(intent, "pay")
    [gate] = explained.operation.passages
    assert (explained.operation.state, gate.reason_code, gate.revocation) == (None, "stale_version", 2)
    assert (gate.version, gate.min_version, gate.epoch, gate.min_epoch) == (1, 2, 1, 2)
    assert [heard.via for heard in explained.runs[0].learned] == ["gate"]
    assert "has never been admitted" in explained.sentences[1]


async def test_a_scoped_cancel_touches_the_runs_over_and_in_it_and_no_other(world, story, board):
    intent, agent, witness = story
    runs = [(await world.idle_run(agent, intent, scope=scope))[0] for scope in ("", "fr", "fresh")]
    await runs[2].perform(board.effect("write")(1), key="beside")
    await world.owner.cancel(intent, scope="fr")
    await until(lambda: runs[0].revoked_scopes)
    await refusal(runs[0].within("fr/menu").perform(board.effect("write")(2), key="beneath"))
    await witness.note()
    await world.owner.reopen(intent, expected_version=2, scope="fr")

    async def both_told():
        return len(await world.events(intent, "run_learned")) == 2

    await until(both_told)
    last = await witness.agrees()
    assert [(run.fenced_by, [heard.epoch for heard in run.learned]) for run in last.runs] == [
        (None, [2]),
        (2, [2]),
        (None, []),
    ]
    [cancel] = await world.events(intent, "cancel_requested")
    fenced = await world.owner.replay(intent, at=cancel.sequence)
    assert [run.unreported for run in fenced.runs] == [[2], [2], []]
    beside, beneath = [await world.owner.explain(intent, key) for key in ("beside", "beneath")]
    assert (beside.versions[0].replaced, beside.stops) == (None, [])
    assert (beneath.versions[0].replaced.version, len(beneath.stops)) == (2, 1)


async def test_pauses_deferrals_blocks_amendments_and_endings(world, story, board):
    (intent, agent, witness), owner = story, world.owner
    statuses = []
    for step in (
        lambda: owner.pause(intent),
        lambda: owner.amend(intent, expected_version=1, objective="Pay 450"),
        lambda: owner.resume(intent),
        lambda: owner.defer(intent, datetime.now(UTC) + timedelta(hours=1)),
        lambda: owner.pause(intent, scope="a/b"),
        lambda: owner.resume(intent),
        lambda: owner.block(intent, "decision", needs="a price", reason="no price"),
        lambda: owner.amend(intent, expected_version=2, objective="Pay 400"),
        lambda: perform(agent, intent, board.effect("pay")(400), "pay", version=3, final=True),
        lambda: owner.complete(intent),
        lambda: owner.reopen(intent, expected_version=3),
        lambda: owner.end(intent, "unachievable", reason="the shop has closed"),
    ):
        await step()
        statuses.append((await owner.replay(intent, at=await witness.note())).status)
    await witness.agrees()
    assert statuses == [
        *("paused", "paused", "active", "deferred", "deferred", "active", "blocked", "active"),
        *("committed", "completed", "active", "unachievable"),
    ]
    explained = await owner.explain(intent, "pay")
    assert (explained.versions[0].replaced.kind, explained.survivors) == ("reopened", [])
    assert "had already ended, at event" in said(explained)


async def test_a_groups_stop_is_dated_when_it_was_issued_and_its_resume_is_not_assumed(world, story, board):
    (intent, agent, witness), owner = story, world.owner
    _, stopped = await world.idle_run(agent, intent)
    await owner.pause_group("shop")
    await stopped
    await witness.note()
    await owner.resume_group("shop")
    resumed = await owner.replay(intent, at=await witness.note())
    assert (resumed.status, resumed.unless) == ("paused", "its group had been resumed")

    run, stopped = await world.idle_run(agent, intent)
    await run.perform(board.effect("pay")(1), key="pay")
    working = await owner.replay(intent, at=await witness.note())
    assert (working.status, working.unless) == ("active", "")
    await owner.cancel_group("shop")
    await stopped
    await world.status_becomes(intent, "cancelled")
    last = await witness.agrees()
    assert [[heard.epoch for heard in run.learned] for run in last.runs] == [[2], [3]]
    explained = await owner.explain(intent, "pay")
    [stop] = explained.stops
    assert stop.revocation.at == (await owner.receipt(intent)).cause.at <= stop.recorded_at
    assert "with its group 'shop'" in said(explained)
    assert "entered this history. It was issued" in said(explained)


async def test_a_run_that_missed_a_pause_and_heard_a_groups_cancel_is_credited_with_that_alone(world, story):
    (intent, _, witness), wire = story, await world.proxy()
    _, stopped = await world.idle_run(await world.connect(via=wire), intent)
    with wire.trap(lambda message: news(message) and b'"paused"' in message.payload):
        await world.owner.pause(intent)
        await world.owner.cancel_group("shop")
        assert (await stopped).kind == "cancelled"
        await until(lambda: world.events(intent, "run_ended"))
    [run] = (await witness.agrees()).runs
    assert ([heard.epoch for heard in run.learned], run.unreported, run.fenced_by) == ([3], [2], 2)


async def test_a_seal_and_then_a_retry_under_the_new_version(world, story, bank, hold):
    intent, agent, witness = story
    old = world.spawn(perform(agent, intent, charge_effect(bank.port, before=hold)(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    await world.owner.supersede(intent, "Pay 450", expected_version=1)
    await world.reaches(intent, "pay", "not_committed")
    await witness.note()
    hold.release()
    await asyncio.wait([old])
    for _ in range(2):
        await perform(agent, intent, charge_effect(bank.port)(intent, 450), "pay", version=2)
    await witness.agrees()

    explained = await world.owner.explain(intent, "pay")
    assert [(a.state, a.evidence) for a in explained.operation.attempts] == [
        ("not_committed", "sealed"),
        ("committed", "reported"),
    ]
    assert [(origin.version.version, bool(origin.replaced)) for origin in explained.versions] == [
        (1, True),
        (2, False),
    ]
    assert survivors(explained)[:3] == [
        ("attempt", "not_committed", True),
        ("retry", "admitted", False),
        ("retry", "replayed", False),
    ]
    assert bank.paid(intent) == [450]


async def test_a_late_commit_that_overturns_a_persons_word_and_makes_a_duplicate(world, story, bank, hold):
    intent, agent, witness = story
    slow = charge_effect(bank.port, checks=None, timeout=0.2, before=hold)
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, slow(intent, 500), "pay")
    await witness.note()
    await world.owner.resolve(intent, "pay", "not_committed", reason="not at the bank")
    await perform(agent, intent, charge_effect(bank.port, checks=None)(intent, 450), "pay")
    await world.owner.cancel(intent)
    await witness.note()
    hold.release()
    [*_, corrected] = await until(lambda: world.events(intent, "receipt_corrected"))
    alarmed = await world.owner.replay(intent, at=await witness.note())
    assert alarmed.status == "reconciliation_required"
    assert [attempt.needs_person for attempt in alarmed.operations[0].attempts] == [True, True]
    await world.owner.resolve(intent, "pay", "compensated", reason="refunded both")
    assert [a.state for a in (await witness.agrees()).operations[0].attempts] == ["compensated"] * 2

    explained = await world.owner.explain(intent, "pay")
    assert explained.operation.attempts[0].settled == corrected.sequence
    assert "the receipt was corrected, since it had said not_committed" in said(explained)
    assert "'ana' resolved attempt 1 as not_committed, on a person's word: 'not at the bank'" in said(
        explained
    )


async def test_an_approval_that_was_used_one_that_a_change_voided_and_a_denial(world, story, reviewer, board):
    intent, agent, witness = story
    await world.policy("rules: [{effect: deploy, then: require_approval}, {effect: drop, then: deny}]")
    deploy = board.effect("deploy")
    first, second = [
        (await refusal(perform(agent, intent, deploy(n), f"k{n}", wait=0))).awaits for n in (1, 2)
    ]
    await witness.note()
    await reviewer.approve(intent, first)
    await perform(agent, intent, deploy(1), "k1")
    await refusal(perform(agent, intent, board.effect("drop")(1), "drop", wait=0))
    denied = await world.owner.replay(intent, at=await witness.note())
    assert (denied.status, denied.unless) == ("blocked_by_policy", "another policy had been applied")
    await world.owner.amend(intent, expected_version=1, objective="Deploy nothing")
    assert (await reviewer.approve(intent, second)).state == "void"
    await witness.agrees()

    [amended] = await world.events(intent, "amended")
    at_once = await world.owner.replay(intent, at=amended.sequence)
    assert (at_once.status, [request.state for request in at_once.requests]) == ("active", ["void"] * 2)
    used, unused = [await world.owner.explain(intent, key) for key in ("k1", "k2")]
    admitted = used.operation.attempts[0].admitted
    assert (admitted.approval, admitted.policy, used.approvals[0].verdicts[0].actor) == (first, 1, "rui")
    assert f"It rested on policy 1, approval {first}." in said(used)
    assert (unused.operation.state, "too late to count" in said(unused)) == (None, True)


async def test_an_undo_and_a_clean_up_after_a_cancel(world, story, board, hold):
    intent, agent, witness = story
    unlock = rescind.effect(name="unlock")(lambda op: hold())
    run, stopped = await world.idle_run(agent, intent)
    await run.perform(board.effect("book", undo="unbook")("room"), key="book")
    await run.register_cleanup(unlock())
    await world.owner.cancel(intent)
    await stopped
    await until(lambda: hold.arrivals)
    assert (await world.owner.replay(intent, at=await witness.note())).status != "cancelled"
    hold.release()
    await world.status_becomes(intent, "cancelled")
    [entry] = (await world.owner.undo(intent, keys=["book"], reason="not needed")).operations
    await witness.agrees()

    booked, undo = [await world.owner.explain(intent, key) for key in ("book", entry.by)]
    assert [each.kind for each in booked.operation.developments] == ["reported", "undo_requested", "undone"]
    assert (booked.operation.state, undo.stops) == ("compensated", [])
    assert "as the undo of 'book'. No fence applies" in said(undo)


async def test_a_child_task_that_outlives_the_cancel_of_its_parent(world, story, worker, board, hold):
    intent, _, witness = story
    ship = rescind.effect(name="ship")(lambda op: hold())

    @worker.task
    async def grandchild(run):
        await run.perform(ship(), key="ship")

    @worker.task
    async def child(run):
        await run.within("shipping").spawn(grandchild())

    @worker.task
    async def parent(run):
        await run.perform(board.effect("order")(1), key="order")
        await run.spawn(child())
        await forever()

    await world.serve(worker)
    root = await world.owner.submit(parent(), intent, version=1)
    await until(lambda: hold.arrivals)
    [middle] = await world.owner.tasks(intent, parent=root.id)
    await world.task_when(intent, middle.id, "succeeded")
    await world.owner.cancel(intent)
    await witness.note()
    waiting = await world.owner.explain(intent, "order")
    assert [(s.ended, s.landed) for s in waiting.survivors if s.kind == "child"] == [(None, ())]
    hold.release()
    await world.status_becomes(intent, "cancelled")
    await witness.agrees()

    order, shipped = [await world.owner.explain(intent, key) for key in ("order", "ship")]
    [outlived] = [found for found in order.survivors if found.kind == "child"]
    assert (outlived.task, outlived.fenced, outlived.landed) == (shipped.tasks[0].id, True, ("ship",))
    assert [task.parent for task in shipped.tasks] == [middle.id, root.id, None]


async def test_a_task_that_is_run_again_after_a_pause(world, story, worker, board):
    intent, _, witness = story
    paid = []

    @worker.task
    async def pay(run):
        paid.append(await run.perform(board.effect("pay")(1), key="pay"))
        if len(paid) == 1:
            await run.token.wait()
            await run.check()

    await world.serve(worker)
    task = await world.owner.submit(pay(), intent, version=1)
    await until(lambda: paid)
    await world.owner.pause(intent)
    await until(lambda: world.events(intent, "run_ended"))
    await world.owner.resume(intent)
    await world.owner.result(intent, task)
    await witness.agrees()
    explained = await world.owner.explain(intent, "pay")
    assert survivors(explained) == [
        ("retry", "replayed", False),
        ("run", "stopped", True),
        ("rerun", "finished", False),
    ]
    assert explained.versions[0].replaced is None


async def test_a_run_that_lost_its_lease_is_never_said_to_have_learned_or_ended(world, story, board):
    (intent, _, witness), wire = story, await world.proxy()
    run, stopped = await world.idle_run(await world.connect(via=wire, lease=2), intent)
    await run.perform(board.effect("pay")(1), key="pay")
    with wire.trap(lambda m: calls("heartbeat")(m) or calls("run.tell")(m) or news(m)):
        await stopped
        await until(lambda: world.events(intent, "run_ended"))
        await world.owner.cancel(intent)
        [lost] = (await witness.agrees()).runs
        explained = await world.owner.explain(intent, "pay")
    assert (lost.state, lost.learned, lost.unreported) == ("lost", [], [2])
    assert "no report that run" in said(explained)
    assert "has not been seen to end (lease_lost)" in said(explained)


async def test_evidence_that_rules_out_an_earlier_attempt_too(world, story):
    intent, agent, witness = story
    pay = rescind.effect(name="pay", timeout=0.1, idempotent=True)(lambda op: 1 / 0)
    pay.probe(lambda op: rescind.Absent())
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, pay(), "pay")
    await world.reaches(intent, "pay", "not_found")
    assert "does not prove" in (await world.owner.explain(intent, "pay")).sentences[1]
    unchecked = rescind.effect(name="pay", idempotent=True)(lambda op: 1 / 0)
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, unchecked(), "pay")
    await witness.note()
    await world.owner.resolve(intent, "pay", "not_committed", reason="the account is closed")
    [operation] = (await witness.agrees()).operations
    assert [(a.state, a.evidence) for a in operation.attempts] == [("not_committed", "attested")] * 2


async def test_a_question_a_proposal_and_a_partial_commit(world, story):
    intent, agent, witness = story
    run, stopped = await world.idle_run(agent, intent)
    asking = world.spawn(run.ask("Which card?"))
    await world.owner.answer(intent, await world.request(intent), "the blue one")
    await asking
    with pytest.raises(rescind.Ambiguous):
        await run.perform(rescind.effect(name="pay")(lambda op: 1 / 0)(), key="pay")
    await run.propose("the card failed", objective="Pay by transfer")
    await witness.note()
    await world.owner.accept(intent, await world.request(intent))
    await stopped
    await world.owner.cancel(intent)
    await witness.note()
    await world.owner.resolve(intent, "pay", "partial", reason="half was taken")
    last = await witness.agrees()
    assert last.status == "partially_committed"
    assert [(r.kind, r.state) for r in last.requests] == [("question", "answered"), ("proposal", "accepted")]


async def test_a_run_that_will_not_stop(world, story):
    intent, _, witness = story
    agent, working, give_in = await world.connect(stop_window=0.2), asyncio.Event(), asyncio.Event()

    async def stubborn():
        async with agent.run(intent, version=1):
            with anyio.CancelScope(shield=True):
                working.set()
                await give_in.wait()

    world.spawn(stubborn())
    await working.wait()
    await world.owner.cancel(intent)
    try:
        await until(lambda: world.events(intent, "run_blocked"))
        blocked = await world.owner.replay(intent, at=await witness.note())
    finally:
        give_in.set()
    await world.status_becomes(intent, "cancelled")
    await witness.agrees()
    assert (blocked.status, blocked.runs[0].state) == ("cancelling", "blocked")


async def test_an_intent_that_was_cancelled_before_it_was_made(world):
    await world.owner.cancel("in-advance", leave_fence=True)
    assert (await Witness(world, "in-advance").agrees()).status == "cancelled"


async def test_what_does_not_exist_is_named(world):
    intent = await world.intent()
    with pytest.raises(rescind.NotFound, match="no event 2; the last is 1"):
        await world.owner.replay(intent, at=2)
    for at in (0, "1", 1.5):
        with pytest.raises(rescind.Invalid, match="at must be an event"):
            await world.owner.replay(intent, at=at)
    with pytest.raises(rescind.NotFound, match="no operation 'typo'"):
        await world.owner.explain(intent, "typo")
    with pytest.raises(rescind.NotFound, match="no intent 'typo'"):
        await anext(world.owner.export("typo"))
