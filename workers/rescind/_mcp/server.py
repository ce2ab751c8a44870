"""The MCP server that the agent sees. Tool calls go to `Calls`, and the rest straight to the real server."""

from functools import partial
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import ListenHandler
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent, event_to_notification

from rescind._mcp.briefing import ACKNOWLEDGE, FETCH
from rescind._mcp.calls import Calls
from rescind._mcp.upstream import Upstream

Context = ServerRequestContext[Any]

# Method, the capability that it needs, its parameters and its result. Any other method might write, unfenced.
_PASSED: list[tuple[str, str, type[Any], type[Any]]] = [
    ("resources/list", "resources", types.PaginatedRequestParams, types.ListResourcesResult),
    (
        "resources/templates/list",
        "resources",
        types.PaginatedRequestParams,
        types.ListResourceTemplatesResult,
    ),
    ("resources/read", "resources", types.ReadResourceRequestParams, types.ReadResourceResult),
    ("prompts/list", "prompts", types.PaginatedRequestParams, types.ListPromptsResult),
    ("prompts/get", "prompts", types.GetPromptRequestParams, types.GetPromptResult),
    ("completion/complete", "completions", types.CompleteRequestParams, types.CompleteResult),
]
# These describe one connection, and the proxy's to the server has its own.
_HOP = ("progressToken", "io.modelcontextprotocol/")


class ProxyServer(Server[Any]):
    def __init__(self, upstream: Upstream, calls: Calls) -> None:
        real = upstream.client
        super().__init__(
            real.server_info.name if real.server_info else "rescind",
            version=real.server_info.version if real.server_info else "",
            instructions=real.instructions,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listen,
        )
        self._upstream, self._calls = upstream, calls
        self._listeners = ListenHandler(upstream.changes)
        self._subscribed: set[str] = set()
        for method, capability, params, answer in _PASSED:
            if getattr(real.server_capabilities, capability) is not None:
                self.add_request_handler(method, params, partial(self._pass, answer))
        resources = real.server_capabilities.resources
        self._updates = bool(resources and resources.subscribe)
        if self._updates:
            self.add_request_handler("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
            self.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, self._forget)
        self.add_notification_handler("notifications/initialized", types.NotificationParams, self._announce)

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(True, True, True))

    async def _pass(self, answer: type[Any], ctx: Context, _: object = None) -> Any:
        params = dict(ctx.params or {})
        meta = params.pop("_meta", None) or {}
        if kept := {name: value for name, value in meta.items() if not name.startswith(_HOP)}:
            params["_meta"] = kept
        progress = ctx.session.report_progress if "progressToken" in meta else None
        return await self._upstream.ask(ctx.method, params, answer, progress)

    async def _list_tools(self, ctx: Context, _: object) -> types.ListToolsResult:
        tools = await self._upstream.tools() | {tool.name: tool for tool in (FETCH, ACKNOWLEDGE)}
        return types.ListToolsResult(tools=list(tools.values()))

    async def _call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        send = partial(self._pass, types.CallToolResult, ctx)
        return await self._calls.answer(params.name, params.arguments or {}, send)

    async def _listen(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        if not self._updates:
            params.notifications.resource_subscriptions = None
        for uri in params.notifications.resource_subscriptions or ():
            await self._upstream.watch(uri)
        return await self._listeners(ctx, params)

    async def _subscribe(self, ctx: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        await self._upstream.watch(params.uri)
        self._subscribed.add(params.uri)
        return types.EmptyResult()

    async def _forget(self, ctx: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        self._subscribed.discard(params.uri)
        return types.EmptyResult()

    async def _announce(self, ctx: Context, _: object) -> None:
        """An agent that began with a handshake is told of changes unasked, until its connection ends."""
        # An event carries no data, so one that is waiting stands for any repeats.
        waiting: dict[ServerEvent, None] = {}
        arrived = anyio.Semaphore(0)

        def note(event: ServerEvent) -> None:
            wanted = not isinstance(event, ResourceUpdated) or event.uri in self._subscribed
            if wanted and event not in waiting:
                waiting[event] = None
                arrived.release()

        unsubscribe = self._upstream.changes.subscribe(note)
        try:
            while True:
                await arrived.acquire()
                del waiting[event := next(iter(waiting))]
                await ctx.session.send_notification(event_to_notification(event, {}))
        finally:
            unsubscribe()
