"""The private names of the OpenAI Agents SDK that its fence leans on, each checked when a fence is built."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import agents
from agents import Agent, FunctionTool, function_tool, handoff
from agents import tool as tools
from agents.function_schema import FuncSchema

from rescind import Invalid

PREPARE = "__agents_prepare_arguments__"
IS_SYNC = "__agents_sync_function_tool__"


def require_known() -> None:
    """By what the SDK's own functions make, so that a name which is left behind unused does not pass."""

    def sample(cents: int) -> None: ...

    try:
        agent, tool = Agent("sample"), function_tool(sample)
    except Exception as error:
        raise _changed("function_tool") from error
    invoker: Any = tool.on_invoke_tool
    as_tool = functools.cache(lambda: agent.as_tool("sample", "A sample."))
    checks: dict[str, Callable[[], object]] = {
        "_FailureHandlingFunctionToolInvoker": lambda: is_handling(invoker),
        "_invoke_tool_impl": lambda: (
            inspect.iscoroutinefunction(invoker._invoke_tool_impl)
            and "_invoke_tool_impl" in type(invoker).__call__.__code__.co_names
        ),
        PREPARE: lambda: (
            getattr(invoker._invoke_tool_impl, PREPARE)("{}", "").owner('{"cents": 5}', "").args == [5]
        ),
        "_prepare_arguments": lambda: (
            "cents" in schema_of(getattr(invoker._invoke_tool_impl, PREPARE)("{}", "")).signature.parameters
        ),
        IS_SYNC: lambda: getattr(invoker, IS_SYNC),
        "_function_tool_arguments": lambda: (
            "_function_tool_arguments" in invoker._invoke_tool_impl.__code__.co_names
        ),
        "_is_agent_tool": lambda: as_tool()._is_agent_tool and not tool._is_agent_tool,
        "_agent_instance": lambda: as_tool()._agent_instance is agent,
        "_agent_ref": lambda: handoff(agent)._agent_ref() is agent,  # type: ignore[misc]
    }
    for name in (
        "maybe_invoke_function_tool_failure_error_function",
        "set_function_tool_failure_error_function",
    ):
        checks[name] = functools.partial(getattr, tools, name)
    for name, holds in checks.items():
        with contextlib.suppress(Exception):
            if holds():
                continue
        raise _changed(name)


def _changed(name: str) -> Invalid:
    return Invalid(
        f"openai-agents {agents.__version__} has changed `{name}`, so its tools cannot be fenced. "
        "Install a version that this release of Rescind is tested with"
    )


def schema_of(prepared: Any) -> FuncSchema:
    """Of the function that these arguments are for. A strict JSON schema does not have all its defaults."""
    schema: FuncSchema = inspect.getclosurevars(prepared.owner).nonlocals["schema"]
    return schema


def is_handling(invoker: object) -> bool:
    """Whether it is the SDK's own, which turns a tool's error into a result."""
    return isinstance(invoker, tools._FailureHandlingFunctionToolInvoker)


def runs_in_a_thread(tool: FunctionTool) -> bool:
    return bool(getattr(tool.on_invoke_tool, IS_SYNC, False))
