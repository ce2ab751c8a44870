"""A stop reaches whatever a tool has started, and the receipt names what never passed the gate."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

import rescind
from benchmarks.frameworks.agents import FRAMEWORKS, LangChain, OpenAIAgents, PydanticAI
from rescind.integrations import langchain
from rescind.integrations.openai_agents import fence
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import Tool, ToolGate
from tests.support.harness import forever, until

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
@pytest.mark.parametrize("where", ["loop", "thread", "pool"])
async def test_an_unfenced_sub_agents_write_is_left_to_finish_and_is_its_last(
    world, run, board, hold, framework, where
):
    def pay(n: int) -> str:
        return hold() or board.write(f"paid {n}")

    async def delegate():
        await framework([pay], PAYMENTS).run()

    def in_a_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, delegate()).result()

    function = {"loop": delegate, "thread": lambda: asyncio.run(delegate()), "pool": in_a_pool}[where]
    calling = world.spawn(ToolGate(run).call("delegate", {}, function))
    await until(lambda: hold.arrivals)
    assert not (await world.owner.cancel(run.intent.id, wait=0)).settled
    await until(lambda: run.token.revoked)
    hold.release()
    with pytest.raises(rescind.Revoked):
        await calling
    assert (board.writes, (await world.owner.receipt(run.intent.id)).settled) == (["paid 0"], True)


@every_framework
async def test_a_sub_agent_ends_when_its_caller_cancels_it(world, run, board, framework):
    thinking = asyncio.Event()

    async def pay(n: int) -> str:
        return board.write(f"paid {n}")

    async def delegate():
        await stalling(framework, thinking)([pay], PAYMENTS).run()

    async def failed():
        return [op for op in await world.owner.operations(run.intent.id) if op.failed]

    calling = world.spawn(ToolGate(run).call("delegate", {}, delegate))
    await thinking.wait()
    calling.cancel()
    assert [op.detail for op in await until(failed)] == ["Abandoned: its caller had cancelled it"]


async def test_a_tool_that_is_cut_short_after_its_agent_has_ended_is_unknown(world):
    run, _ = await world.idle_run(await world.connect(stop_window=0.1), intent := await world.intent())
    sending = asyncio.Event()

    async def mail():
        await PydanticAI([], []).run()
        sending.set()
        await forever()

    calling = world.spawn(ToolGate(run).call("mail", {}, mail))
    await sending.wait()
    await world.owner.cancel(intent, wait=0)
    with pytest.raises(rescind.Ambiguous):
        await calling


async def test_an_endless_generator_ends_with_the_stop_window(world):
    run, _ = await world.idle_run(await world.connect(stop_window=0.1), intent := await world.intent())
    steps = []

    def endless():
        while True:
            yield steps.append(time.sleep(0.01))

    calling = world.spawn(ToolGate(run).call("endless", {}, endless))
    await until(lambda: steps)
    await world.owner.cancel(intent, wait=0)
    with pytest.raises(rescind.Revoked):
        await calling


def test_a_framework_that_a_tool_imports_is_watched():
    script = """if True:
        from rescind.tools import _running as running, _subagents as subagents
        running.current.set(running.RunningTool(None, ""))
        subagents.watch()
        import agents, langchain_core, pydantic_ai
        print(*(package for package, watcher in subagents._loaded.items() if watcher))
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert sorted(ended.stdout.split()) == ["agents", "langchain_core", "pydantic_ai"]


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

    agent = pydantic_ai.Agent(FunctionModel(respond), output_type=submit)
    await agent.run("?", capabilities=[Fence(ToolGate(run))])


async def by_stored_prompt(run):
    agent = agents.Agent("a", model=OpenAIAgents([], []).model(), prompt={"id": "pmpt_1"})
    await agents.Runner.run(fence(agent, ToolGate(run)), "?")


async def by_fallback(run):
    settings = {"openai_native_tools": [{"type": "file_search"}]}
    model = FunctionModel(lambda *_: ModelResponse([TextPart("done")]), settings=settings)
    await pydantic_ai.Agent(FallbackModel(model)).run("?", capabilities=[Fence(ToolGate(run))])


async def by_run_config(run):
    agent = agents.Agent("a", model=OpenAIAgents([], []).model())
    config = agents.RunConfig(model_settings=agents.ModelSettings(extra_body={"tools": [{"type": "mcp"}]}))
    await agents.Runner.run(fence(agent, ToolGate(run)), "?", run_config=config)


async def by_handoff(run, callback=lambda context: None):
    other = agents.Agent("b", model=OpenAIAgents([], []).model())
    model = OpenAIAgents([], [[("transfer_to_b", {})]]).model()
    agent = agents.Agent("a", model=model, handoffs=[agents.handoff(other, on_handoff=callback)])
    assert (await agents.Runner.run(fence(agent, ToolGate(run)), "?")).last_agent.name == "b"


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
    await by_handoff(run, None)


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (by_settings, {"file_search", "mcp"}),
        (by_output_function, {"submit"}),
        (by_stored_prompt, {"the stored prompt pmpt_1"}),
        (by_fallback, {"file_search"}),
        (by_run_config, {"mcp"}),
        (by_handoff, {"transfer_to_b"}),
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
