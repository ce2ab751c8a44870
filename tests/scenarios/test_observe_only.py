"""Observe-only work is recorded with what would have been refused, and nothing stops it."""

import secrets

import pytest

import rescind
from rescind.tools import Tool, ToolGate
from tests.support.chats import Chat
from tests.support.harness import perform, refusal, until
from tests.support.shop import charge_effect

POLICY = "rules: [{effect: wire, then: deny}, {effect: refund, then: require_approval}]"


@pytest.fixture
async def admin(world):
    return await world.connect("admin")


def noted(page):
    return [(op.effect, op.would_refuse) for op in sorted(page, key=lambda op: op.admitted_at)]


async def test_every_call_runs_and_the_receipt_says_that_it_was_not_fenced(world, admin):
    await world.policy(POLICY)
    await world.owner.hold(effect="mail")
    intent, ran = (
        (await admin.create("Help", observe_only=True, groups=["g"], budget={"execution": 1})).id,
        [],
    )
    async with (await world.connect()).run(intent, version=1) as run:
        gate = ToolGate(run, {"book": Tool(key=lambda n: "the booking"), "ask": Tool(hold=True)})

        async def call(name, n=0):
            await gate.call(name, {"n": n}, lambda: ran.append(name))

        for name in ("wire", "refund", "mail", "ask", "book"):
            await call(name)
        await call("book", 1)
        await run.spend(5)
        assert (await world.owner.preview(intent)).observed == 1
        await world.owner.cancel_group("g")
        first = await world.owner.receipt(intent)
        await call("late")
        await run.check()
    await perform(
        await world.connect(), intent, rescind.effect(name="later")(lambda op: ran.append("later"))(), "k"
    )

    assert ran == ["wire", "refund", "mail", "ask", "book", "book", "late", "later"]
    assert noted(await world.owner.operations(intent)) == [
        ("wire", "blocked_by_policy"),
        ("refund", "approval_required"),
        ("mail", "held"),
        ("ask", "approval_required"),
        ("book", None),
        ("book", "predecessor_committed"),
        ("late", "intent_cancelled"),
        ("later", "intent_cancelled"),
    ]
    assert not (await world.owner.inbox(intent)).items
    group = await world.owner.group_receipt("g")
    assert (first.fenced, first.certain, group.certain, group.observed) == (False, False, False, 1)
    for summary in (first.summary, group.summary):
        assert "NOT FENCED" in summary
        assert "has fenced" not in summary
    assert (await world.owner.replay(intent)).version.observe_only


async def test_a_stop_seals_nothing_and_is_never_certain_in_any_scope(world, admin, bank, hold):
    intent, order = (await admin.create("Pay", observe_only=True)).id, secrets.token_hex(4)
    unused = await world.owner.cancel(intent, scope="aside")
    assert (unused.fenced, unused.outcome) == (False, "no_effect_found")
    charge = charge_effect(bank.port, before=hold)
    paying = world.spawn(perform(await world.connect(), intent, charge(order, 500), "pay"))
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)

    # A fenced payment that is stopped later is sealed, so the reconciler has had its chance.
    fenced = await world.intent()
    world.spawn(perform(await world.connect(), fenced, charge(order, 1), "pay"))
    await until(lambda: hold.arrivals == 2)
    await world.owner.cancel(fenced)
    await world.reaches(fenced, "pay", "not_committed")
    hold.release()
    await paying
    assert bank.paid(order) == [500]


async def test_a_retry_is_another_attempt_and_an_ended_intent_is_still_on_its_groups_receipt(world, admin):
    intent, keys = (await admin.create("Pay", observe_only=True, groups=["g"])).id, []

    @rescind.effect
    def pay(op):
        keys.append(op.idempotency_key)
        if op.attempt == 1:
            raise TimeoutError

    await world.owner.cancel(intent)
    with pytest.raises(rescind.Ambiguous):
        await perform(admin, intent, pay(), "k")
    await perform(admin, intent, pay(), "k")
    assert (keys, [op.key for op in await admin.operations(intent)]) == (keys[:1] * 2, ["k"])
    await world.owner.cancel_group("g")
    assert (await world.owner.group_receipt("g")).observed == 1


async def test_it_takes_a_token_that_allows_it(world):
    backend = Chat(world, await world.connect(turns=True))
    for asking in (world.owner.create("Pay", observe_only=True), backend.say("Pay", observe_only=True)):
        with pytest.raises(rescind.Forbidden, match="--observe-only"):
            await asking
    token, _ = await world.root.create_token("trial", "owner", observe_only=True, tenant=world.tenant)
    async with rescind.connect(world.deployment.nats_url("people"), token) as trial:
        assert (await trial.create("Pay", observe_only=True)).observe_only


async def test_a_conversation_is_fenced_from_the_first_turn_that_does_not_observe(world, admin):
    chat, note = Chat(world, admin), rescind.effect(name="note")(lambda op: None)
    observed = await chat.running("one", lambda turn: turn.perform(note(), "a"), observe_only=True)
    assert not (await chat.stop()).fenced
    assert (await chat.say("two", observe_only=True)).briefing == ""
    await observed.turn.perform(note(), "b")
    await observed.finish()
    await world.policy("rules: [{effect: wire, then: deny}]")
    wire, backend = rescind.effect(name="wire")(lambda op: None), Chat(world, await world.connect(turns=True))
    async with backend.turn() as unasked:
        assert (await refusal(unasked.perform(wire(), "w", wait=0))).reason_code == "blocked_by_policy"
    stray = perform(await world.connect(), chat.id, wire(), "w", version=unasked.version, wait=0)
    assert (await refusal(stray)).reason_code == "blocked_by_policy"

    fenced = await chat.running("three")
    receipt = await chat.stop(wait=20)
    assert (receipt.fenced, receipt.certain, (await fenced.task).kind) == (True, True, "cancelled")
    assert await chat.states() == [("one", "finished"), ("two", "finished"), ("three", "stopped")]
    with pytest.raises(rescind.Revoked):
        await perform(admin, chat.id, note(), "old", version=1)
    assert not (await world.owner.cancel(chat.id)).fenced
    with pytest.raises(rescind.Revoked):
        await chat.say("four", observe_only=True)
