"""The MCP server that the agent sees. Tool calls go to `Calls`, and the rest straight to the real server."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from functools import partial
from typing import Any

from mcp import MCPError, types
from mcp.server.context import CallNext
from mcp.server.lowlevel import Server
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from rescind._effects.invoke import describe
from rescind._mcp.access import agent_of
from rescind._mcp.briefing import ACKNOWLEDGE, FETCH
from rescind._mcp.callers import Caller, Callers
from rescind._mcp.calls import Calls
from rescind._mcp.connection import OWN_HELLO, Hello, Json, NotSent
from rescind._mcp.exchange import Context, Exchange
from rescind._mcp.tasks import Task
from rescind._shared.background import Tasks
from rescind_fence.errors import RescindError, Unavailable

# Method, its parameters and its result. Any other method might write, unfenced.
_PASSED: list[tuple[str, type[Any], type[Any]]] = [
    ("resources/list", types.PaginatedRequestParams, types.ListResourcesResult),
    ("resources/templates/list", types.PaginatedRequestParams, types.ListResourceTemplatesResult),
    ("resources/read", types.ReadResourceRequestParams, types.ReadResourceResult),
    ("prompts/list", types.PaginatedRequestParams, types.ListPromptsResult),
    ("prompts/get", types.GetPromptRequestParams, types.GetPromptResult),
    ("completion/complete", types.CompleteRequestParams, types.CompleteResult),
]
_CLOSE_SECONDS = 12
_TASKS = "io.modelcontextprotocol/tasks"
_ROOTS_CHANGED = "notifications/roots/list_changed"


class _Verbatim(Exception):
    """Carries a task past the SDK, which would reject it as the result of a tool call."""

    def __init__(self, answer: Json) -> None:
        self.answer = answer


class ProxyServer(Server[Any]):
    def __init__(self, callers: Callers, calls: Calls, agent: str | None) -> None:
        super().__init__(
            "rescind",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listen,
        )
        self._callers, self._calls, self._agent = callers, calls, agent
        self._sessions: dict[object, Caller] = {}
        self._awaiting_input: dict[str, Exchange] = {}
        self._work = Tasks()
        self.middleware.append(self._around)
        for method, params, answer in _PASSED:
            self.add_request_handler(method, params, partial(self._pass, answer))
        self.add_request_handler("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        self.add_request_handler("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
        self.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, self._forget)
        for method in ("get", "result", "list", "cancel", "update"):
            self.add_request_handler(f"tasks/{method}", types.RequestParams, self._about_tasks)
        self.add_notification_handler("notifications/initialized", types.NotificationParams, self._announce)
        self.add_notification_handler(_ROOTS_CHANGED, types.NotificationParams, self._roots_changed)

    def stream_opened(self, session: str) -> None:
        if caller := self._sessions.get(session):
            caller.listening = True
            caller.changed.set()

    async def aclose(self) -> None:
        """Cancels what is still under way, since no stop could reach it afterwards."""
        await self._work.cancel(timeout=_CLOSE_SECONDS)

    async def _around(self, ctx: Context, call_next: CallNext) -> Any:
        try:
            answer: Any = await call_next(ctx)
            if ctx.method == "initialize":
                return await self._open_session(ctx, answer)
            if ctx.method == "server/discover":
                caller = await self._caller(ctx)
                if caller.agent.is_stranger and self._callers.needs_its_own(caller.hello):
                    # As the server itself would, which makes the client open the session that it needs.
                    raise MCPError(types.METHOD_NOT_FOUND, "Method not found", ctx.method)
                return answer | _introduction(caller)
            return answer
        except _Verbatim as verbatim:
            return verbatim.answer
        except (NotSent, Unavailable) as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def _open_session(self, ctx: Context, answer: Json) -> Json:
        params, session = ctx.params or {}, ctx.session._connection
        if session.session_id in self._sessions:
            raise MCPError(types.INVALID_REQUEST, "this session has been initialised already")
        version = answer.get("protocolVersion", LATEST_HANDSHAKE_VERSION)
        hello = Hello(version, params["clientInfo"], _passable(params["capabilities"]))
        caller = await self._callers.join(self._name(ctx), hello)
        caller.listening = ctx.request is None
        self._sessions[session.session_id] = caller
        session.exit_stack.callback(lambda: self._callers.leave(self._sessions.pop(session.session_id)))
        return answer | _introduction(caller)

    async def _caller(self, ctx: Context) -> Caller:
        if ctx.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            if (caller := self._sessions.get(ctx.session._connection.session_id)) is None:
                raise MCPError(types.INVALID_REQUEST, "the session has not been initialised")
        elif ctx.request is not None and self._name(ctx) is None:
            # It is not kept, since it cannot be recognised again.
            caller = self._callers.stranger(_hello(ctx))
        else:
            caller = await self._callers.sessionless(self._name(ctx), _hello(ctx))
        self._callers.make_room(caller.upstream)
        return caller

    def _name(self, ctx: Context) -> str | None:
        return self._agent if ctx.request is None else agent_of(ctx.request.scope)

    async def _exchange(self, ctx: Context, work: Any) -> Any:
        if (state := (ctx.params or {}).get("requestState")) is not None:
            if state not in self._awaiting_input:
                raise MCPError(types.INVALID_PARAMS, "this requestState is unknown, or has expired")
            return await self._awaiting_input[state].resume(ctx)
        caller = await self._caller(ctx)
        hello = _hello(ctx) if caller.hello.modern else caller.hello
        exchange = Exchange(caller, ctx, hello, self._awaiting_input)
        exchange.begin(work(caller, exchange))
        self._work.spawn(_outlast(exchange.work))
        return await exchange.attend(ctx)

    async def _pass(self, answer: type[Any], ctx: Context, _: object) -> Any:
        async def work(caller: Caller, exchange: Exchange) -> Any:
            with caller.upstream.serving(exchange) as params:
                return answer.model_validate(await caller.upstream.converse(exchange, params), by_name=False)

        return await self._exchange(ctx, work)

    async def _list_tools(self, ctx: Context, _: object) -> types.ListToolsResult:
        upstream = (await self._caller(ctx)).upstream
        tools = await upstream.tools() | {tool.name: tool for tool in (FETCH, ACKNOWLEDGE)}
        return types.ListToolsResult(tools=list(tools.values()))

    async def _call_tool(self, ctx: Context, call: types.CallToolRequestParams) -> Any:
        made: list[tuple[Caller, Task]] = []

        def work(caller: Caller, exchange: Exchange) -> Coroutine[Any, Any, types.CallToolResult]:
            upstream, task = caller.upstream, Task(exchange, caller.upstream)
            if upstream.modern or exchange.hello.modern or "tasks" not in upstream.capabilities:
                exchange.params.pop("task", None)
            if asks_for_task := exchange.params.get("task") is not None:
                made.append((caller, task))
            extended = upstream.modern and _TASKS in exchange.hello.capabilities.get("extensions", ())

            async def send() -> types.CallToolResult:
                with upstream.serving(exchange) as params, _reading():
                    if asks_for_task or (extended and _TASKS in upstream.capabilities.get("extensions", ())):
                        answer = await task.call(params, caller.tasks)
                    else:
                        answer = await upstream.converse(exchange, params)
                    return types.CallToolResult.model_validate(answer, by_name=False)

            return task.outlast(
                self._calls.answer(caller.agent, upstream, call.name, call.arguments or {}, send)
            )

        answer = await self._exchange(ctx, work)
        for caller, task in made:
            if not task.state:
                answer = task.stand_in()
                caller.tasks.add(task)
        if isinstance(answer, dict) and answer.get("resultType") != "input_required":
            raise _Verbatim(answer)
        return answer

    async def _about_tasks(self, ctx: Context, _: object) -> Any:
        caller, params = await self._caller(ctx), dict(ctx.params or {})
        params.pop("_meta", None)
        offered = _introduction(caller)["capabilities"]
        if ctx.method == "tasks/list" and "tasks" in offered:
            return {"tasks": caller.tasks.list()}
        absent = ("tasks/list", "tasks/result") if caller.hello.modern else ("tasks/update",)
        if ctx.method in absent or not offered.keys() & {"tasks", "extensions"}:
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", ctx.method)
        task = caller.tasks.find(params.get("taskId"))
        if ctx.method == "tasks/result":
            # As an exchange, so that what the server asks meanwhile can go on this response.
            return await self._exchange(ctx, lambda *_: task.result())
        return await (task.get() if ctx.method == "tasks/get" else task.pass_on(ctx.method, params))

    async def _set_level(self, ctx: Context, params: types.SetLevelRequestParams) -> types.EmptyResult:
        caller = await self._caller(ctx)
        await caller.upstream.set_level(params.level)
        caller.level = params.level
        return types.EmptyResult()

    async def _listen(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        upstream, watched = (await self._caller(ctx)).upstream, []
        if not upstream.capabilities.get("resources", {}).get("subscribe"):
            params.notifications.resource_subscriptions = None
        try:
            for uri in params.notifications.resource_subscriptions or ():
                await upstream.watch(uri)
                watched.append(uri)
            return await upstream.listeners(ctx, params)
        finally:
            for uri in watched:
                upstream.unwatch(uri)

    async def _subscribe(self, ctx: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        caller = await self._caller(ctx)
        if params.uri not in caller.subscribed:
            await caller.upstream.watch(params.uri)
            caller.subscribed.add(params.uri)
        return types.EmptyResult()

    async def _forget(self, ctx: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        caller = await self._caller(ctx)
        if params.uri in caller.subscribed:
            caller.subscribed.remove(params.uri)
            if leaving := caller.upstream.unwatch(params.uri):
                await asyncio.wait([leaving])
        return types.EmptyResult()

    async def _roots_changed(self, ctx: Context, _: object) -> None:
        if (upstream := (await self._caller(ctx)).upstream).owner:
            await upstream.notify(_ROOTS_CHANGED)

    async def _announce(self, ctx: Context, _: object) -> None:
        """An agent that began with a handshake is told things unasked, until its connection ends."""
        caller = await self._caller(ctx)
        if caller.session:
            return
        caller.session = ctx
        caller.changed.set()
        unsubscribe = caller.upstream.changes.subscribe(caller.hear)
        try:
            while True:
                await caller.outbox.stirred.wait()
                await caller.outbox.flush(ctx)
        finally:
            unsubscribe()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """An answer of the wrong shape is not the tool's error. As an internal one, it leaves a write unknown."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if isinstance(error, RescindError):
            raise
        why = f"the server's answer could not be read: {describe(error)}"
        raise MCPError(types.INTERNAL_ERROR, why) from None


async def _outlast(work: asyncio.Task[Any]) -> None:
    """Its error is the agent's to hear, and is not logged."""
    try:
        await asyncio.wait([work])
    finally:
        work.cancel()
        await asyncio.wait([work])


def _hello(ctx: Context) -> Hello:
    meta = (ctx.params or {}).get("_meta") or {}
    capabilities = _passable(meta.get(types.CLIENT_CAPABILITIES_META_KEY) or {})
    return Hello(ctx.protocol_version, meta.get(types.CLIENT_INFO_META_KEY) or OWN_HELLO.info, capabilities)


def _passable(capabilities: Json) -> Json:
    """Without `tasks`, a server makes plain requests of the agent, which are what the proxy passes on."""
    return {name: value for name, value in capabilities.items() if value is not None and name != "tasks"}


def _introduction(caller: Caller) -> Json:
    """The server's own account of itself, less the capabilities whose methods the proxy does not pass."""
    upstream, modern = caller.upstream, caller.hello.modern
    real, greeting = upstream.capabilities, upstream.greeting
    offered: Json = {
        name: real[name] for name in ("prompts", "resources", "completions", "logging") if name in real
    }
    offered["tools"] = {"listChanged": True}
    if modern and upstream.modern and _TASKS in real.get("extensions", ()):
        offered["extensions"] = {_TASKS: real["extensions"][_TASKS]}
    if not (modern or upstream.modern) and "tasks" in real:
        offered["tasks"] = real["tasks"]
    told: Json = {"capabilities": offered}
    if greeting.get("instructions") is not None:
        told["instructions"] = greeting["instructions"]
    if info := upstream.server_info:
        told |= {"_meta": {types.SERVER_INFO_META_KEY: info}} if modern else {"serverInfo": info}
    return told
