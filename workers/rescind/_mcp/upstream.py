"""The connection to the real server, in whichever revision of the protocol that speaks."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio
import httpx2
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.server.subscriptions import InMemorySubscriptionBus
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.subscriptions import ToolsListChanged, event_from_wire

from rescind._effects.invoke import describe
from rescind._run.ending import leaves
from rescind_fence.errors import Invalid, Unavailable

log = logging.getLogger("rescind")

# Generous, since a server's command may have to download the server.
_START_SECONDS = 120
_LIST_SECONDS = 30
_RELISTEN_SECONDS = 1


class Upstream:
    client: Client
    _listeners: TaskGroup

    def __init__(self) -> None:
        self.changes = InMemorySubscriptionBus()
        self._tools: dict[str, types.Tool] = {}
        self._watched: set[str] = set()

    @contextlib.asynccontextmanager
    async def connect(self, server: Sequence[str], headers: Mapping[str, str]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            self.client = Client(
                await _transport(stack, server, headers),
                message_handler=self._hear,
                cache=None,
                # The agent judges a result. Failing it here would lose the news that a write had committed.
                validate_tool_results=False,
            )
            starting = stack.enter_context(anyio.move_on_after(_START_SECONDS))
            try:
                await stack.enter_async_context(self.client)
            except Exception as error:
                raise Unavailable(f"the MCP server did not start: {describe(leaves(error)[0])}") from None
            starting.deadline = float("inf")
            self._listeners = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(self._listeners.cancel_scope.cancel)
            if self._listens:
                lists = "tools_list_changed", "prompts_list_changed", "resources_list_changed"
                await self._listeners.start(self._listen, dict.fromkeys(lists, True))
            yield
        if starting.cancelled_caught:
            raise Unavailable(f"the MCP server did not answer within {_START_SECONDS} s")

    async def tools(self) -> dict[str, types.Tool]:
        # A change that is announced meanwhile replaces `_tools`, so this listing cannot overwrite the news.
        kept: dict[str, types.Tool] = {}
        self._tools, found, cursor = kept, {}, None
        with anyio.fail_after(_LIST_SECONDS):
            while self.client.server_capabilities.tools:
                page = await self.client.list_tools(cursor=cursor)
                found.update({tool.name: tool for tool in page.tools})
                if not (cursor := page.next_cursor):
                    break
        kept.update(found)
        return found

    async def tool(self, name: str) -> types.Tool | None:
        """Asked before the gate, so that a call which cannot be sent does not become an unknown write."""
        try:
            return self._tools.get(name) or (await self.tools()).get(name)
        except (MCPError, TimeoutError) as error:
            raise Unavailable(f"the MCP server did not list its tools: {describe(error)}") from None

    async def ask(self, method: str, params: dict[str, Any], answer: type[Any], progress: Any = None) -> Any:
        request = types.Request[dict[str, Any], str](method=method, params=params)
        try:
            return await self.client.session.send_request(request, answer, progress_callback=progress)
        except ConnectionClosedError:
            self._tools = {}
            raise

    async def watch(self, uri: str) -> None:
        """Have a resource's updates published to `changes`, from now on."""
        if uri in self._watched:
            return
        if self._listens:
            await self._listeners.start(self._listen, {"resource_subscriptions": [uri]})
        else:
            await self.ask("resources/subscribe", {"uri": uri}, types.EmptyResult)
        self._watched.add(uri)

    @property
    def _listens(self) -> bool:
        """Newer servers announce changes only to a client that has asked."""
        return self.client.session.discover_result is not None

    async def _listen(self, wanted: dict[str, Any], *, task_status: TaskStatus[None]) -> None:
        waiting = True
        while True:
            try:
                async with self.client.listen(**wanted) as events:
                    if waiting:
                        waiting = False
                        task_status.started()
                    # `_hear` is given each of these too.
                    async for _ in events:
                        pass
            except (MCPError, SubscriptionLost) as error:
                log.info("the MCP server is not announcing changes: %s", describe(error))
                if waiting:
                    task_status.started()
                    return
            self._tools = {}
            await anyio.sleep(_RELISTEN_SECONDS)

    async def _hear(self, message: Any) -> None:
        if isinstance(message, Exception):
            log.warning("the MCP server sent something unreadable: %s", describe(message))
        elif event := event_from_wire(message.method, message.params and dict(message.params)):
            if isinstance(event, ToolsListChanged):
                self._tools = {}
            await self.changes.publish(event)


async def _transport(
    stack: contextlib.AsyncExitStack, server: Sequence[str], headers: Mapping[str, str]
) -> Any:
    first, *rest = server
    if not first.lower().startswith(("http://", "https://")):
        if headers:
            raise Invalid("headers are for a server that is given by URL")
        # Every one of ours: beside the token, they can hold the root token and Redis's password.
        env = {name: value for name, value in os.environ.items() if not name.startswith("RESCIND_")}
        return StdioServerParameters(command=first, args=rest, env=env)
    if rest:
        raise Invalid(f"a server's URL takes no arguments, and {rest[0]!r} follows it")
    # No limit on reading: a write has its own timeout, and an answer that comes later is still recorded.
    http = httpx2.AsyncClient(headers=dict(headers), timeout=httpx2.Timeout(30, read=None))
    await stack.enter_async_context(http)
    return streamable_http_client(first, http_client=http, keep_open_on_network_error=True)
