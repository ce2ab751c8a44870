"""One function tool of the OpenAI Agents SDK, with its calls passing the gate."""

import asyncio
import copy
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from agents import AgentsException, FunctionTool, ItemHelpers, RunContextWrapper
from agents import tool as tools
from agents.tool_context import ToolContext
from pydantic import BaseModel

from rescind import Conflict, RescindError, Revoked
from rescind.integrations._fencing import require_run
from rescind.integrations.openai_agents._arguments import arguments_of, hand_over
from rescind.integrations.openai_agents._private import is_handling, runs_in_a_thread
from rescind.integrations.openai_agents._stamps import Stamps
from rescind.tools import TOOL_ERRORS, _advice
from rescind.tools._body import Body, Handled
from rescind.tools._subagents.openai_agents import AgentRevoked

_Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


class _Conflict(Conflict, AgentsException):
    """The runner turns whatever leaves a tool into a `UserError`, unless it is one of the SDK's own."""


def gated(tool: FunctionTool, stamps: Stamps) -> FunctionTool:
    async def failed(context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, RescindError) and not _advice.is_the_tools(error):
            return None  # Which has the SDK raise it.
        return await tools.maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=error
        )

    made = copy.copy(tool)
    # Applied within the operation, so that the model hears "unknown" rather than "timed out".
    if not stamps.fencing.gate._tool(tool.qualified_name).read_only:
        made.timeout_seconds = None
    invoker: Any = made.on_invoke_tool
    if is_handling(invoker):
        # Beneath the SDK's error handling, which would make a failure look like a result.
        body = invoker._invoke_tool_impl
        invoker._invoke_tool_impl = functools.wraps(body)(_invoke(tool, made, body, stamps))
        tools.set_function_tool_failure_error_function(made, failed)
    else:
        made.on_invoke_tool = _invoke(tool, made, invoker, stamps)
    return made


def _invoke(tool: FunctionTool, made: FunctionTool, function: _Invoke, stamps: Stamps) -> _Invoke:
    gate = stamps.fencing.gate

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        async def start() -> Any:
            hand_over(arguments, context)
            async with asyncio.timeout(None if made.timeout_seconds else tool.timeout_seconds):
                return require_run(await function(context, text))

        body = Body(start, threaded=runs_in_a_thread(tool), record=functools.partial(_recorded, context))
        try:
            stamps.before_tool(context)
            arguments, position = arguments_of(tool, function, context, text), stamps.position(context)
            return await gate.call(
                tool.qualified_name, arguments, body, call_id=context.tool_call_id, position=position
            )
        except Handled as handled:
            return handled.result
        except Revoked as stop:
            raise AgentRevoked.of(stop) from None
        except (Conflict, *TOOL_ERRORS) as error:
            if _advice.is_the_tools(error):
                raise
            if isinstance(error, Conflict):
                raise _Conflict(str(error), error.current_version) from None
            return json.dumps(gate.explain(error), ensure_ascii=False)

    return invoke


def _recorded(context: ToolContext[Any], result: Any) -> Any:
    """What has the SDK show the model the same again. It prints any object but an image or a file."""
    if context.tool_call is None or _is_json(result):
        return result
    shown = ItemHelpers.tool_call_output_item(context.tool_call, result)["output"]
    if isinstance(shown, str):
        return shown
    parts = result if isinstance(result, list | tuple) else [result]
    return [
        part.model_dump(mode="json", exclude_none=True) if isinstance(part, BaseModel) else part
        for part in parts
    ]


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(part) for key, part in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in (str, int, float, bool, type(None))
