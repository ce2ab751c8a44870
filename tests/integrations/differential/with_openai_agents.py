"""A conversation through the OpenAI Agents SDK."""

import asyncio
import base64
import json
from typing import Any

import agents
from agents.testing import assistant_message, function_call

from rescind.integrations.openai_agents import fence
from tests.integrations.differential.conversations import PAUSES, TOLD
from tests.integrations.differential.tools import raising
from tests.integrations.differential.values import PNG, shown

agents.set_trace_processors([])
agents.set_tracing_disabled(True)

_SIGNALS = dict(zip(TOLD, [raising(ValueError), raising(agents.ModelBehaviorError)], strict=True))


class OpenAIAgents:
    def __init__(self, script):
        self.script, self.history = script, []

    async def turn(self, turn, gate):
        history = [] if turn.afresh else self.history
        result = await _run(self.script, gate, [*history, {"role": "user", "content": turn.prompt}])
        self.history = result.to_input_list()
        return result.final_output


class _Model(agents.Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, model_settings, tools, *_, **__):
        offered = [shown((tool.name, tool.description, tool.params_json_schema)) for tool in tools]
        calls = self.script.answer([*offered, *map(shown, input)])
        # The SDK itself refuses an id that its input has. One that was trimmed away can come again.
        taken, made = {item.get("call_id") for item in input}, []
        for call in calls:
            id = f"{call.id} at {self.script.cue.step}" if call.id in taken else call.id
            made.append(function_call(call.tool, json.dumps(call.arguments), call_id=id))
        return agents.ModelResponse(made or [assistant_message("done")], agents.Usage(), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


async def _run(script, gate, given):
    agent = agents.Agent("clerk", model=_Model(script), tools=_tools(script, gate))
    agent = fence(agent, gate) if gate else agent
    config = agents.RunConfig(tool_not_found_behavior="return_error_to_model")
    while (result := await agents.Runner.run(agent, given, run_config=config)).interruptions:
        given = await agents.RunState.from_string(agent, result.to_state().to_string())
        for waiting in given.get_interruptions():
            # The SDK has no deferral, so those calls are the ones that a person turns down.
            rejected = script.cue.call(json.loads(waiting.arguments)["item"]).does == "defers"
            (given.reject if rejected else given.approve)(waiting)
    return result


def _tools(script, gate):
    def write(item: str, value: Any):
        return script.cue.act(item, value, _SIGNALS, _image)

    async def write_async(item: str, value: Any):
        await asyncio.sleep(0)
        return write(item, value)

    def charge(item: str, amount: float, currency: str = "EUR"):
        return write(item, (amount, currency))

    async def delegate(item: str):
        with script.delegating(item, gate) as inner:
            return (await _run(*inner, [{"role": "user", "content": item}])).final_output

    async def needs_approval(context, arguments, call_id):
        return script.cue.call(arguments["item"]).does in PAUSES

    def tool(function, **options):
        return agents.function_tool(function, strict_mode=False, use_docstring_info=False, **options)

    return [
        *(tool(function, needs_approval=needs_approval) for function in (write, write_async, charge)),
        tool(write, name_override="purge", failure_error_function=None),
        tool(delegate),
        tool(delegate, name_override="delegate_fenced"),
    ]


def _image():
    return agents.ToolOutputImage(image_url=f"data:image/png;base64,{base64.b64encode(PNG).decode()}")
