"""A stop reaches whatever a tool has started, and the receipt names what never passed the gate."""

import asyncio
import sys

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from pydantic_ai.messages import ModelResponse, ToolCallPart

import rescind
from benchmarks.frameworks_agents import FRAMEWORKS, LangChain, OpenAIAgents, PydanticAI
from rescind.integrations import langchain
from rescind.integrations.openai_agents import fence
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import Tool, ToolGate
from tests.harness import forever, until

PAYMENTS = [[("pay", {"n": n})] for n in range(3)]
every_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


def stalling(framework, thinking):
    """An agent whose model never answers its second request."""

    async def think(script):
        if script.requests:
            thinking.set()
            await forever()

    class Stalling(framework):
        def model(self):
            model, script = super().model(), self
            name = {PydanticAI: "request", LangChain: "_agenerate", OpenAIAgents: "stream_response"}[
                framework
            ]
            ask = getattr(model, name)

            async def later(*args, **options):
                await think(script)
                return await ask(*args, **options)

            async def later_stream(*args, **options):
                await think(script)
                async for event in ask(*args, **options):
                    yield event

            vars(model)[name] = later_stream if framework is OpenAIAgents else later
            return model

    return Stalling


async def stop(world, intent, how):
    options = {"expected_version": 1, "objective": "Pay less"} if how == "amend" else {}
    await getattr(world.owner, how)(intent, **options)


@every_framework
@pytest.mark.parametrize(("how", "fenced"), [("cancel", False), ("pause", False), ("amend", True)])
async def test_a_sub_agent_that_waits_for_its_model_is_stopped_and_the_receipt_settles(
    world, board, framework, how, fenced
):
    # A window that never ends, so that nothing else can stop it.
    client, intent, thinking = await world.connect(stop_window=600), await world.intent(), asyncio.Event()

    async def agent():
        async with client.run(intent, version=1) as run:
            gate = ToolGate(run)

            async def pay(n: int) -> str:
                return board.write(f"paid {n}")

            async def delegate() -> str:
                await stalling(framework, thinking)([pay], PAYMENTS, gate if fenced else None).run()
                return "ok"

            await framework([delegate], [[("delegate", {})]], gate).run()

    working = world.spawn(agent())
    await thinking.wait()
    await stop(world, intent, how)
    with pytest.raises(rescind.Revoked):
        await working
    receipt = await world.receipt_when(intent, lambda receipt: receipt.settled)
    assert (board.writes, receipt.needs_person, receipt.failed, receipt.certain) == (["paid 0"], 0, 1, False)


@every_framework
@pytest.mark.parametrize("threaded", [False, True])
async def test_an_unfenced_sub_agents_write_is_left_to_finish_and_is_its_last(
    world, run, board, hold, framework, threaded
):
    def pay(n: int) -> str:
        return hold() or board.write(f"paid {n}")

    async def delegate():
        await framework([pay], PAYMENTS).run()

    function = (lambda: asyncio.run(delegate())) if threaded else delegate
    calling = world.spawn(ToolGate(run).call("delegate", {}, function))
    await until(lambda: hold.arrivals)
    assert not (await world.owner.cancel(run.intent.id, wait=0)).settled
    await until(lambda: run.token.revoked)
    hold.release()
    with pytest.raises(rescind.Revoked):
        await calling
    assert (board.writes, (await world.owner.receipt(run.intent.id)).settled) == (["paid 0"], True)


@pytest.mark.parametrize("scope", ["", "part"])
@pytest.mark.parametrize(("delegates", "window"), [(True, 600), (False, 0.1)])
async def test_any_other_async_tool_is_cancelled_at_once_if_it_delegates_or_else_after_the_window(
    world, delegates, window, scope
):
    run, _ = await world.idle_run(await world.connect(stop_window=window), intent := await world.intent())
    began = asyncio.Event()

    async def loop():
        began.set()
        await forever()

    calling = world.spawn(
        ToolGate(run.within("part"), default=Tool(delegates=delegates)).call("loop", {}, loop)
    )
    await began.wait()
    await world.owner.cancel(intent, scope=scope, wait=0)
    with pytest.raises(rescind.Revoked if delegates else rescind.Ambiguous):
        await calling
    assert [op.failed for op in await world.owner.operations(intent)] == [delegates]


@every_framework
@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_generator_is_committed_just_if_its_body_ran(world, run, board, framework, kind):
    def plain():
        yield board.write("sent")

    async def streaming():
        yield board.write("sent")

    tool = plain if kind == "plain" else streaming
    await asyncio.gather(
        framework([tool], [[(tool.__name__, {})]], ToolGate(run)).run(), return_exceptions=True
    )
    (op,) = await world.owner.operations(run.intent.id)
    assert (op.state == "committed", op.failed) == (bool(board.writes), not board.writes)


async def by_settings(run):
    settings = {"openai_native_tools": [{"type": "file_search"}], "extra_body": {"tools": [{"type": "mcp"}]}}
    agent = pydantic_ai.Agent(PydanticAI([], []).model(), model_settings=settings)
    await agent.run("?", capabilities=[Fence(ToolGate(run))])


async def by_output_function(run):
    def submit(text: str) -> str:
        return text

    def respond(messages, info):
        return ModelResponse([ToolCallPart(info.output_tools[0].name, {"text": "a"})])

    agent = pydantic_ai.Agent(pydantic_ai.models.function.FunctionModel(respond), output_type=submit)
    await agent.run("?", capabilities=[Fence(ToolGate(run))])


async def by_stored_prompt(run):
    agent = agents.Agent("a", model=OpenAIAgents([], []).model(), prompt={"id": "pmpt_1"})
    await agents.Runner.run(fence(agent, ToolGate(run)), "?")


async def by_sync_invoke(run):
    agent = create_agent(
        LangChain([], []).model(), middleware=[langchain.Fence(ToolGate(run), unfenced=["x"])]
    )
    await asyncio.to_thread(agent.invoke, {"messages": ["?"]})


async def by_command(run):
    await run.execute([sys.executable, "-c", "'secret'"])


async def by_nothing(run):
    for framework in FRAMEWORKS:
        await framework([], [], ToolGate(run)).run()


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (by_settings, {"file_search", "mcp"}),
        (by_output_function, {"submit"}),
        (by_stored_prompt, {"the stored prompt pmpt_1"}),
        (by_sync_invoke, {"x"}),
        (by_command, {f"the command {sys.executable.rpartition('/')[2]}"}),
        (by_nothing, set()),
    ],
)
async def test_a_receipt_names_what_a_run_had_outside_the_gate(world, run, use, names):
    await use(run)
    receipt = await world.owner.cancel(run.intent.id)
    assert (set(receipt.unfenced), receipt.certain, receipt.settled) == (names, not names, True)


@pytest.mark.parametrize(
    "name", ["_FailureHandlingFunctionToolInvoker", "set_function_tool_failure_error_function"]
)
async def test_the_openai_fence_is_not_built_if_a_private_name_has_gone(run, monkeypatch, name):
    agent = agents.Agent("a")
    monkeypatch.delattr(agents.tool, name)
    with pytest.raises(rescind.Invalid, match="cannot be fenced"):
        fence(agent, ToolGate(run))
