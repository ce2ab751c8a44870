"""What every framework's wrapper must do, on the agents and the cases of `benchmarks/frameworks.py`."""

import asyncio
import json

import pytest

import rescind
from benchmarks.frameworks_agents import FRAMEWORKS, PydanticAI
from benchmarks.frameworks_cases import CASES, measure, replay, unaided
from rescind.tools import Tool, ToolGate
from tests.harness import until

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


@pytest.fixture
def pay(board):
    def pay(cents: int) -> str:
        return board.write(f"paid {cents}")

    return pay


def paying(*amounts):
    return [[("pay", {"cents": cents})] for cents in amounts]


def status(result):
    return json.loads(result)["status"] if result.startswith('{"') else result.split("'")[3]


@every_framework
@pytest.mark.parametrize(
    ("case", "paid"), [*zip(CASES.values(), [1, 1, 0, 1, 1], strict=True)], ids=list(CASES)
)
async def test_nothing_is_admitted_after_the_stop_or_paid_twice_or_missing_from_the_receipt(
    world, bank, framework, case, paid
):
    count = await measure(case, framework, bank, await world.connect("admin"))
    assert (count.admitted, count.twice, count.missing, count.late) == (0, 0, 0, 0)
    # On a loaded machine the retry can time out as well, and be sealed.
    assert count.paid == paid or case.__name__ == "after_timeout"


async def test_the_count_sees_a_fault_where_there_is_one(bank):
    count = await unaided(replay, PydanticAI, bank)
    assert (count.paid, count.twice, count.missing) == (2, 1, 1)


@every_framework
async def test_a_refusal_goes_to_the_model_and_the_agent_goes_on(world, run, board, pay, framework):
    await world.policy("rules: [{effect: pay, when: args.cents > 5, then: deny}]")
    await (agent := framework([pay], paying(6, 5), ToolGate(run))).run()
    assert (status(agent.results[0]), agent.results[1:], board.writes) == ("refused", ["paid 5"], ["paid 5"])


@every_framework
async def test_a_tool_that_raises_is_unknown_and_is_not_run_again(world, run, board, framework):
    def pay(cents: int) -> str:
        board.write("paid")
        raise ConnectionError

    await (agent := framework([pay], paying(5, 5), ToolGate(run, default=Tool(wait=0)))).run()
    assert ([status(result) for result in agent.results], board.writes) == (["unknown"] * 2, ["paid"])
    assert [op.state for op in await world.owner.operations(run.intent.id)] == ["ambiguous"]


@every_framework
async def test_bad_arguments_leave_no_operation_and_a_business_key_outlives_call_ids(
    world, run, board, pay, framework
):
    gate = ToolGate(run, {"pay": Tool(key=lambda cents: f"pay {cents}")})
    await (agent := framework([pay], paying("lots", 5, 5), gate)).run()
    assert (agent.results[1:], board.writes) == (["paid 5", "paid 5"], ["paid 5"])
    assert [op.key for op in await world.owner.operations(run.intent.id)] == ["pay 5"]


@every_framework
@pytest.mark.parametrize("siblings", [0, 1], ids=["at the next request", "at the next tool"])
async def test_a_stop_ends_the_loop_under_a_blocking_run(world, board, framework, siblings):
    profile, intent = await world.profile("worker"), await world.intent()
    seen = {}

    def work():
        with (
            rescind.blocking.connect(profile.url, profile.token) as client,
            client.run(intent, version=1) as run,
        ):

            def pay(cents: int) -> str:
                board.write(f"paid {cents}")
                run.token.sleep(60)

            def held(cents: int) -> str:
                return board.write("held")

            turns = [[("pay", {"cents": 1}), *[("held", {"cents": 2})] * siblings], *paying(3)]
            gate = ToolGate(run, {"held": Tool(authority="privileged")})
            seen["agent"] = framework([pay, held], turns, gate)
            try:
                asyncio.run(seen["agent"].run())
            except Exception as error:
                seen["error"] = error

    working = world.spawn(asyncio.to_thread(work))
    await until(lambda: board.writes)
    await world.owner.cancel(intent)
    with pytest.raises(rescind.Revoked):
        await working
    assert isinstance(seen["error"], rescind.Revoked)
    assert (seen["agent"].requests, board.writes) == (1, ["paid 1"])


@every_framework
async def test_a_checkpoint_is_not_resumed_under_a_newer_version_unless_that_is_said(
    world, run, board, pay, framework
):
    await (first := framework([pay], paying(500), ToolGate(run), ["pay"])).run()
    await world.owner.amend(run.intent.id, expected_version=1, objective="Pay 450")
    async with run.take_up(2) as newer:
        with pytest.raises(rescind.Conflict, match="made under version 1"):
            await framework([pay], paying(500), ToolGate(newer), ["pay"]).run(first.checkpoint)
        assert board.writes == []
        told = framework([pay], paying(500), ToolGate(newer), ["pay"], options={"from_version": 1})
        await told.run(first.checkpoint)
    assert board.writes == ["paid 500"]
