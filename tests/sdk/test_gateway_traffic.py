"""Calls to a gateway that are lost, sent twice or too many."""

import asyncio

import pytest

import rescind
from rescind._connection.calls import new_id
from rescind._run.operations import gateway as _gateway
from rescind_fence.model.gateways import Delegate, GatewayCall
from tests.sdk.test_gateway import REMOTE, stub
from tests.support.harness import answers, perform, refusal, until


@pytest.mark.parametrize("grants", [None, REMOTE], ids=["local", "remote"])
async def test_what_is_under_way_or_pending_is_unresolved(world, hold, grants):
    @rescind.effect
    def job(op, what):
        return rescind.Pending("h") if what == "long" else hold()

    job.probe(lambda op, what: rescind.Pending("h"))
    await world.connect("gateway", effects=[job])
    run, stopped = await world.idle_run(await world.connect(grants=grants), intent := await world.intent())
    await run.perform(job("long"), key="long")
    world.spawn(run.perform(job("held"), key="held"))
    await until(lambda: hold.arrivals)
    await world.owner.cancel(intent)
    await run.token.wait()
    with pytest.raises(rescind.Revoked) as meanwhile:
        run.token.raise_if_revoked()
    hold.release()
    assert (meanwhile.value.unresolved, (await stopped).unresolved) == (("long", "held"), ("long",))


async def test_a_lost_answer_is_known_by_the_key_that_the_gateway_derived(world, board):
    await world.connect("gateway", effects=[board.effect("pay", key=lambda what: f"pay-{what}")])
    proxy, intent = await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(grants=REMOTE, via=proxy, timeout=3), intent)
    with proxy.trap(answers('"pay 1"')), pytest.raises(rescind.Ambiguous) as lost:
        await run.perform(stub("pay")(1))
    await world.owner.cancel(intent)
    assert (lost.value.key, (await stopped).unresolved, board.writes) == ("pay-1", ("pay-1",), ["pay 1"])


async def test_the_refusal_of_a_resent_call_does_not_say_that_nothing_happened(own, worlds, board, hold):
    @rescind.effect
    def pay(op, what):
        board.write("paid")
        hold()

    plane, world = own.start_plane(), await worlds(own)
    proxy, intent = await world.proxy(), await world.intent()
    await world.connect("gateway", effects=[pay], via=proxy, timeout=2)
    agent = await world.connect(grants=REMOTE, timeout=60, lease=60)
    run, stopped = await world.idle_run(agent, intent)
    paying = world.spawn(run.perform(pay(1), key="k", wait=0))
    await until(lambda: hold.arrivals)
    with proxy.severed():
        plane.process.kill()
        await asyncio.to_thread(plane.process.wait)
        # NATS says that nobody is listening, and not to which call, so every one is sent again.
        world.spawn(agent.get(intent))
        await asyncio.to_thread(own.start_plane)
        with pytest.raises(rescind.Ambiguous, match="earlier copy"):
            await paying
    await world.owner.cancel(intent)
    assert ((await stopped).unresolved, board.writes) == (("k",), ["paid"])
    hold.release()


async def test_asking_again_about_a_call_takes_no_room_from_others(world, hold):
    @rescind.effect
    def act(op, what):
        return what or hold()

    gateway = (await world.connect("gateway", effects=[act]))._session.responder
    agent, intent = await world.connect(actor="agent", grants=REMOTE), await world.intent()
    run, _ = await world.idle_run(agent, intent)
    call = Delegate(new_id(), GatewayCall(run._state.authority, "", "act", "default", {"what": 0}, "k"))
    asking = [world.spawn(agent._call(call))]
    await until(lambda: hold.arrivals)
    again, caller = Delegate(call.ticket, call.order, follow=gateway.address), agent._session.caller
    asking += [world.spawn(caller.call(again, resend_after=20)) for _ in range(300)]
    await until(lambda: sum(each.done() for each in asking) >= 300)
    # One that the gateway had no room to answer would have come back as unknown.
    assert {each.result().going_on_at for each in asking if each.done()} == {gateway.address}
    other = await world.connect(actor="other", grants=REMOTE)
    assert await perform(other, intent, act(1), "other", wait=0) == 1
    hold.release()


async def test_one_actor_cannot_take_all_of_a_gateways_room(world):
    begun, finish = [], asyncio.Event()

    @rescind.effect(timeout=120)
    async def act(op, what):
        if what == "slow":
            begun.append(op.key)
            await finish.wait()
        return what

    await world.connect("gateway", effects=[act])
    intent = await world.intent()
    run, _ = await world.idle_run(await world.connect(actor="greedy", grants=REMOTE), intent)
    calls = [world.spawn(run.perform(act("slow"), key=str(n))) for n in range(_gateway._AT_ONCE_EACH)]
    try:
        await until(lambda: len(begun) == len(calls))
        assert (await refusal(run.perform(act("more"), key="more", wait=0))).reason_code == "no_gateway"
        other = await world.connect(actor="other", grants=REMOTE)
        assert await perform(other, intent, act("quick"), "other", wait=0) == "quick"
    finally:
        finish.set()
    assert set(await asyncio.gather(*calls)) == {"slow"}
