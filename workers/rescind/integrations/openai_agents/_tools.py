"""One function tool of the OpenAI Agents SDK, with its calls passing the gate."""

import asyncio
import copy
import functools
import json
from collections.abc import Awaitable, Callable, Mapping
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from agents import AgentsException, FunctionTool, ItemHelpers, RunContextWrapper
from agents import tool as tools
from agents.tool_context import ToolContext
from pydantic import BaseModel

from rescind import Conflict, RescindError, Revoked
from rescind._values import Validated
from rescind.integrations._arguments import by_fields, was_written
from rescind.integrations._as_json import as_json
from rescind.integrations._fencing import digest, require_run
from rescind.integrations.openai_agents._private import PREPARE, is_handling, runs_in_a_thread, schema_of
from rescind.integrations.openai_agents._stamps import Stamps
from rescind.tools import TOOL_ERRORS, _advice
from rescind.tools._body import Handled
from rescind.tools._linked import ModelCall
from rescind.tools._subagents.openai_agents import AgentRevoked

_Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


class AgentConflict(Conflict, AgentsException):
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

        try:
            call = stamps.missing(context, context.tool_call.arguments if context.tool_call else text)
            gate.check()
            if stamps.is_outdated(context):
                [filled] = await gate._fill([call], wait=True)
                gate._expect(filled)
                return json.dumps(filled.words, ensure_ascii=False)
            stamps.require_stamp(context)
            arguments, position = arguments_of(tool, function, context, text), stamps.position(context)
            body = ModelCall(
                start,
                threaded=runs_in_a_thread(tool),
                record=functools.partial(_recorded, context),
                call=call.call,
                response=digest(position),
                agent=context.agent and context.agent.name,
            )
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
                raise AgentConflict(str(error), error.current_version) from None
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


def arguments_of(
    tool: FunctionTool, function: object, context: ToolContext[Any], text: str
) -> Mapping[str, Any]:
    """After the gate, a model's slip would look the same as an error within the tool."""
    prepare = getattr(function, PREPARE, None)
    if prepare and context._function_tool_arguments is None:
        context._function_tool_arguments = prepare(text, context.tool_name).owner(text, context.tool_name)
    try:
        written = json.loads(text or "{}")
    except ValueError:
        written = None
    if not isinstance(written, dict):
        # A tool that was built by hand takes whatever the model wrote.
        return {"input": text}
    if not (prepared := context._function_tool_arguments):
        return written
    # Policy must see what the tool will get: validation turns "yes" into True.
    bound, shown = _bound(prepared)
    declared = schema_of(prepared).params_pydantic_model.model_fields
    values = {shown[name]: value for name, value in bound.arguments.items()}
    fields = {shown[name]: declared[name] for name in bound.arguments}
    given = [shown[name] for name in bound.arguments if was_written(name, declared[name], written)]
    schema = tool.params_json_schema
    names = [name for name in schema.get("properties", {}) if name not in prepared.kwargs]
    keyed_on = written
    if len(names) == len(prepared.args):
        keyed_on = dict(zip(names, prepared.args, strict=True)) | prepared.kwargs
    return by_fields(values, written, fields, given, functools.partial(as_json, keyed_on, written, schema))


def hand_over(admitted: Mapping[str, Any], context: ToolContext[Any]) -> None:
    """An attempt that repeats an earlier one has that one's generated values."""
    if isinstance(admitted, Validated) and (prepared := context._function_tool_arguments):
        bound, shown = _bound(prepared)
        bound.arguments.update({name: admitted[shown[name]] for name in bound.arguments})
        prepared.args, prepared.kwargs = list(bound.args), bound.kwargs


def _bound(prepared: Any) -> tuple[BoundArguments, dict[str, str]]:
    """With the name that the model knows each by."""
    schema = schema_of(prepared)
    parameters: list[Parameter] = list(schema.signature.parameters.values())[schema.takes_context :]
    bound = Signature(parameters).bind(*prepared.args, **prepared.kwargs)
    bound.apply_defaults()
    aliases = {name: f.validation_alias for name, f in schema.params_pydantic_model.model_fields.items()}
    return bound, {name: alias if isinstance(alias, str) else name for name, alias in aliases.items()}
