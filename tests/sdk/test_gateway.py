import asyncio
import os
import subprocess

import pytest

import rescind
from rescind import Grant
from rescind._connection.calls import new_id
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.effect_checks import OfferEffects
from rescind_fence.model.findings import Absent
from rescind_fence.model.operations import Admit, EffectSpec, Report
from tests.support.harness import answers, news, perform, refusal, states, until
from tests.support.paths import ROOT
from tests.support.shop import charge_effect

REMOTE = [Grant(remote=True)]


def stub(name, **options):
    """What a worker with no credentials has."""

    @rescind.effect(name=name, **options)
    def nothing(op, what):
        raise AssertionError("the worker's own body was called")

    return nothing


@rescind.effect(name="charge")
def charge(op, order: str, cents: int) -> str: ...


@pytest.fixture
async def agent(world):
    return await world.connect(actor="agent", grants=REMOTE)


async def gateway_process(world, bank, via=None):
    profile = await world.profile("gateway", via=via)
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token, "BANK": str(bank.port)}
    command = [*RESCIND, "gateway", "tests.support.gateway_effects:effects"]
    child = world.enter_context(Child(command, env=env, cwd=ROOT, stdout=subprocess.PIPE))
    assert b"is serving charge" in await asyncio.to_thread(child.process.stdout.readline)
    return child


async def test_a_worker_that_hears_nothing_pays_once_before_the_cancel_and_never_after(world, bank):
    await gateway_process(world, bank)
    proxy, intent = await world.proxy(), await world.intent()
    run, stopped = await world.idle_run(await world.connect(actor="agent", grants=REMOTE, via=proxy), intent)
    assert await run.perform(charge(intent, 5), key="pay") == await run.perform(charge(intent, 5), key="pay")
    with proxy.trap(news):
        await world.owner.cancel(intent)
        with pytest.raises(rescind.Revoked):
            await run.perform(charge(intent, 6), key="more")
    [admitted, refused] = await world.events(intent, "admitted", "refused")
    assert refused.details["reason_code"] == "intent_cancelled"
    assert (bank.paid(intent), admitted.actor, admitted.details["holder"], (await stopped).unresolved) == (
        [5],
        "gateway",
        "agent",
        (),
    )


async def test_a_frozen_gateway_is_sealed_out_by_another(world, bank):
    proxy, intent = await world.proxy(), await world.intent()
    frozen = await gateway_process(world, bank, via=proxy)
    agent = await world.connect(grants=REMOTE, timeout=3)
    with proxy.trap(answers('"attempt":1')) as trap:
        paying = world.spawn(perform(agent, intent, charge(intent, 5), "pay"))
        admission = await trap.first()
        frozen.freeze()
    admission.deliver()
    with pytest.raises(rescind.Ambiguous):
        await paying
    await gateway_process(world, bank)
    receipt = await world.owner.cancel(intent, wait=30)
    assert (states(receipt), receipt.certain) == ([("pay", "not_committed", "sealed")], True)
    frozen.thaw()
    await until(lambda: world.events(intent, "reported"))
    assert bank.paid(intent) == []


async def test_a_worker_cannot_lie_about_the_effect_its_key_its_arguments_or_the_state(world, agent, board):
    @rescind.effect(key=lambda what: f"deploy-{what}", authority="privileged")
    def deploy(op, what: int):
        board.write("deployed")

    deploy.read_state(lambda op, what: "real")
    await world.connect("gateway", effects=[deploy])
    harmless = stub("deploy", authority="minor")
    async with agent.run(intent := await world.intent(), version=1) as run:
        for call, options, complaint in (
            (harmless(1), {"key": "fresh", "state": "real"}, "derives the keys"),
            (harmless("1"), {"state": "real"}, "not of its declared type"),
            (harmless(1), {}, "pass state="),
        ):
            with pytest.raises(rescind.Invalid, match=complaint):
                await run.perform(call, **options)
        assert (await refusal(run.perform(harmless(1), state="made up"))).current == "real"
        assert (
            await refusal(run.perform(harmless(1), state="real", wait=0))
        ).reason_code == "approval_required"
        assert board.writes == []
        waiting = world.spawn(run.perform(harmless(1), state="real"))
        request = await world.request(intent)
        await (await world.connect("reviewer")).approve(intent, request)
        await waiting
    assert (request.asked_by, request.key, board.writes) == ("agent", "deploy-1", ["deployed"])


async def test_a_remote_grant_gives_no_say_in_the_ledger_and_no_worker_acts_for_another(world, agent, board):
    await world.connect("gateway", effects=[board.effect("send")])
    run, _ = await world.idle_run(agent, intent := await world.intent())
    await run.perform(stub("send")(1), key="k")
    admit, session = Admit(run._state.authority, "", "own", EffectSpec("send"), {}), agent._session
    stranger = await world.connect()
    for asking in (
        agent._call(admit),
        agent._call(RegisterCleanup(run._state.authority, "", EffectSpec("send"), {})),
        stranger._call(RegisterCleanup(run._state.authority, "", EffectSpec("send"), {}, "agent")),
        agent._call(OfferEffects(session.responder.address, [("send", "default")], 60)),
        stranger._call(Admit(run._state.authority, "", "theirs", EffectSpec("send"), {}, holder="agent")),
    ):
        with pytest.raises(rescind.Forbidden):
            await asking
    await agent._call(Report(intent, "", "k", new_id(), Absent(), started=False))
    assert [(op.key, op.state) for op in await agent.operations(intent)] == [("k", "committed")]


async def test_competence_is_the_workers_and_not_the_gateways(world, board):
    await world.policy("competence: [{class: trusted}]")
    await world.connect("gateway", effects=[board.effect("send")], worker_class="trusted")
    intent = await world.intent()
    assert (
        await refusal(perform(await world.connect(grants=REMOTE), intent, stub("send")(1), "k"))
    ).reason_code == "not_certified"
    await perform(await world.connect(grants=REMOTE, worker_class="trusted"), intent, stub("send")(2), "k")
    assert board.writes == ["send 2"]


async def test_each_way_of_ending_reaches_the_worker_as_it_would_locally(world, bank):
    @rescind.effect
    async def act(op, what):
        if what == "slow":
            await asyncio.sleep(2.5)
        if what == "no":
            raise rescind.NotCommitted("closed")
        return {
            "lost": lambda: 1 / 0,
            "long": lambda: rescind.Pending("r-1"),
            "big": lambda: "x" * 300_000,
        }.get(what, what.upper)()

    @rescind.effect(authority="observe")
    def look(op, what):
        return "seen"

    await world.connect("gateway", effects=[act, look])
    agent = await world.connect(grants=[Grant("act", remote=True), Grant("look", remote=True)], timeout=6)
    async with agent.run(await world.intent(), version=1) as run:
        assert await run.perform(stub("look", authority="observe")(1)) == "seen"
        assert [await run.perform(stub("act")(what), key=what) for what in ("slow", "long")] == [
            "SLOW",
            rescind.Pending("r-1"),
        ]
        for what, error in (
            ("no", rescind.NotCommitted),
            ("lost", rescind.Ambiguous),
            ("big", rescind.ResultLost),
        ):
            with pytest.raises(error):
                await run.perform(stub("act")(what), key=what)
        with pytest.raises(rescind.Forbidden):
            await run.perform(stub("other")(1), key="other")


async def test_a_call_waits_for_a_gateway_which_also_cleans_up_and_undoes(world, agent, board):
    async with agent.run(intent := await world.intent(), version=1) as run:
        registering = world.spawn(run.register_cleanup(stub("unlock")(1)))
        assert (await refusal(run.perform(stub("book")(1), key="k", wait=0))).reason_code == "no_gateway"
        waiting = world.spawn(run.perform(stub("book")(1), key="k"))
        await world.connect("gateway", effects=[board.effect("book", undo="unbook"), board.effect("unlock")])
        await waiting
        await registering
    await until(lambda: len(board.writes) == 2)
    await world.owner.undo(intent)
    assert board.writes == ["book 1", "unlock 1", "unbook 1"]


async def test_a_gateway_that_is_leaving_finishes_what_it_began(world, agent, bank, hold):
    profile, intent = await world.profile("gateway"), await world.intent()
    async with rescind.connect(profile.url, profile.token, effects=[charge_effect(bank.port, before=hold)]):
        paying = world.spawn(perform(agent, intent, charge(intent, 5), "pay"))
        await until(lambda: hold.arrivals)
        asyncio.get_running_loop().call_later(0.1, hold.release)
    assert (bool(await paying), bank.paid(intent)) == (True, [5])
