"""The real server, as one agent or several see it: its tools, its changes, and whom its messages are for."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared import inbound
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.subscriptions import ToolsListChanged, event_from_wire

from rescind._effects.invoke import describe
from rescind._mcp.connection import OWN_HELLO, Address, Connection, Json, NotSent, SessionExpired
from rescind._mcp.exchange import Exchange, Peer
from rescind._shared.background import Tasks
from rescind_fence.errors import Unavailable

log = logging.getLogger("rescind")

RELATED_TASK = "io.modelcontextprotocol/related-task"
_LIST_SECONDS = 30
_RELISTEN_SECONDS = 1
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
_LISTS = dict.fromkeys(("toolsListChanged", "promptsListChanged", "resourcesListChanged"), True)
# These describe one connection, and the proxy's to the server has its own.
_HOP = ("progressToken", "io.modelcontextprotocol/")

# Over HTTP, the SDK handles what comes on a response in the context that sent the request.
_sender = contextvars.ContextVar[Exchange | None]("sender", default=None)


class Upstream:
    def __init__(self, address: Address, background: Tasks) -> None:
        self._address, self.background = address, background
        self.hello = OWN_HELLO
        # Whose session this is, unless it is shared.
        self.owner: Peer | None = None
        self.changes = InMemorySubscriptionBus()
        self.listeners = ListenHandler(self.changes)
        # For each task that is being followed: the call that made it, and what to tell of its status.
        self.tasks: dict[str, tuple[Exchange, Callable[[], None]]] = {}
        self.greeting: Json = {}
        self.modern = False
        self.on_first_listing: Callable[[dict[str, types.Tool]], None] | None = None
        self._connection: Connection | None = None
        self._opening, self._tokens = asyncio.Lock(), itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._tools: dict[str, types.Tool] = {}
        self._level: str | None = None
        self._watchers = Counter[str]()
        self._listening: dict[str, asyncio.Task[None]] = {}
        self._subscribing, self._acknowledged = asyncio.Lock(), asyncio.Event()

    @property
    def capabilities(self) -> Json:
        return self.greeting.get("capabilities") or {}

    @property
    def server_info(self) -> Json | None:
        stamped = (self.greeting.get("_meta") or {}).get(types.SERVER_INFO_META_KEY)
        return self.greeting.get("serverInfo", stamped)

    @property
    def has_exited(self) -> bool:
        return self._connection is not None and self._connection.ended

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def is_idle(self) -> bool:
        return not (self._exchanges or self._opening.locked())

    async def start(self) -> Connection:
        """Short of the handshake, which has to wait for the agent's."""
        if self._connection is None:
            self._connection = Connection(self._address, self._asked, self._told)
            try:
                await self._connection.start(self.background)
            except BaseException:
                self.close()
                raise
        return self._connection

    async def open(self) -> Connection:
        async with self._opening:
            connection = await self.start()
            if not connection.version:
                # In a context of its own, so that the session's stream is not taken for one request's.
                greeting = asyncio.create_task(self._greet(connection), context=contextvars.Context())
                try:
                    await greeting
                except BaseException:
                    self.close()
                    raise
            return connection

    def close(self) -> None:
        """It is opened again if it is needed."""
        for listening in self._listening.values():
            listening.cancel()
        if self._connection:
            self._connection.close()
        self._connection, self._tools, self._listening = None, {}, {}

    async def request(self, method: str, params: Json, exchange: Exchange | None = None) -> Json:
        """Raises `NotSent` only if that is certain."""
        try:
            return await self._request(method, params, exchange)
        except SessionExpired:
            # That has to pass the gate again, since the work may have been stopped meanwhile.
            if method == "tools/call":
                raise
            return await self._request(method, params, exchange)

    async def notify(self, method: str) -> None:
        if self._connection and self._connection.version and not self.modern:
            await self._connection.notify(method)

    @contextlib.contextmanager
    def serving(self, exchange: Exchange) -> Iterator[Json]:
        """Gives the parameters to send. Until the block ends, the server's messages can be for it."""
        token = next(self._tokens)
        meta = {k: v for k, v in exchange.meta.items() if k == RELATED_TASK or not k.startswith(_HOP)}
        if "progressToken" in exchange.meta:
            meta["progressToken"] = token
        if self.modern and exchange.level:
            meta[types.LOG_LEVEL_META_KEY] = exchange.level
        self._exchanges[token] = exchange
        try:
            yield exchange.params | ({"_meta": meta} if meta else {})
        finally:
            del self._exchanges[token]

    async def converse(self, exchange: Exchange, params: Json) -> Json:
        """A newer server answers with the input that it needs, and is asked again with that."""
        answer = await self.request(exchange.method, params, exchange)
        while answer.get("resultType") == "input_required":
            if not (needed := answer.get("inputRequests") or {}):
                await anyio.sleep(0.1)
            given = {"inputResponses": await exchange.gather(needed)} if needed else {}
            state = {"requestState": answer["requestState"]} if "requestState" in answer else {}
            try:
                answer = await self.request(exchange.method, params | given | state, exchange)
            except NotSent as error:
                # The first round did arrive.
                raise ConnectionClosedError(types.CONNECTION_CLOSED, str(error)) from None
        return answer

    async def tools(self) -> dict[str, types.Tool]:
        # A change that is announced meanwhile replaces `_tools`, so this listing cannot overwrite the news.
        kept: dict[str, types.Tool] = {}
        self._tools, found, cursor = kept, {}, None
        with anyio.fail_after(_LIST_SECONDS):
            while "tools" in self.capabilities:
                listed = await self.request("tools/list", {"cursor": cursor} if cursor else {})
                page = types.ListToolsResult.model_validate(listed, by_name=False)
                found.update({tool.name: tool for tool in page.tools})
                if not (cursor := page.next_cursor):
                    break
        kept.update(found)
        if check := self.on_first_listing:
            self.on_first_listing = None
            check(found)
        return found

    async def tool(self, name: str) -> types.Tool | None:
        """Asked before the gate, so that a call which cannot be sent does not become an unknown write."""
        try:
            return self._tools.get(name) or (await self.tools()).get(name)
        except (MCPError, TimeoutError, NotSent) as error:
            raise Unavailable(f"the MCP server did not list its tools: {describe(error)}") from None

    async def set_level(self, level: str) -> None:
        """A shared server sends everything, and each agent's own level is applied here."""
        level = level if self.owner else "debug"
        if not self.modern:
            await self.request("logging/setLevel", {"level": level})
        self._level = level

    async def watch(self, uri: str) -> None:
        """Have a resource's updates published to `changes`, until `unwatch`."""
        if not self.modern:
            await self.request("resources/subscribe", {"uri": uri})
        elif uri not in self._listening:
            await self._subscribe(await self.open(), uri)
        self._watchers[uri] += 1

    def unwatch(self, uri: str) -> asyncio.Task[None] | None:
        """Gives the request that tells the server, if there is one."""
        self._watchers -= Counter([uri])
        if uri in self._watchers:
            return None
        if listening := self._listening.pop(uri, None):
            listening.cancel()
        elif self._connection and not self.modern:
            return self.background.spawn(_quietly(self._connection, "resources/unsubscribe", {"uri": uri}))
        return None

    async def _request(self, method: str, params: Json, exchange: Exchange | None) -> Json:
        try:
            connection = await self.open()
        except Unavailable as error:
            raise NotSent(str(error)) from None
        headers = {}
        if self.modern and method == "tools/call" and (tool := self._tools.get(params["name"])):
            mirrored = inbound.x_mcp_header_map(tool.input_schema)
            headers = inbound.mcp_param_headers(mirrored, params.get("arguments") or {})
        before = _sender.set(exchange)
        try:
            return await connection.request(method, params, exchange.hello if exchange else None, headers)
        except SessionExpired:
            if self._connection is connection:
                self._connection, self._tools = None, {}
                connection.retire()
            raise
        except ConnectionClosedError:
            self._tools = {}
            raise
        finally:
            _sender.reset(before)

    async def _greet(self, connection: Connection) -> None:
        """A session that replaces another is given what the agent had set up in that."""
        await connection.greet(self.hello)
        self.greeting, self.modern = connection.greeting, connection.modern
        if self.modern:
            for uri in ("", *self._watchers):
                await self._subscribe(connection, uri)
            return
        if self._level:
            await _quietly(connection, "logging/setLevel", {"level": self._level})
        for uri in list(self._watchers):
            await _quietly(connection, "resources/subscribe", {"uri": uri})

    async def _subscribe(self, connection: Connection, uri: str) -> None:
        """Newer servers announce changes only to a client that has asked. With no `uri`, those of lists."""
        async with self._subscribing:
            if uri in self._listening:
                return
            self._acknowledged = acknowledged = asyncio.Event()
            wanted = {"resourceSubscriptions": [uri]} if uri else _LISTS
            self._listening[uri] = self.background.spawn(self._listen(connection, wanted, acknowledged))
            with anyio.move_on_after(_LIST_SECONDS):
                await acknowledged.wait()

    async def _listen(self, connection: Connection, wanted: Json, acknowledged: asyncio.Event) -> None:
        while True:
            try:
                await connection.request("subscriptions/listen", {"notifications": wanted})
            except (MCPError, NotSent) as error:
                log.info("the MCP server is not announcing changes: %s", describe(error))
            if not acknowledged.is_set():
                acknowledged.set()
                return
            self._tools = {}
            await anyio.sleep(_RELISTEN_SECONDS)

    def _addressee(self, params: Json, sender: Exchange | None) -> Exchange | Peer | None:
        """None if it could be for more than one agent."""
        match params:
            case {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": str(id)}}} if id in self.tasks:
                return self.tasks[id][0]
        if sender:
            return sender
        exchanges = list(self._exchanges.values())
        if len({each.peer for each in exchanges}) == 1 and (self.owner or not self._address.is_url):
            return next((each for each in exchanges if each in each.peer.requests), exchanges[-1])
        return self.owner

    async def _asked(self, method: str, params: Json) -> Json:
        # A shared session declares no capabilities, so nothing that it asks can go to the wrong agent.
        addressee = self._addressee(params, _sender.get()) if self.owner else None
        if addressee is None:
            raise MCPError(types.METHOD_NOT_FOUND, f"the client does not support {method}")
        return await addressee.ask(method, params)

    def _told(self, method: str, params: Json, context: contextvars.Context | None) -> None:
        if event := event_from_wire(method, params):
            if isinstance(event, ToolsListChanged):
                self._tools = {}
            self.background.spawn(self.changes.publish(event))
        elif method == _ACKNOWLEDGED:
            self._acknowledged.set()
        elif method == "notifications/progress":
            token: Any = params.get("progressToken")
            exchange = self._exchanges.get(token) if isinstance(token, int) else None
            if exchange and "progressToken" in exchange.meta:
                exchange.tell(method, params | {"progressToken": exchange.meta["progressToken"]})
        elif method.startswith("notifications/tasks"):
            if followed := self.tasks.get(str(params.get("taskId"))):
                followed[0].tell(method, params)
                followed[1]()
        elif method != "notifications/cancelled":
            addressee = self._addressee(params, context.get(_sender) if context else None)
            if addressee:
                addressee.tell(method, params)


async def _quietly(connection: Connection, method: str, params: Json) -> None:
    try:
        with anyio.fail_after(_LIST_SECONDS):
            await connection.request(method, params)
    except (MCPError, NotSent, TimeoutError) as error:
        log.warning("the MCP server did not take %s: %s", method, describe(error))
