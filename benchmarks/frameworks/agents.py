"""The same scripted agent in each framework, with that framework's own cancel, approval and checkpoint."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import agents
import langsmith
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from langgraph.types import Command
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from rescind.integrations import langchain, openai_agents
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import ToolGate

# Nothing is exported, whatever the environment says. pydantic-ai traces only when it is asked to.
agents.set_trace_processors([])
agents.set_tracing_disabled(True)
langsmith.configure(enabled=False)

# The calls that the model makes at once: each a tool's name and its arguments.
Turn = Sequence[tuple[str, dict[str, Any]]]


@dataclass
class Scripted:
    """`run` goes on until the agent ends, is stopped or needs an approval; `checkpoint` then resumes it."""

    tools: Sequence[Callable[..., Any]]
    turns: Sequence[Turn]
    gate: ToolGate | None = None
    needs_approval: Sequence[str] = ()
    timeout: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    checkpoint: Any = None
    # The tools' results, as the framework has them when `run` ends.
    results: list[str] = field(default_factory=list)
    requests: int = 0

    def next_calls(self, answered: set[str]) -> list[tuple[str, dict[str, Any], str]]:
        self.requests += 1
        for number, turn in enumerate(self.turns):
            if f"call-{number}-0" not in answered:
                return [(name, arguments, f"call-{number}-{n}") for n, (name, arguments) in enumerate(turn)]
        return []


class PydanticAI(Scripted):
    name = "pydantic-ai"
    _draining = False

    def model(self) -> FunctionModel:
        async def respond(messages: list[Any], _: object) -> ModelResponse:
            answered = {getattr(part, "tool_call_id", "") for message in messages for part in message.parts}
            return ModelResponse(
                [ToolCallPart(*call) for call in self.next_calls(answered)] or [TextPart("done")]
            )

        return FunctionModel(respond)

    async def run(self, checkpoint: Any = None) -> None:
        tools = [
            pydantic_ai.Tool(f, requires_approval=f.__name__ in self.needs_approval, timeout=self.timeout)
            for f in self.tools
        ]
        agent = pydantic_ai.Agent(
            self.model(), tools=tools, output_type=[str, pydantic_ai.DeferredToolRequests]
        )
        given: dict[str, Any] = {"user_prompt": "Pay"}
        if checkpoint:
            given = {
                "message_history": ModelMessagesTypeAdapter.validate_json(checkpoint[0]),
                "deferred_tool_results": pydantic_ai.DeferredToolResults(
                    approvals=dict.fromkeys(checkpoint[1], True)
                ),
            }
        fences = [Fence(self.gate, **self.options)] if self.gate else []
        try:
            async with agent.iter(**given, capabilities=fences) as self._run:
                unsent = []
                async for node in self._run:
                    if self._draining and agent.is_model_request_node(node):
                        unsent = [node.request]
                        break
                messages = [*self._run.all_messages(), *unsent]
        except pydantic_ai.RunCancelled as cancelled:
            messages = cancelled.all_messages()
        kinds = "tool-return", "retry-prompt"
        self.results = [str(p.content) for m in messages for p in m.parts if p.part_kind in kinds]
        if (result := self._run.result) and isinstance(result.output, pydantic_ai.DeferredToolRequests):
            waiting = [call.tool_call_id for call in result.output.approvals]
            self.checkpoint = result.all_messages_json(), waiting

    def stop(self, gently: bool) -> None:
        self._draining = gently
        if not gently:
            self._run.cancel()


class _ChatModel(BaseChatModel):
    script: Any
    _llm_type = "scripted"

    def bind_tools(self, tools: Any, **_: Any) -> "_ChatModel":
        return self

    def _generate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
        calls = self.script.next_calls({getattr(message, "tool_call_id", "") for message in messages})
        calls = [{"name": name, "args": arguments, "id": id} for name, arguments, id in calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("done", tool_calls=calls))])


class LangChain(Scripted):
    name = "LangChain"

    def model(self) -> BaseChatModel:
        return _ChatModel(script=self)

    async def run(self, checkpoint: Any = None) -> None:
        @wrap_tool_call
        async def time_limit(request: Any, handler: Any) -> Any:
            try:
                return await asyncio.wait_for(handler(request), self.timeout)
            except TimeoutError:
                return ToolMessage("Timed out.", tool_call_id=request.tool_call["id"], status="error")

        middleware = [HumanInTheLoopMiddleware(dict.fromkeys(self.needs_approval, True))]
        middleware += [langchain.Fence(self.gate, **self.options)] if self.gate else []
        middleware += [time_limit] if self.timeout else []
        saver, thread = checkpoint or InMemorySaver(), {"configurable": {"thread_id": "1"}}
        tools = [tool(f, description=f.__name__) for f in self.tools]
        agent = create_agent(self.model(), tools, middleware=middleware, checkpointer=saver)
        given: Any = {"messages": ["Pay"]}
        if checkpoint:
            waiting = (await agent.aget_state(thread)).interrupts
            given = Command(resume={"decisions": [{"type": "approve"}]}) if waiting else None
        self._control, self._task = RunControl(), asyncio.current_task()
        try:
            with contextlib.suppress(GraphDrained):
                await agent.ainvoke(given, thread, durability="sync", control=self._control)
        finally:
            state = await agent.aget_state(thread)
            self.results = [m.text for m in state.values.get("messages", []) if isinstance(m, ToolMessage)]
        self.checkpoint = saver if state.interrupts else None

    def stop(self, gently: bool) -> None:
        if gently:
            self._control.request_drain()
        else:
            self._task.cancel()


class OpenAIAgents(Scripted):
    name = "OpenAI Agents"

    def model(self) -> ScriptedModel:
        def respond(request: Any) -> list[Any]:
            calls = self.next_calls({item.get("call_id") for item in request.input})
            made = [function_call(name, arguments, call_id=id) for name, arguments, id in calls]
            return made or [assistant_message("done")]

        return ScriptedModel([ModelStep.respond(respond)] * (len(self.turns) + 1))

    async def run(self, checkpoint: Any = None) -> None:
        tools = [
            agents.function_tool(f, needs_approval=f.__name__ in self.needs_approval, timeout=self.timeout)
            for f in self.tools
        ]
        agent = agents.Agent("payer", model=self.model(), tools=tools)
        agent = openai_agents.fence(agent, self.gate, **self.options) if self.gate else agent
        given: Any = "Pay"
        if checkpoint:
            given = await agents.RunState.from_string(agent, checkpoint)
            for waiting in given.get_interruptions():
                given.approve(waiting)
        result = self._result = agents.Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        self.results = [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]
        self.checkpoint = result.to_state().to_string() if result.interruptions else None

    def stop(self, gently: bool) -> None:
        self._result.cancel("after_turn" if gently else "immediate")


FRAMEWORKS = PydanticAI, LangChain, OpenAIAgents
