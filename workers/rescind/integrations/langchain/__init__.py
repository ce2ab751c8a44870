"""A fence for LangChain's agents and LangGraph's tool nodes. Needs the `langchain` extra."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import INVALID_TOOL_NAME_ERROR_TEMPLATE, ToolCallRequest
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from rescind import RescindError, ResultLost
from rescind.integrations._fencing import STAMP, Fencing, digest, hosted, in_body, new_position
from rescind.integrations.langchain._arguments import arguments_of
from rescind.integrations.langchain._tools import Observed, Reached, is_ordinary, runs_in_a_thread
from rescind.tools import TOOL_ERRORS, ToolGate, _advice
from rescind.tools._body import Body, Handled

__all__ = ["Fence", "FencedState"]

_Result = ToolMessage | Command[Any]


class FencedState(AgentState[Any]):
    """An agent's state, with a field `rescind` for the version of the intent that it was made under."""

    rescind: NotRequired[dict[str, Any]]


class Fence(AgentMiddleware[FencedState, Any, Any]):
    """Middleware that passes an agent's tool calls through a `ToolGate`.

    Put it last, as in `create_agent(model, tools, middleware=[..., Fence(gate)])`. After a stop, the next
    tool call or request to the model raises `Revoked`. `from_version` is an older version whose thread may be
    resumed. `unfenced` has the names or types of a provider's tools that may be used although the gate cannot
    see them.
    """

    state_schema = FencedState

    def __init__(
        self, gate: ToolGate, *, from_version: int | None = None, unfenced: Iterable[str] = ()
    ) -> None:
        self._fencing, self._gate = Fencing(gate, from_version, unfenced), gate

    def before_model(self, state: FencedState, runtime: object = None) -> dict[str, Any]:
        """Check the token and stamp the state.

        In a graph of your own, make this a node ahead of the model's.
        """
        self._check_and_resume(state)
        self._gate.unfenced_sync(self._fencing.unfenced)
        return {STAMP: self._gate.stamp | {"position": new_position()}}

    async def abefore_model(self, state: FencedState, runtime: object = None) -> dict[str, Any]:
        """The async form of `before_model`."""
        await self._gate.unfenced(self._fencing.unfenced)
        return self.before_model(state)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Check the token, and declare the provider's own tools, before LangChain asks the model."""
        self._gate.unfenced_sync(self._unfenced_in(request))
        return handler(request)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """The async form of `wrap_model_call`."""
        await self._gate.unfenced(self._unfenced_in(request))
        return await handler(request)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        """Pass one tool call through the gate. A refusal or an unknown outcome becomes the tool's message."""
        self._fencing.before_tool(_field(request.state, STAMP))
        if request.tool is None:
            return _no_such_tool(request)
        call, arguments = request.tool_call, arguments_of(request)
        observed = Observed(request, arguments)
        if arguments is None and is_ordinary(request.tool):
            with contextlib.suppress(Reached):
                return handler(Observed(request, runs=False).request)
        body = Body(lambda: observed.judge(handler(observed.request)), record=_recorded)
        try:
            result = self._gate.call_sync(
                call["name"], arguments or call["args"], body, **self._which(request)
            )
        except (Handled, *TOOL_ERRORS) as error:
            return self._explain(call, error)
        return _restore(call, result)  # type: ignore[no-any-return]

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        """The async form of `wrap_tool_call`."""
        self._fencing.before_tool(_field(request.state, STAMP))
        if request.tool is None:
            return _no_such_tool(request)
        call, arguments = request.tool_call, arguments_of(request)
        observed = Observed(request, arguments)
        if arguments is None and is_ordinary(request.tool):
            with contextlib.suppress(Reached):
                return await handler(Observed(request, runs=False).request)

        async def start() -> Any:
            return observed.judge(await handler(observed.request))

        body = Body(start, threaded=runs_in_a_thread(request.tool), record=_recorded)
        try:
            result = await self._gate.call(
                call["name"], arguments or call["args"], body, **self._which(request)
            )
        except (Handled, *TOOL_ERRORS) as error:
            return self._explain(call, error)
        return _restore(call, result)  # type: ignore[no-any-return]

    def _check_and_resume(self, state: object) -> None:
        self._fencing.check_and_resume(_field(state, STAMP))

    def _unfenced_in(self, request: ModelRequest[Any]) -> list[str]:
        self._check_and_resume(request.state)
        for name in hosted([tool for tool in request.tools if isinstance(tool, dict)]):
            self._fencing.require_unfenced(name)
        model = request.model
        extra = (getattr(model, name, None) for name in ("model_kwargs", "extra_body", "kwargs"))
        bodies = (
            *extra,
            {"mcp_servers": getattr(model, "mcp_servers", None)},
            request.model_settings,
            request.model_settings.get("extra_body"),
        )
        return [*self._fencing.unfenced, *(name for body in bodies for name in in_body(body))]

    def _which(self, request: ToolCallRequest) -> dict[str, Any]:
        call, messages = request.tool_call, _messages(request.state)
        at = next((n for n in reversed(range(len(messages))) if isinstance(messages[n], AIMessage)), None)
        if at is None:
            return {"call_id": call["id"], "position": _position(request.state)}
        # The place too, since a graph may reach its model without passing `before_model`.
        position = digest(_position(request.state) or messages[at].id, at)
        copies = messages[at].tool_calls.count(call)
        return {"call_id": call["id"], "position": self._fencing.one_of(copies, position, call)}

    def _explain(self, call: ToolCall, error: Exception) -> _Result:
        if isinstance(error, Handled):
            return error.result  # type: ignore[no-any-return]
        if _advice.is_the_tools(error):
            raise error
        # A strict tool still pauses the graph. The ledger says "unknown", since it may have acted first.
        if isinstance(error.__cause__, GraphBubbleUp):
            raise error.__cause__ from None
        assert isinstance(error, RescindError)
        return _message(call, self._gate.explain(error), failed=not isinstance(error, ResultLost))


def _field(state: object, name: str) -> Any:
    return state.get(name) if isinstance(state, Mapping) else getattr(state, name, None)


def _messages(state: object) -> list[Any]:
    return state if isinstance(state, list) else _field(state, "messages") or []


def _position(state: object) -> str | None:
    return (_field(state, STAMP) or {}).get("position")


def _no_such_tool(request: ToolCallRequest) -> ToolMessage:
    """In the tool node's own words. It is not asked, since other middleware might supply a tool."""
    call, known = request.tool_call, ", ".join(tool.name for tool in request.runtime.tools)
    text = INVALID_TOOL_NAME_ERROR_TEMPLATE.format(requested_tool=call["name"], available_tools=known)
    return _message(call, text, failed=True)


def _recorded(result: Any) -> Any:
    """An artifact may be anything. The ledger keeps what it can of that."""
    if isinstance(result, ToolMessage):
        return result.model_dump(mode="json", exclude={"artifact"}) | {"artifact": result.artifact}
    return to_jsonable_python(result)


def _restore(call: ToolCall, result: Any) -> Any:
    """A replay's result comes as JSON, and may have been the answer to another call id."""
    match result:
        case ToolMessage() | Command():
            return result
        case {"type": "tool", "tool_call_id": _}:
            return ToolMessage(**result | {"tool_call_id": call["id"], "id": None})
        case {"graph": graph, "update": update, "goto": goto}:
            if isinstance(update, dict) and isinstance(messages := update.get("messages"), list):
                answers = [isinstance(m, dict) and m.get("type") == "tool" for m in messages]
                if any(answers):
                    last = max(n for n, answer in enumerate(answers) if answer)
                    messages[last] = _restore(call, messages[last])
            return Command(graph=graph, update=update, goto=goto)
        case [ToolMessage() | Command() | {"tool_call_id": _} | {"goto": _}, *_]:
            return [_restore(call, each) for each in result]
    # What a seal, a probe or a person gave as the result.
    return _message(call, result)


def _message(call: ToolCall, content: object, *, failed: bool = False) -> ToolMessage:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return ToolMessage(
        text, name=call["name"], tool_call_id=call["id"], status="error" if failed else "success"
    )
