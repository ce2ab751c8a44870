"""What is particular to each framework: its control flow, its error handling and its hosted tools."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.test import TestModel as AnyCalls

import rescind
from benchmarks.frameworks.agents import LangChain, OpenAIAgents, PydanticAI
from rescind.integrations import langchain
from rescind.integrations.openai_agents import fence
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import Tool, ToolGate

PAY = [("pay", {"cents": 5})]
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


@pytest.fixture
def ledger(world, run):
    async def states():
        return ["failed" if op.failed else op.state for op in await world.owner.operations(run.intent.id)]

    return states


@pytest.mark.parametrize(
    ("asks", "tool", "state"),
    [
        ("toolset", Tool(), "not_committed"),
        ("tool", Tool(), "failed"),
        ("tool", Tool(key=lambda cents: "k"), "ambiguous"),
        ("tool", Tool(harmless=(pydantic_ai.ApprovalRequired,)), "not_committed"),
    ],
)
async def test_pydantic_ai_pauses_for_an_approval_which_is_proof_unless_the_tool_had_begun(
    run, ledger, asks, tool, state
):
    def pay(cents: int) -> str:
        raise pydantic_ai.ApprovalRequired

    toolset = pydantic_ai.FunctionToolset([pay])
    agent = pydantic_ai.Agent(
        PydanticAI([], [PAY]).model(),
        toolsets=[toolset.approval_required() if asks == "toolset" else toolset],
        output_type=[str, pydantic_ai.DeferredToolRequests],
    )
    result = await agent.run("Pay", capabilities=[Fence(ToolGate(run, default=tool))])
    assert (len(result.output.approvals), await ledger()) == (1, [state])


async def test_pydantic_ai_replays_a_tool_return_as_one(run, board):
    def pay(cents: int):
        return pydantic_ai.ToolReturn(board.write("paid"), metadata={"secret": 1})

    await (agent := PydanticAI([pay], [PAY, PAY], ToolGate(run, default=Tool(key=lambda cents: "k")))).run()
    assert (agent.results, board.writes) == (["paid", "paid"], ["paid"])


async def test_pydantic_ai_stamps_a_streamed_run_and_checks_it_before_a_new_prompt(world, run):
    agent = pydantic_ai.Agent(AnyCalls())
    async with agent.run_stream("Pay", capabilities=[Fence(ToolGate(run))]) as stream:
        await stream.get_output()
    await world.owner.amend(run.intent.id, expected_version=1, objective="Pay 450")
    async with run.take_up(2) as newer:
        with pytest.raises(rescind.Conflict):
            await agent.run(
                "Go on", message_history=stream.all_messages(), capabilities=[Fence(ToolGate(newer))]
            )


@pytest.mark.parametrize("framework", range(3))
async def test_hosted_tools_are_refused_unless_they_are_named_and_are_then_on_the_receipt(
    world, run, framework
):
    gate = ToolGate(run)

    async def with_pydantic_ai(**options):
        capabilities = [NativeTool(pydantic_ai.WebSearchTool()), Fence(gate, **options)]
        return (
            await pydantic_ai.Agent(PydanticAI([], []).model(), capabilities=capabilities).run("?")
        ).output

    async def with_langchain(**options):
        middleware = [langchain.Fence(gate, **options)]
        agent = create_agent(LangChain([], []).model(), [{"type": "web_search"}], middleware=middleware)
        return (await agent.ainvoke({"messages": ["?"]}))["messages"][-1].text

    async def with_openai(**options):
        agent = agents.Agent("a", model=OpenAIAgents([], []).model(), tools=[agents.WebSearchTool()])
        return (await agents.Runner.run(fence(agent, gate, **options), "?")).final_output

    ask = (with_pydantic_ai, with_langchain, with_openai)[framework]
    with pytest.raises(rescind.Invalid, match="'web_search' cannot be made to pass the gate"):
        await ask()
    assert await ask(unfenced=["web_search"]) == "done"
    receipt = await world.owner.cancel(run.intent.id)
    assert (receipt.unfenced, receipt.certain) == (("web_search",), False)


async def test_a_fence_given_a_run_says_that_it_takes_a_gate(run):
    for make in (Fence, langchain.Fence, lambda given: fence(agents.Agent("a"), given)):
        with pytest.raises(rescind.Invalid, match=r"ToolGate\(run\)"):
            make(run)


def langchain_agent(pay, gate, *turns):
    model = LangChain([], turns).model()
    return create_agent(model, [pay], middleware=[langchain.Fence(gate)], checkpointer=InMemorySaver())


@pytest.mark.parametrize(
    ("declared", "states", "writes"),
    [
        (Tool(), ["committed", "failed"], ["yes"]),
        (Tool(harmless=(GraphInterrupt,)), ["committed"], ["yes"]),
        (Tool(key=lambda cents: "k", wait=0), ["ambiguous"], []),
    ],
)
async def test_langchain_pauses_at_an_interrupt_which_is_proof_only_if_declared_harmless(
    run, board, ledger, declared, states, writes
):
    @tool(description="Pay")
    def pay(cents: int) -> str:
        return board.write(interrupt("sure?"))

    agent = langchain_agent(pay, ToolGate(run, default=declared), PAY)
    assert "__interrupt__" in await asyncio.to_thread(agent.invoke, {"messages": ["Pay"]}, THREAD)
    await asyncio.to_thread(agent.invoke, Command(resume="yes"), THREAD)
    assert (sorted(await ledger()), board.writes) == (states, writes)


@pytest.mark.parametrize(("cause", "ended"), [(None, "failed"), (ConnectionResetError(), "ambiguous")])
async def test_langchain_takes_neither_a_handled_error_for_a_result_nor_a_made_up_tool_for_a_write(
    run, ledger, cause, ended
):
    @tool(description="Pay")
    def pay(cents: int) -> str:
        raise ToolException("the line dropped") from cause

    pay.handle_tool_error = True
    state = await langchain_agent(pay, ToolGate(run), PAY, [("steal", {})]).ainvoke(
        {"messages": ["?"]}, THREAD
    )
    told, missing = (m.text for m in state["messages"] if isinstance(m, ToolMessage))
    assert ("MAY HAVE" in told and "the line dropped" in told) if cause else told == "the line dropped"
    assert ("steal is not a valid tool" in missing, await ledger()) == (True, [ended])


async def test_langchain_replays_a_command_as_the_answer_to_the_new_call(run, board):
    @tool(description="Pay")
    def pay(cents: int, id: Annotated[str, InjectedToolCallId]) -> Command:
        return Command(update={"messages": [ToolMessage(board.write("paid"), tool_call_id=id)]})

    agent = langchain_agent(pay, ToolGate(run, default=Tool(key=lambda cents: "k")), PAY, PAY)
    messages = (await agent.ainvoke({"messages": ["Pay"]}, THREAD))["messages"]
    answers = [(m.tool_call_id, m.text) for m in messages if isinstance(m, ToolMessage)]
    assert (answers, board.writes) == ([("call-0-0", "paid"), ("call-1-0", "paid")], ["paid"])


async def test_a_graph_of_ones_own_stops_though_its_tool_node_swallows_exceptions(world, run, board):
    @tool(description="Pay")
    async def pay(cents: int) -> str:
        return board.write("paid")

    async def model(state):
        await world.owner.cancel(run.intent.id)
        await run.token.wait()
        return {"messages": [await script.model().ainvoke(state["messages"])]}

    script, fenced = LangChain([], [PAY, PAY]), langchain.Fence(ToolGate(run))
    tools = ToolNode([pay], handle_tool_errors=True, awrap_tool_call=fenced.awrap_tool_call)
    graph = StateGraph(langchain.FencedState)
    graph.add_sequence([("fence", fenced.before_model), ("model", model)]).add_node("tools", tools)
    graph.add_edge(START, "fence").add_conditional_edges("model", tools_condition).add_edge("tools", "fence")
    with pytest.raises(rescind.Revoked):
        await graph.compile().ainvoke({"messages": ["Pay"]})
    assert (script.requests, board.writes) == (1, [])


@pytest.mark.parametrize("way", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
async def test_openai_fences_an_agent_that_was_handed_to_even_after_a_restore(run, board, ledger, way):
    @agents.function_tool(needs_approval=True)
    def pay(cents: int) -> str:
        return board.write("paid")

    payer = agents.Agent("payer", model=OpenAIAgents([], [PAY]).model(), tools=[pay])
    model = ScriptedModel([[function_call("transfer_to_payer", {}, call_id="h")]])
    desk = agents.Agent("desk", model=model, handoffs=[way(payer)])
    payer.handoffs = [desk]
    saved = (await agents.Runner.run(fence(desk, ToolGate(run)), "Pay")).to_state().to_string()
    state = await agents.RunState.from_string(again := fence(desk, ToolGate(run)), saved)
    state.approve(state.get_interruptions()[0])
    await agents.Runner.run(again, state)
    assert (await ledger(), board.writes) == (["committed"], ["paid"])


async def test_openai_refuses_a_resume_whose_context_has_lost_the_stamp(run, board):
    @agents.function_tool(needs_approval=True)
    def pay(cents: int) -> str:
        return board.write("paid")

    agent = fence(agents.Agent("a", model=OpenAIAgents([], [PAY]).model(), tools=[pay]), ToolGate(run))
    saved = (await agents.Runner.run(agent, "Pay")).to_state().to_string()
    state = await agents.RunState.from_string(agent, saved, context_override={})
    state.approve(state.get_interruptions()[0])
    with pytest.raises(rescind.Conflict, match="does not say which version"):
        await agents.Runner.run(agent, state)
    assert board.writes == []


async def test_openai_keeps_the_agents_hooks_and_stamps_a_context_that_has_room(run):
    heard = []

    class Hooks(agents.AgentHooks):
        async def on_llm_start(self, *_):
            heard.append("request")

        async def on_end(self, *_):
            heard.append("end")

    @dataclass
    class Context:
        rescind: dict | None = None

    gate = ToolGate(run)
    agent = fence(agents.Agent("a", model=ScriptedModel([[assistant_message("done")]]), hooks=Hooks()), gate)
    with pytest.raises(rescind.Invalid, match="have a field 'rescind'"):
        await agents.Runner.run(agent, "?", context=object())
    await agents.Runner.run(agent, "?", context=(context := Context()))
    assert (heard, context.rescind) == (["request", "end"], gate.stamp)


async def test_openai_fences_a_hand_made_tool_within_an_agent_used_as_a_tool(run, board, ledger):
    async def invoke(context, arguments):
        return board.write(arguments)

    gate, pay = ToolGate(run), agents.FunctionTool("pay", "Pay", {}, invoke)
    payer = agents.Agent("payer", model=OpenAIAgents([], [PAY]).model(), tools=[pay])
    desk = agents.Agent("desk", model=OpenAIAgents([], [[("ask", {"input": "Pay"})]]).model())
    with pytest.raises(rescind.Invalid, match="'ask'"):
        fence(desk.clone(tools=[payer.as_tool("ask", "Ask")]), gate)
    await agents.Runner.run(fence(desk.clone(tools=[fence(payer, gate).as_tool("ask", "Ask")]), gate), "Pay")
    assert (await ledger(), len(board.writes)) == (["committed"], 1)
