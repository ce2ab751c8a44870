"""An effect or a tool that declares its former names keeps its operations, and its policy."""

import asyncio
import secrets

import pytest

import rescind
from rescind.tools import Tool, ToolGate
from tests.support.harness import perform, refusal, until
from tests.support.shop import charge_effect, unreachable


@pytest.fixture
def order():
    return secrets.token_hex(4)


async def test_a_committed_key_is_replayed_under_either_name(world, bank, order):
    old, new = charge_effect(bank.port), charge_effect(bank.port, name="pay", former_names=["charge"])
    intent, agent = await world.intent(), await world.connect()
    for key, first, second in (("before", old, new), ("after", new, old)):
        paid = await perform(agent, intent, first(order, 5), key)
        assert await perform(agent, intent, second(order, 5), key) == paid
        assert (await refusal(perform(agent, intent, second(order, 6), key))).reason_code == "key_conflict"
    stranger = charge_effect(bank.port, name="pay")
    assert (await refusal(perform(agent, intent, stranger(order, 5), "before"))).reason_code == "key_conflict"
    assert bank.paid(order) == [5, 5]


async def test_the_renamed_effect_settles_and_undoes_what_the_old_one_left(world, bank, order):
    old = charge_effect(bank.port, lose_reply=True, looking=unreachable)
    new, undone = charge_effect(bank.port, name="pay", former_names=["charge"]), []
    for effect in (old, new):
        effect.compensate(lambda op, order, cents, by=effect.name: undone.append((by, cents)))
    intent, profile = await world.intent(), await world.profile("worker")
    async with rescind.connect(profile.url, profile.token) as before:
        with pytest.raises(rescind.Ambiguous):
            await perform(before, intent, old(order, 5), "k", wait=0)
    await world.connect(effects=[new])
    await world.reaches(intent, "k", "committed")
    await world.owner.cancel(intent)
    await world.owner.undo(intent, wait=30)
    await world.reaches(intent, "k", "compensated")
    assert (bank.paid(order), undone) == ([5], [("pay", 5)])


async def test_a_retry_keeps_its_idempotency_key(world):
    keys, intent, agent = [], await world.intent(), await world.connect()

    def decline(op):
        keys.append(op.idempotency_key)
        raise rescind.NotCommitted("later")

    for effect in (rescind.effect(name="a"), rescind.effect(name="c", former_names=["a", "b"])):
        with pytest.raises(rescind.NotCommitted):
            await perform(agent, intent, effect(decline)(), "k")
    assert keys == keys[:1] * 2


async def test_renaming_gets_past_no_policy_hold_or_grant(world):
    await world.policy("rules: [{effect: wire, then: deny}]")
    await world.owner.hold(effect="mail")
    intent, agent = await world.intent(), await world.connect()
    for former, code in (("wire", "blocked_by_policy"), ("mail", "held")):
        renamed = rescind.effect(name="send", former_names=[former])(lambda op: None)
        assert (await refusal(perform(agent, intent, renamed(), former, wait=0))).reason_code == code
    with pytest.raises(rescind.Forbidden, match="not granted the effect 'mail'"):
        await perform(await world.connect(grants=[rescind.Grant("send")]), intent, renamed(), "k")
    with pytest.raises(rescind.Invalid, match="former_names"):
        rescind.effect(former_names="wire")(lambda op: None)


async def test_a_renamed_tool_replays_and_meets_a_call_that_was_never_answered(world):
    intent, agent, ran, release = await world.intent(), await world.connect(), [], asyncio.Event()

    async def pay(cents):
        ran.append(cents)
        await (release.wait() if cents == 2 else asyncio.sleep(0))
        return f"payment {len(ran)}"

    def call(gate, name, cents, id):
        return gate.call(name, {"cents": cents}, lambda: pay(cents), call_id=id, position=id)

    async with agent.run(intent, version=1) as run:
        await call(old := ToolGate(run), "charge", 1, "a")
        unanswered = asyncio.create_task(call(old, "charge", 2, "b"))
        await until(lambda: len(ran) == 2)
        unanswered.cancel()
        await asyncio.wait([unanswered])
        release.set()
    async with agent.run(intent, version=1) as run:
        new = ToolGate(run, {"pay": Tool(former_names=["charge"])})
        results = [await call(new, "pay", cents, id) for cents, id in ((1, "a"), (2, "c"), (1, "d"))]
    assert (results, ran) == (["payment 1", "payment 2", "payment 3"], [1, 2, 1])


async def test_old_code_meets_the_new_names_unanswered_call_and_a_decision_outlasts_the_rename(world):
    intent, agent, ran = await world.intent(), await world.connect(), []
    await world.policy("rules: [{effect: charge, when: args.cents > 1, then: require_approval}]")
    reviewer = await world.connect("reviewer")
    async with agent.run(intent, version=1) as run:
        old = ToolGate(run, {"charge": Tool(wait=0, timeout=0.2)})
        new = ToolGate(run, {"pay": Tool(wait=0, timeout=0.2, former_names=["charge"])})

        def call(gate, name, cents):
            return gate.call(name, {"cents": cents}, lambda: ran.append(cents))

        for cents, decide in ((2, reviewer.approve), (3, reviewer.reject)):
            asked = await refusal(call(old, "charge", cents))
            assert (await refusal(call(new, "pay", cents))).awaits == asked.awaits
            await decide(intent, asked.awaits)
        await call(new, "pay", 2)
        assert (await refusal(call(new, "pay", 3))).reason_code == "approval_rejected"
        assert (await refusal(call(old, "charge", 2))).reason_code == "approval_required"

        release = asyncio.Event()
        for gate, name, body in ((new, "pay", release.wait), (old, "charge", lambda: ran.append(1))):
            with pytest.raises(rescind.Ambiguous):
                await gate.call(name, {"cents": 1}, body)
        release.set()
    assert ran == [2]


def probe_charge(op, **arguments):
    return rescind.Unknown("the old release cannot tell")


def probe_pay(op, **arguments):
    return rescind.Committed("found")


async def test_a_probe_that_was_renamed_with_its_tool_still_answers(world):
    intent, profile = await world.intent(), await world.profile("worker")
    async with rescind.connect(profile.url, profile.token) as before, before.run(intent, version=1) as run:
        with pytest.raises(rescind.Ambiguous) as unknown:
            await ToolGate(run, {"charge": Tool(probe=probe_charge)}).call("charge", {}, unreachable)
    async with (await world.connect()).run(await world.intent(), version=1) as run:
        await ToolGate(run, {"pay": Tool(probe=probe_pay, former_names=["charge"])}).call("pay", {}, str)
        await world.reaches(intent, unknown.value.key, "committed")
