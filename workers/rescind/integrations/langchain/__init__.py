"""A fence for LangChain's agents and LangGraph's tool nodes. Needs the `langchain` extra."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NotRequired

import anyio
from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import INVALID_TOOL_NAME_ERROR_TEMPLATE, ToolCallRequest
from langgraph.types import Command

from rescind import RescindError, ResultLost, Turn
from rescind.integrations._fencing import STAMP, Fencing, digest, hosted, in_body, new_position
from rescind.integrations.langchain import _history
from rescind.integrations.langchain._arguments import arguments_of
from rescind.integrations.langchain._results import message_for, recorded, restore
from rescind.integrations.langchain._tools import Observed, Reached, is_ordinary, runs_in_a_thread
from rescind.tools import TOOL_ERRORS, ToolGate, _advice
from rescind.tools._body import Handled
from rescind.tools._dangling import Missing
from rescind.tools._linked import ModelCall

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
        """Check the token, stamp the state, and give a result to each call that a stop left without one.

        In a graph of your own, make this a node ahead of the model's.
        """
        self._check_and_resume(state)
        self._gate.unfenced_sync(self._fencing.unfenced)
        gaps = _history.gaps(_messages(state), _field(state, STAMP))
        return self._stamp(state) | (self._gate._block(lambda: self._fill(state, gaps)) if gaps else {})

    async def abefore_model(self, state: FencedState, runtime: object = None) -> dict[str, Any]:
        """The async form of `before_model`."""
        await self._gate.unfenced(self._fencing.unfenced)
        self._check_and_resume(state)
        gaps = _history.gaps(_messages(state), _field(state, STAMP))
        return self._stamp(state) | (await self._fill(state, gaps) if gaps else {})

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Check the token and declare the provider's own tools. Then acknowledge what the model has read."""
        self._gate.unfenced_sync(self._unfenced_in(request))
        response = handler(request)
        self._keep_out_of_later_turns()
        self._gate.told_sync([request.system_message, request.messages])
        return response

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """The async form of `wrap_model_call`."""
        await self._gate.unfenced(self._unfenced_in(request))
        with self._cancelled_by_a_stop():
            response = await handler(request)
        self._keep_out_of_later_turns()
        await self._gate.told([request.system_message, request.messages])
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        """Pass one tool call through the gate. A refusal or an unknown outcome becomes the tool's message."""
        if not self._check_and_resume(request.state):
            return self._gate._block(lambda: self._not_made(request))  # type: ignore[no-any-return]
        if request.tool is None:
            return _no_such_tool(request)
        call, arguments = request.tool_call, arguments_of(request)
        observed = Observed(request, arguments)
        if arguments is None and is_ordinary(request.tool):
            with contextlib.suppress(Reached):
                return handler(Observed(request, runs=False).request)
        body = ModelCall(
            lambda: observed.judge(handler(observed.request)), record=recorded, call=_digest(request)
        )
        try:
            result = self._gate.call_sync(
                call["name"], arguments or call["args"], body, **self._which(request)
            )
        except (Handled, *TOOL_ERRORS) as error:
            return self._explain(call, error)
        finally:
            self._keep_out_of_later_turns()
        return restore(call, result)  # type: ignore[no-any-return]

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        """The async form of `wrap_tool_call`."""
        if not self._check_and_resume(request.state):
            return await self._not_made(request)
        if request.tool is None:
            return _no_such_tool(request)
        call, arguments = request.tool_call, arguments_of(request)
        observed = Observed(request, arguments)
        if arguments is None and is_ordinary(request.tool):
            with contextlib.suppress(Reached):
                return await handler(Observed(request, runs=False).request)

        async def start() -> Any:
            return observed.judge(await handler(observed.request))

        body = ModelCall(start, runs_in_a_thread(request.tool), record=recorded, call=_digest(request))
        try:
            with (
                self._cancelled_by_a_stop()
                if self._gate._tool(call["name"]).read_only
                else contextlib.nullcontext()
            ):
                result = await self._gate.call(
                    call["name"], arguments or call["args"], body, **self._which(request)
                )
        except (Handled, *TOOL_ERRORS) as error:
            return self._explain(call, error)
        self._keep_out_of_later_turns()
        return restore(call, result)  # type: ignore[no-any-return]

    def _keep_out_of_later_turns(self) -> None:
        """A stopped turn that went on would write a checkpoint over those of the turns that followed it."""
        if isinstance(self._gate._run, Turn):
            self._gate._run.token.raise_if_revoked()

    @contextlib.contextmanager
    def _cancelled_by_a_stop(self) -> Iterator[None]:
        """For reads and model requests, which LangGraph leaves running when a run's body is cancelled."""
        state, loop, scope = self._gate._run._state, asyncio.get_running_loop(), anyio.CancelScope()

        def hear(*_: object) -> None:
            if state.token.revoked:
                with contextlib.suppress(RuntimeError):  # Its loop has closed.
                    loop.call_soon_threadsafe(scope.cancel)

        state.on_revocation.add(hear)
        try:
            with scope:
                yield
        finally:
            state.on_revocation.discard(hear)
        if scope.cancelled_caught:
            self._gate.check()

    def _check_and_resume(self, state: object) -> bool:
        return self._fencing.check_and_resume(_field(state, STAMP))

    def _stamp(self, state: object) -> dict[str, Any]:
        last = _history.last_response(_messages(state))
        return {STAMP: self._gate.stamp | {"position": new_position(), "after": last and last.id}}

    async def _fill(self, state: object, gaps: list[_history.Gap]) -> dict[str, Any]:
        calls, new = [gap.missing for gap in gaps], any(gap.before is None for gap in gaps)
        return _history.update(self._fencing, _messages(state), gaps, await self._gate._fill(calls, wait=new))

    async def _not_made(self, request: ToolCallRequest) -> ToolMessage:
        """The call is an earlier turn's."""
        call = _missing(request) or Missing(request.tool_call["name"], new_position())
        [filled] = await self._gate._fill([call], wait=True)
        return _history.message(self._fencing, _messages(request.state), request.tool_call, call, filled)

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
        return message_for(call, self._gate.explain(error), failed=not isinstance(error, ResultLost))


def _field(state: object, name: str) -> Any:
    return state.get(name) if isinstance(state, Mapping) else getattr(state, name, None)


def _messages(state: object) -> list[Any]:
    return state if isinstance(state, list) else _field(state, "messages") or []


def _position(state: object) -> str | None:
    return (_field(state, STAMP) or {}).get("position")


def _missing(request: ToolCallRequest) -> Missing | None:
    response = _history.last_response(_messages(request.state))
    if response is None or not response.id:
        return None
    stamp = _history.stamp_of_last(_messages(request.state), _field(request.state, STAMP))
    return _history.missing(response, request.tool_call, stamp)


def _digest(request: ToolCallRequest) -> str:
    return call.call if (call := _missing(request)) else ""


def _no_such_tool(request: ToolCallRequest) -> ToolMessage:
    """In the tool node's own words. It is not asked, since other middleware might supply a tool."""
    call, known = request.tool_call, ", ".join(tool.name for tool in request.runtime.tools)
    text = INVALID_TOOL_NAME_ERROR_TEMPLATE.format(requested_tool=call["name"], available_tools=known)
    return message_for(call, text, failed=True)
