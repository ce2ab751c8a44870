"""A chat agent in each framework. Its model follows a script, and it keeps its history as a backend would.

A script is a list of responses, and a response is a list of `(tool, arguments, call id)`. A function in a
response's place is awaited for it. `results` has each `(call id, text)` that the model was last sent.
"""

import itertools
import json

from agents import Agent as OpenAIAgent
from agents import RunConfig, Runner, function_tool
from agents.run import ModelInputData
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent, capture_run_messages
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from rescind.integrations import langchain, openai_agents, pydantic_ai


class _Agent:
    def __init__(self, *tools):
        self.tools, self.results, self.script = tools, [], []

    async def _respond(self, results):
        self.results = [(id, text if isinstance(text, str) else json.dumps(text)) for id, text in results]
        response = self.script.pop(0) if self.script else []
        return await response() if callable(response) else response

    def result(self, id):
        """The latest for a call id: the tool's own text, or else the status that stands for it."""
        text = dict(self.results)[id]
        return json.loads(text)["status"] if text.startswith("{") else text


class PydanticAI(_Agent):
    stored = b"[]"

    async def answer(self, gate, text, *script, instructions=None, forget=False, **options):
        async def model(messages, info):
            parts = (
                part for message in messages for part in message.parts if part.part_kind == "tool-return"
            )
            calls = await self._respond((part.tool_call_id, part.content) for part in parts)
            return ModelResponse([ToolCallPart(*call) for call in calls] or [TextPart("done")])

        def this_turn(messages):
            prompts = [
                n for n, m in enumerate(messages) if m.parts and m.parts[-1].part_kind == "user-prompt"
            ]
            return messages[prompts[-1] :]

        self.script, fence = list(script), pydantic_ai.Fence(gate, **options)
        with capture_run_messages() as messages:
            try:
                await Agent(FunctionModel(model), tools=self.tools).run(
                    text,
                    message_history=ModelMessagesTypeAdapter.validate_json(self.stored),
                    instructions=instructions,
                    capabilities=[fence, *([ProcessHistory(this_turn)] if forget else [])],
                )
            finally:
                self.stored = ModelMessagesTypeAdapter.dump_json(messages)


class LangChain(_Agent):
    def __init__(self, *tools):
        super().__init__(*tools)
        self.saver = InMemorySaver()

    def model(self):
        respond = self._respond

        class Model(BaseChatModel):
            _llm_type = "scripted"
            _generate = None

            def bind_tools(self, tools, **options):
                return self

            async def _agenerate(self, messages, *rest, **options):
                # Providers require that a result follows its call.
                for before, message in itertools.pairwise(messages):
                    assert message.type != "tool" or before.type in ("ai", "tool")
                calls = await respond(
                    (m.tool_call_id, m.content) for m in messages if isinstance(m, ToolMessage)
                )
                made = [{"name": name, "args": arguments, "id": id} for name, arguments, id in calls]
                return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=made))])

        return Model()

    async def answer(self, gate, text, *script, instructions=None, forget=False, **options):
        @wrap_model_call
        async def this_turn(request, handler):
            start = max(n for n, message in enumerate(request.messages) if message.type == "human")
            return await handler(request.override(messages=request.messages[start:]))

        self.script = list(script)
        middleware = [*([this_turn] if forget else []), langchain.Fence(gate, **options)]
        agent = create_agent(
            self.model(),
            self.tools,
            system_prompt=instructions,
            middleware=middleware,
            checkpointer=self.saver,
        )
        await agent.ainvoke(text and {"messages": [text]}, {"configurable": {"thread_id": "1"}})


class OpenAIAgents(_Agent):
    """It keeps the items that a stream has shown. With a `session`, the SDK keeps the history."""

    items, session = (), None

    def agent(self, instructions=None):
        async def model(call):
            outputs = (item for item in call.input if item.get("type") == "function_call_output")
            calls = await self._respond((item["call_id"], item["output"]) for item in outputs)
            made = [function_call(name, arguments, call_id=id) for name, arguments, id in calls]
            return made or [assistant_message("done")]

        tools = [function_tool(tool) for tool in self.tools]
        scripted = ScriptedModel([ModelStep(responder=model)] * 20)
        return OpenAIAgent("chat", instructions=instructions, model=scripted, tools=tools)

    async def answer(self, gate, text, *script, instructions=None, forget=False, **options):
        def this_turn(call):
            items = call.model_data.input
            start = max(n for n, item in enumerate(items) if item.get("role") == "user")
            return ModelInputData(items[start:], call.model_data.instructions)

        self.script, self.items = list(script), [*self.items, {"role": "user", "content": text}]
        streamed = Runner.run_streamed(
            openai_agents.fence(self.agent(instructions), gate, **options),
            text if self.session else list(self.items),
            session=self.session,
            run_config=RunConfig(
                tracing_disabled=True, call_model_input_filter=this_turn if forget else None
            ),
        )
        try:
            async for event in streamed.stream_events():
                if event.type == "run_item_stream_event":
                    self.items.append(event.item.to_input_item())
        finally:
            streamed.cancel()


AGENTS = [PydanticAI, LangChain, OpenAIAgents]
