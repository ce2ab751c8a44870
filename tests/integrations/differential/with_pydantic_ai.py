"""A conversation through pydantic-ai."""

import asyncio
from typing import Any

import pydantic_ai
from pydantic_ai import RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from rescind.integrations.pydantic_ai import Fence
from tests.integrations.differential.tools import raising
from tests.integrations.differential.values import PNG, shown

_SENT = "part_kind", "tool_name", "tool_call_id", "outcome", "args", "content"


class PydanticAI:
    def __init__(self, script):
        self.script, self.history, self.version = script, [], None

    async def turn(self, turn, gate):
        agent = _agent(self.script, gate)
        fences = [Fence(gate, from_version=self.version)] if gate else []
        history = [] if turn.afresh else self.history
        result = await agent.run(turn.prompt, message_history=history, capabilities=fences)
        while isinstance(waiting := result.output, pydantic_ai.DeferredToolRequests):
            answers = pydantic_ai.DeferredToolResults(
                approvals={call.tool_call_id: True for call in waiting.approvals},
                calls={call.tool_call_id: "done elsewhere" for call in waiting.calls},
            )
            result = await agent.run(
                message_history=result.all_messages(), deferred_tool_results=answers, capabilities=fences
            )
        self.history, self.version = result.all_messages(), gate and gate.stamp["version"]
        return result.output


def _agent(script, gate):
    async def respond(messages, info):
        offered = [shown((t.name, t.description, t.parameters_json_schema)) for t in info.function_tools]
        parts = [shown([getattr(p, name, None) for name in _SENT]) for m in messages for p in m.parts]
        calls = script.answer(offered + parts)
        return ModelResponse([ToolCallPart(c.tool, c.arguments, c.id) for c in calls] or [TextPart("done")])

    def act(context, item, value):
        signals = {
            "refuses": raising(pydantic_ai.ToolFailed),
            "asks for a retry": raising(pydantic_ai.ModelRetry),
            "defers": raising(lambda _: pydantic_ai.CallDeferred()),
        }
        if not context.tool_call_approved:
            signals["asks for approval"] = raising(lambda _: pydantic_ai.ApprovalRequired())
        return script.cue.act(item, value, signals, _image)

    def write(context: RunContext, item: str, value: Any):
        return act(context, item, value)

    async def write_async(context: RunContext, item: str, value: Any):
        await asyncio.sleep(0)
        return act(context, item, value)

    def charge(context: RunContext, item: str, amount: float, currency: str = "EUR"):
        return act(context, item, (amount, currency))

    async def delegate(item: str):
        with script.delegating(item, gate) as (inner, its_gate):
            fences = [Fence(its_gate)] if its_gate else []
            return (await _agent(inner, its_gate).run(item, capabilities=fences)).output

    tools = {"purge": write, "delegate_fenced": delegate}
    tools |= {tool.__name__: tool for tool in (write, write_async, charge, delegate)}
    return pydantic_ai.Agent(
        FunctionModel(respond),
        tools=[pydantic_ai.Tool(tool, name=name) for name, tool in tools.items()],
        output_type=[str, pydantic_ai.DeferredToolRequests],
        retries=20,
    )


def _image():
    return pydantic_ai.BinaryContent(PNG, media_type="image/png")
