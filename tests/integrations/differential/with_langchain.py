"""A conversation through LangChain's `create_agent`, with `ainvoke` or with `invoke`."""

import asyncio
import base64
from typing import Any

import langsmith
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, interrupt
from pydantic import create_model

from rescind.integrations._fencing import FILLED
from rescind.integrations.langchain import Fence
from tests.integrations.differential.conversations import DELEGATES, PAUSES, TOLD
from tests.integrations.differential.tools import raising
from tests.integrations.differential.values import PNG, shown

langsmith.configure(enabled=False)

_SIGNALS = dict.fromkeys(TOLD, raising(ToolException)) | dict.fromkeys(PAUSES, interrupt)
_SENT = "type", "name", "tool_call_id", "status", "tool_calls", "content"
# Inferring them for each new agent would take most of the test's time.
_SCHEMAS = {
    **dict.fromkeys(["write", "write_async", "purge"], create_model("Write", item=str, value=Any)),
    **dict.fromkeys(DELEGATES, create_model("Delegate", item=str)),
    "charge": create_model("Charge", item=str, amount=float, currency=(str, "EUR")),
}


class LangChain:
    sync = False

    def __init__(self, script):
        # The saver's own format has no room for a huge integer.
        self.saver = InMemorySaver(serde=JsonPlusSerializer(pickle_fallback=True))
        self.script, self.thread, self.version = script, 0, None

    async def turn(self, turn, gate):
        self.thread += turn.afresh
        agent = _agent(self.script, gate, self.sync, self.saver, self.version)
        self.version = gate and gate.stamp["version"]
        given, config = {"messages": [turn.prompt]}, {"configurable": {"thread_id": str(self.thread)}}
        while True:
            running = asyncio.to_thread(agent.invoke, given, config) if self.sync else None
            state = await (running or agent.ainvoke(given, config))
            if "__interrupt__" not in state:
                return state["messages"][-1].text
            given = Command(resume={waiting.id: "go on" for waiting in state["__interrupt__"]})


class LangChainSync(LangChain):
    sync = True


class _Model(BaseChatModel):
    script: Any
    offered: Any = ()
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self.model_copy(update={"offered": [shown((t.name, t.description)) for t in tools]})

    def _generate(self, messages, *_, **__):
        # After an error, the bare agent sends calls with no result, which a real provider refuses.
        own = (message for message in messages if FILLED not in message.response_metadata)
        sent = [shown([getattr(message, name, None) for name in _SENT]) for message in own]
        calls = self.script.answer([*self.offered, *sent])
        made = [{"name": call.tool, "args": call.arguments, "id": call.id} for call in calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("done", tool_calls=made))])


def _agent(script, gate, sync, saver=False, from_version=None):
    def write(item: str, value: Any):
        return script.cue.act(item, value, _SIGNALS, _image)

    async def write_async(item: str, value: Any):
        await asyncio.sleep(0)
        return write(item, value)

    def charge(item: str, amount: float, currency: str = "EUR"):
        return write(item, (amount, currency))

    def delegate(item: str):
        with script.delegating(item, gate) as inner:
            return _agent(*inner, sync).invoke({"messages": [item]})["messages"][-1].text

    async def delegate_async(item: str):
        with script.delegating(item, gate) as inner:
            return (await _agent(*inner, sync).ainvoke({"messages": [item]}))["messages"][-1].text

    functions = {
        "write": (write, None),
        "write_async": (write, None) if sync else (None, write_async),
        "charge": (charge, None),
        "purge": (write, None),
        "delegate": (delegate, delegate_async),
        "delegate_fenced": (delegate, delegate_async),
    }
    tools = [
        StructuredTool.from_function(*pair, name, name, args_schema=_SCHEMAS[name], handle_tool_error=True)
        for name, pair in functions.items()
    ]
    fences = [Fence(gate, from_version=from_version)] if gate else []
    return create_agent(_Model(script=script), tools, middleware=fences, checkpointer=saver)


def _image():
    return [{"type": "image", "base64": base64.b64encode(PNG).decode(), "mime_type": "image/png"}]
