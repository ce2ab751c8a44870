"""A fence for LangChain's agents and LangGraph's tool nodes. Needs the `langchain` extra."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain_core.messages import ToolCall, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from rescind import RescindError, ResultLost
from rescind.integrations._fencing import STAMP, Fencing, steady
from rescind.tools import TOOL_ERRORS, ToolGate

__all__ = ["Fence", "FencedState"]

_Result = ToolMessage | Command[Any]


class FencedState(AgentState[Any]):
    """An agent's state, with the version that it was reasoned under."""

    rescind: NotRequired[dict[str, Any]]


class ToolError(Exception):
    """An exception that LangChain had turned into a message. It is no proof that nothing happened."""


class Fence(AgentMiddleware[FencedState, Any, Any]):
    """Fences an agent: `create_agent(model, tools, middleware=[..., Fence(gate)])`. Put it last.

    `from_version` is an older version whose thread may be resumed, and `unfenced` has the names or types
    of provider's tools that may be used although no gate can see them.
    """

    state_schema = FencedState

    def __init__(
        self, gate: ToolGate, *, from_version: int | None = None, unfenced: Iterable[str] = ()
    ) -> None:
        self._fencing, self._gate = Fencing(gate, from_version, unfenced), gate

    def before_model(self, state: FencedState, runtime: object = None) -> dict[str, Any]:
        """In a graph of your own, make this a node ahead of the model's."""
        self._go_on(state)
        return {STAMP: self._gate.stamp}

    async def abefore_model(self, state: FencedState, runtime: object = None) -> dict[str, Any]:
        return self.before_model(state)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        self._before_request(request)
        return handler(request)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        self._before_request(request)
        return await handler(request)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        self._go_on(request.state)
        call, arguments = request.tool_call, _arguments(request)
        if isinstance(arguments, ToolMessage):
            return arguments
        try:
            result = self._gate.call_sync(
                call["name"], arguments, lambda: self._judge(call, handler(request)), call_id=call["id"]
            )
        except TOOL_ERRORS as error:
            return self._explain(call, error)
        return _restore(call, result)  # type: ignore[no-any-return]

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        self._go_on(request.state)
        call, arguments = request.tool_call, _arguments(request)
        if isinstance(arguments, ToolMessage):
            return arguments

        async def start() -> _Result:
            return self._judge(call, await handler(request))

        try:
            result = await self._gate.call(call["name"], arguments, start, call_id=call["id"])
        except TOOL_ERRORS as error:
            return self._explain(call, error)
        return _restore(call, result)  # type: ignore[no-any-return]

    def _go_on(self, state: object) -> None:
        self._fencing.go_on(state.get(STAMP) if isinstance(state, Mapping) else getattr(state, STAMP, None))

    def _before_request(self, request: ModelRequest[Any]) -> None:
        self._go_on(request.state)
        for tool in request.tools:
            if isinstance(tool, dict):
                self._fencing.require_unfenced(tool.get("name") or tool.get("type") or next(iter(tool), ""))

    def _judge(self, call: ToolCall, result: _Result) -> _Result:
        failed = isinstance(result, ToolMessage) and result.status == "error"
        if failed and not self._gate._tool(call["name"]).read_only:
            raise ToolError(result.text)  # type: ignore[union-attr]
        return result

    def _explain(self, call: ToolCall, error: RescindError) -> ToolMessage:
        # The graph still pauses. The ledger says "unknown", since the tool may have acted first.
        if isinstance(error.__cause__, GraphBubbleUp):
            raise error.__cause__ from None
        return _message(call, self._gate.explain(error), failed=not isinstance(error, ResultLost))


def _arguments(request: ToolCallRequest) -> dict[str, Any] | ToolMessage:
    """Validated ahead of the gate: afterwards, a model's slip looks the same as an error within the tool."""
    call, tool = request.tool_call, request.tool
    if tool is None:
        return _message(call, f"Nothing happened: there is no tool named {call['name']!r}.", failed=True)
    shown, whole = tool.tool_call_schema, tool.args_schema
    if not (isinstance(shown, type) and isinstance(whole, type) and issubclass(whole, BaseModel)):
        return call["args"]
    assert issubclass(shown, BaseModel)
    # Only the whole schema has the tool's validators, but it also asks for any injected arguments.
    schema = whole if whole.model_fields.keys() == shown.model_fields.keys() else shown
    try:
        return dict(steady(schema.model_validate(call["args"]), call["args"]))
    except ValidationError as error:
        return _message(call, f"Nothing happened. Correct the arguments: {error}", failed=True)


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
