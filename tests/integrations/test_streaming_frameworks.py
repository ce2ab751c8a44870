"""The manual's recipe for each framework, streamed by a real server and stopped at every kind of point."""

import asyncio
import json
import logging
import re
import secrets
from contextlib import aclosing
from functools import partial

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver
from openai.types.responses import ResponseTextDeltaEvent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from rescind.integrations.streaming import TurnStream
from rescind.tools import operation
from rescind_controlplane.devtools.demo.bank_client import post
from tests.support.chats import Chat
from tests.support.harness import forever, until
from tests.support.paths import ROOT
from tests.support.streams import serving

PAGE = (ROOT / "docs/integrations/streaming.md").read_text()
PAYS = {"first token": False, "mid-text": False, "mid-tool": True, "after the tool": True}


class Script:
    """Says two words, pays, and says two more. It stays at `point` until it is cancelled."""

    def __init__(self, bank):
        self.bank, self.streaming = bank, 0

    def begin(self, point):
        self.point, self.order, self.requests = point, secrets.token_hex(4), []
        self.reached, self.released = asyncio.Event(), asyncio.Event()

    async def at(self, point):
        if point == self.point:
            self.reached.set()
            await (self.released.wait() if point == "mid-tool" else forever())

    async def stream(self, request):
        """Yields words, and then perhaps the arguments of a call."""
        self.requests.append(str(request))
        self.streaming += 1
        try:
            while self.point == "flood":
                yield "word " * 2000
                await asyncio.sleep(0.001)
            first = len(self.requests) == 1
            await self.at("first token" if first else "")
            yield "One " if first else "Three "
            await self.at("mid-text" if first else "after the tool")
            yield "two " if first else "four"
            if first:
                yield {"order": self.order}
        finally:
            self.streaming -= 1

    def tool(self):
        async def pay(order: str) -> str:
            """Pay for an order."""
            await self.at("mid-tool")
            charge = {"key": operation().idempotency_key, "attempt": 1, "order": order, "cents": 500}
            return await asyncio.to_thread(post, self.bank.port, "/charges", **charge)

        return pay


def with_pydantic_ai(script, world):
    async def stream(messages, info):
        async with aclosing(script.stream(messages)) as parts:
            async for part in parts:
                yield part if isinstance(part, str) else {1: DeltaToolCall("pay", json.dumps(part))}

    agent = pydantic_ai.Agent(FunctionModel(stream_function=stream), tools=[script.tool()])
    return {"agent": agent, "histories": {}}


def with_langchain(script, world):
    class Model(BaseChatModel):
        _llm_type = property(lambda self: "scripted")

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, *arguments, **options):
            raise AssertionError("the model was not streamed")

        async def _astream(self, messages, *arguments, **options):
            async with aclosing(script.stream(messages)) as parts:
                async for part in parts:
                    call = {"name": "pay", "args": json.dumps(part), "id": script.order, "index": 0}
                    fields = {"content": part} if isinstance(part, str) else {"tool_call_chunks": [call]}
                    yield ChatGenerationChunk(message=AIMessageChunk(**{"content": ""} | fields))

    return {"model": Model(), "tools": [script.tool()], "checkpointer": InMemorySaver(), "INSTRUCTIONS": ""}


def with_openai_agents(script, world):
    class Model(ScriptedModel):
        async def stream_response(self, *arguments, **options):
            output = [assistant_message("Said.", item_id=secrets.token_hex(4))]
            async with aclosing(script.stream((arguments, options))) as parts:
                async for part in parts:
                    if isinstance(part, str):
                        yield ResponseTextDeltaEvent.model_construct(
                            type="response.output_text.delta", delta=part
                        )
                    else:
                        output.append(function_call("pay", part, call_id=script.order))
            self.enqueue(output)
            yield [event async for event in super().stream_response(*arguments, **options)][-1]

    agents.set_tracing_disabled(True)
    world.callback((session := agents.SQLiteSession("chat")).close)
    agent = agents.Agent("clerk", instructions="", model=Model(), tools=[agents.function_tool(script.tool())])
    return {"agent": agent, "session_of": lambda chat: session}


FRAMEWORKS = {
    "pydantic-ai": with_pydantic_ai,
    "LangChain": with_langchain,
    "OpenAI Agents SDK": with_openai_agents,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_every_stop_ends_the_stream_cleanly_and_the_chat_goes_on(world, bank, caplog, framework):
    script, client = Script(bank), await world.connect(turns=True)
    other_replica = Chat(world, await world.connect(turns=True))
    names = FRAMEWORKS[framework](script, world) | {"TOOLS": {}}
    exec(re.search(f"### {framework}\n.*?```py\n(.*?)```", PAGE, re.DOTALL)[1], names)
    said = []

    def message(point):
        script.begin(point)
        said.append(text := f"Message {len(said)}.")
        return text, partial(names["answer"], text=text)

    async with serving(world, client) as site:
        for reason in ["stopped", "interrupted"] * 2:
            for point, pays in PAYS.items():
                reader = site.send(*message(point))
                await until(lambda: script.reached.is_set() or reader.task.done())  # noqa: B023
                if reason == "stopped":
                    await other_replica.stop(await reader.turn())
                else:
                    await other_replica.say("Wait", wait=0)
                script.released.set()
                end = await reader.end()
                actions = [{"name": "pay", "state": "committed"}] * pays
                assert (end["reason"], end["actions"], end["certain"]) == (reason, actions, True), point
                assert bank.paid(script.order) == [500] * pays
                await until(lambda: not script.streaming)

        # The stop finds the generator at its `yield`, waiting for a reader that takes nothing.
        async with TurnStream(client, site.chat, *message("flood")) as events:
            await until(lambda: events._buffer._bytes >= 64 * 1024)
            assert (await other_replica.stop(wait=20)).runs.stopped == 1
            await until(lambda: not script.streaming)
            assert json.loads([event async for event in events][-1])["reason"] == "stopped"

        reader = site.send(*message(None))
        assert (await reader.end())["reason"] == "finished"
    assert "".join(reader.items) == "One two Three four"
    assert bank.paid(script.order) == [500]
    assert [text for text in said if text not in script.requests[0]] == []
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_a_stop_ends_the_model_request_of_a_langchain_stream_in_a_plain_turn(world, bank):
    from langchain.agents import create_agent

    from rescind.integrations.langchain import Fence
    from rescind.tools import ToolGate

    script, chat = Script(bank), Chat(world, await world.connect(turns=True))
    script.begin("mid-text")
    parts = with_langchain(script, world)

    async def work(turn):
        agent = create_agent(parts["model"], parts["tools"], middleware=[Fence(ToolGate(turn))])
        async for _ in agent.astream({"messages": ["hi"]}, stream_mode="messages"):
            pass

    sent = chat.send("hi", work)
    await script.reached.wait()
    await chat.stop()
    assert (await sent.task).kind == "cancelled"
    await until(lambda: not script.streaming)
