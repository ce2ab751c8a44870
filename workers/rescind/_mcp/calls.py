"""One tool call, from the agent's request to the answer that it is given."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp import MCPError, types
from pydantic import ValidationError

from rescind._errors import NotCommitted, ResultLost, Revoked
from rescind._mcp.agents import Agent
from rescind._mcp.authority import Authority, ProxyRun
from rescind._mcp.briefing import ACKNOWLEDGE, FETCH, Briefing, result
from rescind._mcp.connection import SessionExpired
from rescind._mcp.settings import Settings
from rescind._mcp.tasks import Interrupted
from rescind._mcp.upstream import Upstream
from rescind.tools import _identity
from rescind.tools._body import Body
from rescind.tools._failures import treat_as_unknown
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model.acknowledgements import Seen

Send = Callable[[], Awaitable[types.CallToolResult]]


_CUT_SHORT = "The tool was cut short. It changes nothing."
# The SDK's own words for an answer that it could not read, or that was none.
_NO_ANSWER = (
    "Failed to parse",
    "Unexpected content type",
    "server answered a request with 202",
    "Redirect to",
)
# And for an HTTP 404 with no MCP error in it, outside a session.
_BARE_404 = types.METHOD_NOT_FOUND, "Not Found"
treat_as_unknown(
    MCPError,
    when=lambda error: error.message.startswith(_NO_ANSWER) or (error.code, error.message) == _BARE_404,
)


class ErrorResult(Exception):
    """The server answered with an error, which it may have met after changing something."""

    def __init__(self, answer: types.CallToolResult) -> None:
        super().__init__(" ".join(part.text for part in answer.content if part.type == "text"))
        self.answer = answer


class Calls:
    def __init__(self, settings: Settings, authority: Authority, briefing: Briefing) -> None:
        self._settings, self._authority = settings, authority
        self._briefing = briefing
        self._own = {FETCH.name: briefing.fetch, ACKNOWLEDGE.name: briefing.acknowledge}

    async def answer(
        self, agent: Agent, upstream: Upstream, name: str, arguments: dict[str, Any], send: Send
    ) -> types.CallToolResult:
        await agent.catch_up()
        # Taken on arrival, so that a call planned for one version is never carried out under the next.
        seen = agent.acknowledged
        # Some clients hold even an error to the tool's output schema, and would drop it for not fitting.
        structured = name in self._own
        key, writes = None, False

        async def attempt() -> types.CallToolResult:
            nonlocal structured, key, writes
            tool = await upstream.tool(name)
            structured, hints = bool(tool and tool.output_schema is None), tool and tool.annotations
            if self._settings.reads(name, hinted=bool(hints and hints.read_only_hint)):
                return await self._read(agent, seen.version, send, structured=structured)
            if name in self._settings.keys:
                _require_arguments(name, tool, arguments)
                key = self._settings.business_key(name, arguments)
            writes = True
            return await self._write(seen, name, arguments, key, send)

        try:
            if own := self._own.get(name):
                return result(await own(agent, arguments), is_error=False)
            with contextlib.suppress(SessionExpired):
                return await attempt()
            return await attempt()
        except RescindError as error:
            if writes and key is None and not isinstance(error, Invalid):
                key = _identity.stem(name, arguments)
            told = result(
                await self._briefing.explain(agent, error, key), is_error=True, structured=structured
            )
            if isinstance(error.__cause__, ErrorResult):
                told.content += error.__cause__.answer.content
            return told

    async def _read(
        self, agent: Agent, version: int, send: Send, *, structured: bool
    ) -> types.CallToolResult:
        try:
            term = await self._authority.term(version)
        except Revoked as stop:
            # The stop that ended this version says nothing of any since.
            if hold := await self._briefing.hold():
                raise Revoked(stop.intent, hold) from None
            # Planning again takes looking.
            if await self._briefing.outdated(stop):
                return await send()
            raise
        with anyio.CancelScope() as call, term.covering(call), contextlib.suppress(Interrupted):
            return await send()
        if not term.run.token.revoked:
            return result({"status": "failed", "happened": _CUT_SHORT}, is_error=True, structured=structured)
        told = await self._briefing.explain(agent, term.run.token._error())
        told["happened"] = _CUT_SHORT
        return result(told, is_error=True, structured=structured)

    async def _write(
        self, seen: Seen, name: str, arguments: dict[str, Any], key: str | None, send: Send
    ) -> types.CallToolResult:
        call = anyio.CancelScope()
        harmless = [ErrorResult] if name in self._settings.harmless_errors else []

        async def through(term: ProxyRun) -> Any:
            async def execute() -> Any:
                with term.covering(call):
                    return await _send(call, send)

            body = Body(execute, outlasts_run=True, record=_recorded)
            return await self._authority.gate(term, key, seen.keys).call(
                name, arguments, body, harmless=harmless
            )

        async def perform() -> types.CallToolResult:
            term = await self._authority.term(seen.version)
            # The tool has not started if this is raised, and the pause behind it may be over already.
            with contextlib.suppress(Revoked):
                return _restore(await through(term))
            return _restore(await through(await self._authority.term(seen.version)))

        # The gate shields an effect from its caller, so the agent's cancellation has to be carried across.
        performing = asyncio.create_task(perform())
        try:
            await asyncio.wait([performing])
        except asyncio.CancelledError:
            call.cancel()
            performing.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(performing, return_exceptions=True)
            raise
        error = performing.exception()
        return error.answer if isinstance(error, ErrorResult) else performing.result()


def _require_arguments(name: str, tool: types.Tool | None, arguments: dict[str, Any]) -> None:
    """With a key, the server's rejection would be unknown. Types are left to it, as it may convert them."""
    if tool is None:
        raise Invalid(f"the server has no tool {name!r}")
    required = tool.input_schema.get("required")
    for needed in required if isinstance(required, list) else ():
        if isinstance(needed, str) and needed not in arguments:
            raise Invalid(f"{name!r} needs the argument {needed!r}")


async def _send(call: anyio.CancelScope, send: Send) -> types.CallToolResult:
    if call.cancel_called:
        raise NotCommitted("the agent cancelled the call before it was sent")
    with call:
        answer = await send()
        if answer.is_error:
            raise ErrorResult(answer)
        return answer
    raise Interrupted("the call was cancelled while the server had it")


def _recorded(answer: types.CallToolResult) -> dict[str, Any]:
    return answer.model_dump(by_alias=True, mode="json", exclude_unset=True)


def _restore(recorded: Any) -> types.CallToolResult:
    try:
        return types.CallToolResult.model_validate(recorded)
    except ValidationError:
        raise ResultLost("it is known to have committed, but the server's answer was never seen") from None
