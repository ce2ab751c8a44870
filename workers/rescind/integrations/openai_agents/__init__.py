"""A fence for agents of the OpenAI Agents SDK. Needs the `openai-agents` extra."""

import copy
import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from agents import Agent, AgentHooks, FunctionTool, Handoff, ModelResponse, RunContextWrapper, Tool
from agents.tool_context import ToolContext

from rescind import Invalid
from rescind.integrations._fencing import Fencing, in_body, stored_prompt
from rescind.integrations.openai_agents._history import History
from rescind.integrations.openai_agents._private import require_known
from rescind.integrations.openai_agents._stamps import Stamps
from rescind.integrations.openai_agents._tools import AgentConflict, gated
from rescind.tools import ToolGate
from rescind.tools._subagents.openai_agents import run_config
from rescind.tools._telling import trim

__all__ = ["fence"]

C = TypeVar("C")
# No hook tells of a request that has failed, so the oldest are forgotten.
_AT_ONCE = 256


def fence(
    agent: Agent[C], gate: ToolGate, *, from_version: int | None = None, unfenced: Iterable[str] = ()
) -> Agent[C]:
    """Copy an agent, and those that it hands off to, so that their tool calls pass through `gate`.

    Use it as in `Runner.run(fence(agent, gate), ...)`. After a stop, the next tool call or request to the
    model raises `Revoked`. `from_version` is an older version whose `RunState` may be resumed. `unfenced`
    names the hosted tools and MCP servers that may be used although the gate cannot see their calls.
    """
    if not isinstance(agent, Agent):
        raise Invalid(f"fence takes an Agent and then a gate, not {type(agent).__name__}")
    require_known()
    return _Copies(Fencing(gate, from_version, unfenced)).of(agent)


class _Copies:
    def __init__(self, fencing: Fencing) -> None:
        self._fencing, self._stamps = fencing, Stamps(fencing)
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
            tools = [self._fenced(tool) for tool in agent.tools]
            through_gate = {new.name for new, old in zip(tools, agent.tools, strict=True) if new is not old}
            made = agent.clone(tools=tools, hooks=_Hooks(self._stamps, agent.hooks, through_gate))
            self._made[id(agent)] = agent, made
            made.handoffs = [self.of(to) if isinstance(to, Agent) else self._via(to) for to in agent.handoffs]
        return self._made[id(agent)][1]

    def _fenced(self, tool: Tool) -> Tool:
        if isinstance(tool, FunctionTool) and not tool._is_agent_tool:
            return gated(tool, self._stamps)
        # An agent that pauses for an approval returns as if it had ended, so it cannot be one operation.
        inner = getattr(tool, "_agent_instance", None)
        if not isinstance(getattr(inner, "hooks", None), _Hooks):
            self._fencing.require_unfenced(tool.name)
        return tool

    def _via(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            gate = self._fencing.gate
            gate.check()
            if _runs_own_code(handoff) and not gate._tool(handoff.tool_name).read_only:
                await gate.unfenced([handoff.tool_name])
            return self.of(await handoff.on_invoke_handoff(context, arguments))

        made = copy.copy(handoff)
        made.on_invoke_handoff = hand_off
        # A restored `RunState` finds its agent through this, and must not find the original.
        if handoff._agent_ref and isinstance(target := handoff._agent_ref(), Agent):
            made._agent_ref = weakref.ref(self.of(target))
        return made


def _runs_own_code(handoff: Handoff[Any, Any]) -> bool:
    """False just for one that `agents.handoff` is seen to have made without a callback."""
    waiting: list[Any] = [handoff.on_invoke_handoff]
    while waiting:
        function = waiting.pop()
        if isinstance(function, functools.partial):
            waiting += function.func, *function.args
        elif inspect.isfunction(function) and function.__module__.startswith("agents."):
            captured = inspect.getclosurevars(function).nonlocals
            if "on_handoff" in captured:
                return captured["on_handoff"] is not None
    return True


class _Hooks(AgentHooks[Any]):
    def __init__(self, stamps: Stamps, own: Any, through_gate: set[str]) -> None:
        self._stamps, self._own, self._through_gate = stamps, own or AgentHooks(), through_gate
        self._history = History(stamps.fencing)
        # By the id of a run's context, which is kept so that the id stays its own: its request under way.
        self._requests: dict[int, tuple[object, list[Any]]] = {}
        for name in dir(AgentHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(self._own, name))

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[Any],
    ) -> None:
        self._stamps.before_request(context)
        await self._declare(agent)
        # This very list is what the SDK sends.
        await self._history.fill(input_items)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        self._requests[id(context)] = context, [system_prompt, input_items]
        trim(self._requests, _AT_ONCE)

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        self._stamps.after_response(context, agent, response)
        _, request = self._requests.pop(id(context), (None, None))
        # An agent that is used as a tool runs in the context of that call.
        await self._stamps.fencing.gate._told(
            request, agent.name if isinstance(context, ToolContext) else None
        )
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        # A restored run may begin with a tool that never passes the gate.
        if tool.name not in self._through_gate and self._stamps.is_outdated(context):
            raise AgentConflict(
                f"this call of {tool.name!r} is an earlier turn's. Run the agent on the new message",
                self._stamps.fencing.gate.stamp["version"],
            )
        if not isinstance(tool, FunctionTool) or tool.name in self._stamps.fencing.unfenced:
            await self._declare(agent)
        await self._own.on_tool_start(context, agent, tool)

    async def _declare(self, agent: Agent[Any]) -> None:
        fencing = self._stamps.fencing
        settings = agent.model_settings.resolve(getattr(run_config.get(), "model_settings", None))
        brought = *stored_prompt(agent.prompt), *in_body(settings.extra_body), *in_body(settings.extra_args)
        await fencing.gate.unfenced([*fencing.unfenced, *brought])
