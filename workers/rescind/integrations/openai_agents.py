"""A fence for agents of the OpenAI Agents SDK. Needs the `openai-agents` extra."""

import asyncio
import copy
import functools
import json
import weakref
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, TypeVar

from agents import Agent, AgentHooks, AgentsException, FunctionTool, Handoff, RunContextWrapper, Tool
from agents.tool import (
    _FailureHandlingFunctionToolInvoker,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from rescind import Conflict, Invalid, RescindError, Revoked
from rescind.integrations._fencing import STAMP, Fencing, steady
from rescind.tools import TOOL_ERRORS, ToolGate

__all__ = ["fence"]

C = TypeVar("C")
_Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


# The runner turns whatever leaves a tool into a `UserError`, unless it is one of the SDK's own.
class _Revoked(Revoked, AgentsException):
    pass


class _Conflict(Conflict, AgentsException):
    pass


def fence(
    agent: Agent[C], gate: ToolGate, *, from_version: int | None = None, unfenced: Iterable[str] = ()
) -> Agent[C]:
    """A fenced copy of an agent, and of those that it hands off to: `Runner.run(fence(agent, gate), ...)`.

    `from_version` is an older version whose `RunState` may be resumed, and `unfenced` names the hosted
    tools and MCP servers that may be used although the gate does not see their calls.
    """
    if not isinstance(agent, Agent):
        raise Invalid(f"fence takes an Agent and then a gate, not {type(agent).__name__}")
    return _Copies(Fencing(gate, from_version, unfenced)).of(agent)


class _Copies:
    def __init__(self, fencing: Fencing) -> None:
        self._fencing = fencing
        # Handoffs may go in circles. The original is kept so that its id stays its own.
        self._made: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def of(self, agent: Agent[C]) -> Agent[C]:
        if id(agent) not in self._made:
            if isinstance(agent.hooks, _Hooks):
                raise Invalid(f"the agent {agent.name!r} is fenced already; fence the original for each run")
            for server in agent.mcp_servers:
                self._fencing.require_unfenced(server.name)
            if getattr(agent, "capabilities", None):  # A sandbox agent gets its tools as it runs.
                self._fencing.require_unfenced("sandbox")
            tools = [_fenced(tool, self._fencing) for tool in agent.tools]
            made = agent.clone(tools=tools, hooks=_Hooks(self._fencing, agent.hooks))
            self._made[id(agent)] = agent, made
            made.handoffs = [self.of(to) if isinstance(to, Agent) else self._via(to) for to in agent.handoffs]
        return self._made[id(agent)][1]

    def _via(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            self._fencing.gate.check()
            return self.of(await handoff.on_invoke_handoff(context, arguments))

        made = copy.copy(handoff)
        made.on_invoke_handoff = hand_off
        # A restored `RunState` finds its agent through this, and must not find the original.
        if handoff._agent_ref and isinstance(target := handoff._agent_ref(), Agent):
            made._agent_ref = weakref.ref(self.of(target))
        return made


class _Hooks(AgentHooks[Any]):
    def __init__(self, fencing: Fencing, own: Any) -> None:
        self._fencing, self._own = fencing, own or AgentHooks()
        for name in dir(AgentHooks):
            if name.startswith("on_") and name != "on_llm_start":
                setattr(self, name, getattr(self._own, name))

    async def on_llm_start(self, context: RunContextWrapper[Any], *rest: Any) -> None:
        # The context is the part of a `RunState` that is the application's to fill.
        if context.context is None:
            context.context = {}
        self._fencing.go_on(_stamp_of(context))
        if isinstance(context.context, MutableMapping):
            context.context[STAMP] = self._fencing.gate.stamp
        else:
            setattr(context.context, STAMP, self._fencing.gate.stamp)
        await self._own.on_llm_start(context, *rest)


def _stamp_of(wrapper: RunContextWrapper[Any]) -> Any:
    context = wrapper.context
    if context is None or isinstance(context, MutableMapping):
        return (context or {}).get(STAMP)
    if not hasattr(context, STAMP):
        raise Invalid(
            f"the context keeps the intent's version, so it must be a dict or have a field {STAMP!r}; "
            f"add `{STAMP}: dict | None = None` to {type(context).__name__}"
        )
    return getattr(context, STAMP)


def _fenced(tool: Tool, fencing: Fencing) -> Tool:
    if not isinstance(tool, FunctionTool) or tool._is_agent_tool:
        # An agent that pauses for an approval returns as if it had ended, so it cannot be one operation.
        inner = getattr(tool, "_agent_instance", None)
        if not isinstance(getattr(inner, "hooks", None), _Hooks):
            fencing.require_unfenced(tool.name)
        return tool

    async def failed(context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, RescindError):
            return None  # Which has the SDK raise it.
        return await maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=error
        )

    made = copy.copy(tool)
    # Applied within the operation, so that the model hears "unknown" rather than "timed out".
    made.timeout_seconds = None
    if isinstance(invoker := made.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
        # Beneath the SDK's error handling, which would make a failure look like a result.
        body = invoker._invoke_tool_impl
        invoker._invoke_tool_impl = functools.wraps(body)(_gated(tool, body, fencing))
        set_function_tool_failure_error_function(made, failed)
    else:
        made.on_invoke_tool = _gated(tool, invoker, fencing)
    return made


def _gated(tool: FunctionTool, body: _Invoke, fencing: Fencing) -> _Invoke:
    gate = fencing.gate

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        async def start() -> Any:
            async with asyncio.timeout(tool.timeout_seconds):
                return await body(context, text)

        try:
            fencing.go_on(stamp := _stamp_of(context))
            if stamp is None and fencing.from_version is None:
                raise Conflict(
                    "the run was resumed with a context that does not say which version it was made under. "
                    "Keep the context that was saved, or pass from_version",
                    gate.stamp["version"],
                )
            if (arguments := _arguments(tool, body, context, text)) is None:
                return "Nothing happened: the arguments must be a JSON object."
            return await gate.call(tool.qualified_name, arguments, start, call_id=context.tool_call_id)
        except TOOL_ERRORS as error:
            return json.dumps(gate.explain(error), ensure_ascii=False)
        except Revoked as stop:
            raise _Revoked(stop.intent, stop.cause, stop.unresolved, stop.kind) from None
        except Conflict as conflict:
            raise _Conflict(str(conflict), conflict.current_version) from None

    return invoke


def _arguments(
    tool: FunctionTool, body: _Invoke, context: ToolContext[Any], text: str
) -> dict[str, Any] | None:
    """Validated ahead of the gate: afterwards, a model's slip looks the same as an error within the tool."""
    prepare = getattr(body, "__agents_prepare_arguments__", None)
    if prepare and context._function_tool_arguments is None:
        context._function_tool_arguments = prepare(text, context.tool_name).owner(text, context.tool_name)
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        return None
    if not isinstance(arguments, dict):
        return None
    # Policy must see what the tool will get: validation turns "yes" into True.
    if prepared := context._function_tool_arguments:
        schema = tool.params_json_schema
        names = [name for name in schema.get("properties", {}) if name not in prepared.kwargs]
        if len(names) == len(prepared.args):
            validated = dict(zip(names, prepared.args, strict=True)) | prepared.kwargs
            return dict(steady(validated, arguments, schema))
    return arguments
