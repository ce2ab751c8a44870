"""A LangChain tool's arguments: validated ahead of the gate, and given to the tool as they were admitted."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest
from pydantic import BaseModel, ValidationError, create_model

from rescind._values import Validated
from rescind.integrations._arguments import by_fields, has_generated
from rescind.integrations._as_json import as_json


def arguments_of(request: ToolCallRequest) -> Mapping[str, Any] | None:
    """None for a model's slip, which after the gate would look the same as an error within the tool."""
    written, tool = request.tool_call["args"], request.tool
    assert tool is not None
    shown, whole = tool.tool_call_schema, tool.args_schema
    if not (isinstance(shown, type) and isinstance(whole, type) and issubclass(whole, BaseModel)):
        return written
    assert issubclass(shown, BaseModel)
    # Only the whole schema has the tool's validators, but it also asks for any injected arguments.
    injected = frozenset(whole.model_fields.keys() - shown.model_fields.keys())
    try:
        model = first = (shown if injected else whole).model_validate(written)
    except ValidationError:
        return None
    if injected:
        # A validator may need what is injected.
        with contextlib.suppress(Exception):
            model = _without(whole, injected).model_validate(written)
    # The framework does not pass on an excluded field.
    fields = {name: f for name, f in whole.model_fields.items() if name not in injected and not f.exclude}
    values = {name: value for name, value in model if name in fields or name not in whole.model_fields}
    json = functools.partial(as_json, first, written, {})
    return by_fields(values, written, fields, model.model_fields_set, json)


def parsing_to(admitted: Validated, tool: BaseTool) -> Callable[..., Any]:
    """The tool validates its input again, which would generate other ids and times than were admitted."""
    generated = [name for name in admitted if has_generated(admitted, name)]

    def parse(*args: Any, **kwargs: Any) -> Any:
        parsed = tool._parse_input(*args, **kwargs)
        if not isinstance(parsed, dict):
            return parsed
        return parsed | {name: admitted[name] for name in generated if name in parsed}

    return parse


@functools.lru_cache(maxsize=256)
def _without(whole: type[BaseModel], injected: frozenset[str]) -> type[BaseModel]:
    optional: dict[str, Any] = dict.fromkeys(injected, (Any, None))
    return create_model(whole.__name__, __base__=whole, **optional)
