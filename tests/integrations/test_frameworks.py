"""What every framework's wrapper must do, on the agents and the cases of `benchmarks/frameworks`."""

import asyncio
import copy
import json
import uuid
from dataclasses import dataclass, field

import anyio
import pytest
from pydantic import BaseModel, Field

import rescind
from benchmarks.frameworks import cases
from benchmarks.frameworks.agents import FRAMEWORKS, PydanticAI
from benchmarks.frameworks.cases import (
    CASES,
    after_timeout,
    measure,
    parallel_tools,
    replay,
    sibling,
    sync_tool,
    unaided,
)
from rescind.tools import Tool, ToolGate
from tests.support.harness import until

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
@pytest.mark.parametrize(("case", "paid"), [(sync_tool, 2), (parallel_tools, 2), (after_timeout, 1)])
async def test_without_a_seal_a_stalled_payment_lands_once_and_is_on_the_receipt(
    world, bank, framework, case, paid
):
    count = await measure(case, framework, bank, await world.connect("admin"), seal=False)
    assert (count.faults, count.paid) == (0, paid)


class Unfenced(PydanticAI):
    async def run(self, checkpoint=None):
        self.gate = None
        with anyio.CancelScope(shield=True):
            await super().run(checkpoint)


@pytest.mark.parametrize(
    ("case", "faults"),
    [(sync_tool, (1, 0, 3)), (parallel_tools, (1, 0, 3)), (replay, (0, 1, 2)), (after_timeout, (0, 1, 2))],
)
async def test_the_count_with_rescind_sees_an_agent_that_goes_round_the_gate(world, bank, case, faults):
    count = await measure(case, Unfenced, bank, await world.connect("admin"), seal=False)
    assert (count.admitted, count.twice, count.missing) == faults


async def test_the_count_with_rescind_sees_a_sibling_that_is_not_held(world, bank, monkeypatch):
    def gate(run, tools, default):
        # The sibling's scope is outside the hold.
        held, free = ToolGate(run.within("held"), tools), ToolGate(run)
        call = free.call
        free.call = lambda name, *rest, **more: (held.call if name in tools else call)(name, *rest, **more)
        return free

    monkeypatch.setattr(cases, "ToolGate", gate)
    count = await measure(sibling, PydanticAI, bank, await world.connect("admin"), seal=False)
    assert (count.admitted, count.paid) == (1, 1)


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


def new_id():
    return uuid.uuid4().hex


class Line(BaseModel):
    cents: int
    id: str = Field(default_factory=new_id)
    tags: list[str] = Field(default_factory=list)


@dataclass
class Note:
    text: str
    id: str = field(default_factory=new_id)


async def resumed_twice(framework, run, tool, written):
    def agent():
        return framework([tool], [[(tool.__name__, written)]], ToolGate(run), [tool.__name__])

    await (paused := agent()).run()
    for _ in range(2):
        await (resumed := agent()).run(copy.deepcopy(paused.checkpoint))
    return resumed


@every_framework
async def test_a_replay_runs_once_though_validation_makes_up_values_and_orders_sets(
    world, run, board, framework
):
    def pay(lines: list[Line], note: Note, to: set[str], id: str = Field(default_factory=new_id)) -> str:
        return board.write("paid")

    written = {"lines": [{"cents": 5}], "note": {"text": "hi"}, "to": list("hgfedcba")}
    agent = await resumed_twice(framework, run, pay, written)
    assert (agent.results, board.writes) == (["paid"], ["paid"])
    (op,) = await world.owner.operations(run.intent.id)
    # A set's own order differs from one process to the next.
    assert (await world.owner.operation(run.intent.id, op.key)).arguments["to"] == list("abcdefgh")


@every_framework
async def test_a_tool_whose_sole_argument_is_a_dataclass_is_replayed_too(run, board, framework):
    def send(note: Note) -> str:
        return board.write(note.text)

    written = {"text": "hi"} if framework is PydanticAI else {"note": {"text": "hi"}}
    await resumed_twice(framework, run, send, written)
    assert board.writes == ["hi"]


@every_framework
async def test_policy_sees_the_arguments_that_the_tool_would_get(world, run, board, framework):
    def push(force: bool, branch: str = "main") -> str:
        return board.write(f"{force} {branch}")

    await world.policy("""rules: [{when: "args.force == true && args.branch == 'main'", then: deny}]""")
    turns = [[("push", {"force": "yes", "branch": "main"})], [("push", {"force": True})]]
    await framework([push], [*turns, [("push", {"force": "no"})]], ToolGate(run)).run()
    assert board.writes == ["False main"]
