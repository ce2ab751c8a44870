"""What a worker could get past a gateway by saying the wrong thing."""

import dataclasses
import functools
import sys

import pytest

import rescind
from rescind._connection.calls import new_id
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.gateways import Delegate, GatewayCall
from rescind_fence.rules.cleanups import job_for
from rescind_fence.rules.undo import key_for
from tests.sdk.test_gateway import REMOTE, stub
from tests.support.harness import perform, refusal, until


@pytest.fixture
async def agent(world):
    return await world.connect(actor="agent", grants=REMOTE, worker_class="junior")


@pytest.mark.parametrize(
    ("policy", "level", "code"),
    [
        (
            "rules: [{level: consequential, then: require_verification, checks: [t]}]",
            "consequential",
            "verification_required",
        ),
        ("competence: [{class: trusted}, {class: junior, level: minor}]", "consequential", "not_certified"),
        ("rules: []", "privileged", "above_ceiling"),
    ],
)
async def test_a_clean_up_is_judged_at_the_gateways_level(world, agent, board, policy, level, code):
    await world.policy(policy)
    await world.connect("gateway", effects=[board.effect("merge", authority=level)], worker_class="trusted")
    async with agent.run(intent := await world.intent(), version=1) as run:
        assert (await refusal(run.register_cleanup(stub("merge", authority="minor")(1)))).reason_code == code
    assert await world.events(intent, "cleanup_registered") == []


async def test_a_clean_up_needs_the_declared_types_and_an_effect_that_can_be_one(world, agent, board):
    @rescind.effect
    def unlock(op, what: int):
        board.write(f"unlock {what}")

    bound = board.effect("bound")
    bound.read_state(lambda op, what: "s")
    others = board.effect("pay", key=lambda what: f"pay-{what}"), board.effect("look", authority="observe")
    await world.connect("gateway", effects=[unlock, bound, *others])
    async with agent.run(intent := await world.intent(), version=1) as run:
        for call, complaint in (
            (stub("unlock")("junk"), "not of its declared type"),
            (stub("pay")(1), "derives the keys"),
            (stub("bound")(1), "bound to a state"),
            (stub("look")(1), "does not pass the gate"),
        ):
            with pytest.raises(rescind.Invalid, match=complaint):
                await run.register_cleanup(call)
        await run.register_cleanup(stub("unlock")(1))
    await until(lambda: world.events(intent, "cleanup_ended"))
    [registered] = await world.events(intent, "cleanup_registered")
    assert (registered.details["holder"], board.writes) == ("agent", ["unlock 1"])


async def test_keyword_arguments_cannot_replace_one_that_policy_saw(world, agent, board):
    await world.policy("rules: [{effect: pay, when: args.cents > 500, then: deny}]")

    @rescind.effect
    def pay(op, *, cents: int, **meta: int):
        board.write(f"{cents} {meta}")

    @rescind.effect(name="pay")
    def mine(op, cents, meta): ...

    await world.connect("gateway", effects=[pay])
    intent = await world.intent()
    for name in ("cents", "op"):
        with pytest.raises(rescind.Invalid, match=rf"'{name}'\] again in \*\*meta"):
            await perform(agent, intent, mine(1, {name: 999_999}), "k")
    await perform(agent, intent, mine(1, {"tip": 2}), "k")
    assert board.writes == ["1 {'tip': 2}"]


@dataclasses.dataclass
class Card:
    number: int


@dataclasses.dataclass
class Account:
    number: int
    bank: str


async def test_no_declared_type_goes_unchecked(world, agent):
    def beside(op, what: "int") -> "ForTypeCheckers":  # noqa: F821
        return repr(what)

    def either(op, what: Card | Account):
        return repr(what)

    def undefined(op, what: "ForTypeCheckers"): ...  # noqa: F821

    def opaque(op, what: range): ...

    def optional(op, what: int = None):  # noqa: RUF013
        return repr(what)

    effects = [rescind.effect(each) for each in (beside, either, undefined, opaque, optional)]
    await world.connect("gateway", effects=[*effects, rescind.effect(name="part")(functools.partial(beside))])
    async with agent.run(await world.intent(), version=1) as run:
        for name in ("beside", "either", "optional", "part", "undefined", "opaque"):
            complaint = "cannot be checked" if name in ("undefined", "opaque") else "not of its declared type"
            with pytest.raises(rescind.Invalid, match=complaint):
                await run.perform(stub(name)("junk"), key=name)
        for name, what in (
            ("beside", 1),
            ("either", Card(1)),
            ("either", Account(1, "b")),
            ("optional", None),
        ):
            assert await run.perform(stub(name)(what), key=repr(what)) == repr(what)


async def test_a_worker_does_not_choose_the_idempotency_key(world, agent, board):
    await world.connect("gateway", effects=[board.effect("pay")])
    with pytest.raises(rescind.Invalid, match="takes no idempotency_key"):
        await perform(agent, await world.intent(), stub("pay")(1), "k", idempotency_key="another's")
    assert board.writes == []


async def test_no_run_can_take_the_key_of_an_undo_or_a_clean_up(world, agent, board):
    book = board.effect("book", undo="unbook")
    await world.connect("gateway", effects=[book])
    intent = await world.intent()
    for client in (agent, await world.connect()):
        async with client.run(intent, version=1) as run:
            cleanup = job_for(RegisterCleanup(run._state.authority, "", book._spec, {}))
            for key in (key_for("undo:mine"), cleanup.key):
                with pytest.raises(rescind.Invalid, match="kept for undo and clean-up"):
                    await run.perform(book(2), key=key)
    await perform(agent, intent, book(1), "undo:mine")
    await world.owner.undo(intent)
    assert board.writes == ["book 1", "unbook 1"]


async def test_the_state_is_read_just_for_a_call_that_it_could_decide(world, agent, board):
    await world.policy("rules: [{effect: deploy, when: args.what == 2, then: deny}]")
    deploy, reads = board.effect("deploy", authority="privileged"), []
    deploy.read_state(lambda op, what: reads.append(what) or "s")
    await world.connect("gateway", effects=[deploy])
    run, _ = await world.idle_run(agent, intent := await world.intent())
    codes = [
        (await refusal(run.perform(deploy(what), key=str(what), state="s", wait=wait))).reason_code
        for what, wait in ((1, 0.5), (2, 0))
    ]
    await world.owner.cancel(intent)
    late = GatewayCall(run._state.authority, "", "deploy", "default", {"what": 3}, "3", state="s")
    codes.append((await agent._call(Delegate(new_id(), late))).refusal.reason_code)
    assert codes == ["approval_required", "blocked_by_policy", "intent_cancelled"]
    # Once for each try, and not for the enquiries between.
    refused = [event.details["key"] for event in await world.events(intent, "refused")]
    assert (reads, refused[-2:]) == ([1] * refused.count("1"), ["2", "3"])


async def test_a_state_bound_call_is_replayed_once_the_state_has_moved(world, agent, board):
    deploy = board.effect("deploy")
    deploy.read_state(lambda op, what: len(board.writes))
    await world.connect("gateway", effects=[deploy])
    async with agent.run(await world.intent(), version=1) as run:
        assert [await run.perform(deploy(1), key="k", state=0) for _ in range(2)] == ["deploy 1"] * 2
    assert board.writes == ["deploy 1"]


async def test_a_hold_on_what_only_looks_is_an_error_as_it_is_locally(world, agent, board):
    await world.connect("gateway", effects=[board.effect("look", authority="observe")])
    with pytest.raises(rescind.Invalid, match="does not pass the gate"):
        await perform(agent, await world.intent(), stub("look")(1), "k", hold=True)
    assert board.writes == []


async def test_an_effect_that_exits_does_not_end_its_gateway(world, agent):
    @rescind.effect
    def parse(op, what):
        return what or sys.exit(2)

    await world.connect("gateway", effects=[parse])
    async with agent.run(await world.intent(), version=1) as run:
        with pytest.raises(rescind.Ambiguous, match="SystemExit"):
            await run.perform(parse(0), key="bad")
        assert await run.perform(parse(1), key="good") == 1
