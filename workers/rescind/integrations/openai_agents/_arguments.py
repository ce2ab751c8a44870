"""An OpenAI function tool's arguments: validated ahead of the gate, and given to it as they were admitted."""

import functools
import json
from collections.abc import Mapping
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from agents import FunctionTool
from agents.tool_context import ToolContext

from rescind._values import Validated
from rescind.integrations._arguments import by_fields, was_written
from rescind.integrations._as_json import as_json
from rescind.integrations.openai_agents._private import PREPARE, schema_of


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
