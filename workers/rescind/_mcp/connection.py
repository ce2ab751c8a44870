"""One session with the real server, in whichever revision of the protocol that speaks.

Messages stay as JSON, since the SDK's typed client drops what it does not know, such as tasks.
"""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from rescind._effects.invoke import describe
from rescind._errors import NotCommitted
from rescind._mcp import process
from rescind._run.ending import leaves
from rescind._shared.background import Tasks
from rescind_fence.errors import Invalid, Unavailable

log = logging.getLogger("rescind")

Json = dict[str, Any]

# Generous, since a server's command may have to download the server.
_START_SECONDS = 120
_DISCOVER_SECONDS = _PING_SECONDS = 10
# Each is raised before a byte of the request is written.
_UNCONNECTED = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout
_UNAUTHORIZED = 401


class NotSent(NotCommitted):
    """The server did not get a request, or turned it away unread."""


class SessionExpired(NotSent):
    pass


class _TurnedAway(httpx2.RequestError):
    """The SDK's own error would not say which status it was."""


@dataclass(frozen=True)
class Address:
    """The server's command and environment, or its URL and headers."""

    words: Sequence[str]
    headers: Mapping[str, str]
    env: Mapping[str, str]

    def __post_init__(self) -> None:
        if self.is_url and self.words[1:]:
            raise Invalid(f"a server's URL takes no arguments, and {self.words[1]!r} follows it")
        if self.headers and not self.is_url:
            raise Invalid("headers are for a server that is given by URL")

    @property
    def is_url(self) -> bool:
        return self.words[0].lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Hello:
    """What a client says of itself."""

    version: str
    info: Json
    capabilities: Json

    @property
    def modern(self) -> bool:
        """From 2026-07-28 there is no handshake and no session, and a server sends no requests."""
        return self.version not in HANDSHAKE_PROTOCOL_VERSIONS


OWN_HELLO = Hello(LATEST_MODERN_VERSION, {"name": "rescind", "version": "1"}, {})


class Connection:
    _dispatcher: JSONRPCDispatcher[Any]

    def __init__(
        self,
        address: Address,
        asked: Callable[[str, Json], Awaitable[Json]],
        told: Callable[[str, Json, contextvars.Context | None], None],
    ) -> None:
        """`told` also gets the context of the request on whose HTTP response the notification came."""
        self._address, self._asked, self._told = address, asked, told
        self.hello, self.version = OWN_HELLO, ""
        # The server's answer to `initialize` or to `server/discover`.
        self.greeting: Json = {}
        self._closing, self.ended = asyncio.Event(), False
        self._requests, self._retired = 0, False

    @property
    def modern(self) -> bool:
        return self.version == LATEST_MODERN_VERSION

    async def start(self, owner: Tasks) -> None:
        started = asyncio.get_running_loop().create_future()
        owner.adopt(asyncio.create_task(self._hold(started), context=contextvars.Context()))
        if error := await asyncio.shield(started):
            raise Unavailable(f"the MCP server did not start: {describe(error)}")

    async def greet(self, hello: Hello) -> None:
        """In the agent's own revision if it can, since a server may behave otherwise in another."""
        self.hello = hello
        first, second = (self._discover, self._initialize)[:: 1 if hello.modern else -1]
        try:
            with anyio.fail_after(_START_SECONDS):
                try:
                    await first()
                except MCPError as refusal:
                    try:
                        await second()
                    except MCPError as error:
                        # A server that was slow to start has taken the first for the start of a connection.
                        if not (hello.modern and error.code == types.UNSUPPORTED_PROTOCOL_VERSION):
                            raise (error if hello.modern else refusal) from None
                        await first()
        except TimeoutError:
            raise Unavailable(f"the MCP server did not answer within {_START_SECONDS} s") from None
        except (MCPError, NotSent) as error:
            raise Unavailable(f"the MCP server did not start: {error}") from None

    async def request(
        self, method: str, params: Json, hello: Hello | None = None, headers: Mapping[str, str] | None = None
    ) -> Json:
        options: CallOptions = {"headers": self._headers(method, params) | dict(headers or {})}
        return await self._send(method, self._stamped(params, hello) if self.modern else params, options)

    async def notify(self, method: str, params: Json | None = None) -> None:
        await self._dispatcher.notify(method, params, {"headers": self._headers(method, {})})

    def retire(self) -> None:
        """Close it once its requests have been answered, so that none is left in doubt for nothing."""
        self._retired = True
        if not self._requests:
            self.close()

    def close(self) -> None:
        self._closing.set()

    async def _send(self, method: str, params: Json, options: CallOptions) -> Json:
        if self.ended:
            raise NotSent("the MCP server has exited")
        self._requests += 1
        try:
            return await self._dispatcher.send_raw_request(method, params, options)
        except SessionNotFoundError as error:
            if await self._has_expired():
                raise SessionExpired("the MCP server has ended the session (HTTP 404)") from None
            if method != "tools/call":
                raise
            why = f"the MCP server answered HTTP 404, and may have run the tool: {error}"
            raise ConnectionClosedError(types.CONNECTION_CLOSED, why) from None
        except ConnectionClosedError as error:
            cause = error.__cause__
            if isinstance(cause, _TurnedAway):
                raise NotSent(str(cause)) from None
            # A GET resumes the answer to a request that did arrive.
            if isinstance(cause, _UNCONNECTED) and cause.request.method == "POST":
                raise NotSent(f"no connection could be made to the MCP server: {describe(cause)}") from None
            raise
        finally:
            self._requests -= 1
            if self._retired:
                self.retire()

    async def _has_expired(self) -> bool:
        """A server may also answer 404 to a request that it has acted on, so one 404 proves nothing."""
        options: CallOptions = {"headers": self._headers("ping", {}), "timeout": _PING_SECONDS}
        try:
            await self._dispatcher.send_raw_request("ping", {}, options)
        except MCPError as error:
            return isinstance(error, SessionNotFoundError) and error.code != types.METHOD_NOT_FOUND
        return False

    async def _discover(self) -> None:
        headers = {
            inbound.MCP_PROTOCOL_VERSION_HEADER: LATEST_MODERN_VERSION,
            inbound.MCP_METHOD_HEADER: "server/discover",
        }
        options: CallOptions = {"headers": headers, "timeout": _DISCOVER_SECONDS, "cancel_on_abandon": False}
        found = await self._send("server/discover", self._stamped({}, None), options)
        if LATEST_MODERN_VERSION not in (found.get("supportedVersions") or ()):
            raise MCPError(types.INVALID_REQUEST, "it speaks no revision of the protocol that the proxy does")
        self.greeting, self.version = found, LATEST_MODERN_VERSION

    async def _initialize(self) -> None:
        hello = self.hello
        params = {
            "protocolVersion": LATEST_HANDSHAKE_VERSION if hello.modern else hello.version,
            "clientInfo": hello.info,
            "capabilities": hello.capabilities,
        }
        found = await self._send("initialize", params, {"cancel_on_abandon": False})
        if (version := found.get("protocolVersion")) not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise MCPError(types.INVALID_REQUEST, f"the proxy does not speak its revision, {version!r}")
        self.greeting, self.version = found, str(version)
        await self.notify("notifications/initialized")

    def _stamped(self, params: Json, hello: Hello | None) -> Json:
        hello = hello or self.hello
        stamp = {
            types.PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION,
            types.CLIENT_INFO_META_KEY: hello.info,
            types.CLIENT_CAPABILITIES_META_KEY: hello.capabilities,
        }
        return params | {"_meta": params.get("_meta", {}) | stamp}

    def _headers(self, method: str, params: Json) -> dict[str, str]:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version}
        if self.modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(method, "taskId")), str):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        return headers

    async def _hold(self, started: asyncio.Future[BaseException | None]) -> None:
        """In a task of its own, since it outlasts the request that needed it."""
        try:
            async with _transport(self._address) as (reader, writer), anyio.create_task_group() as group:
                self._dispatcher = JSONRPCDispatcher(reader, writer, on_stream_exception=_unreadable)
                await group.start(self._dispatch, reader)
                started.set_result(None)
                await self._closing.wait()
                group.cancel_scope.cancel()
        except Exception as error:
            if started.done():
                log.warning("the connection to the MCP server failed: %s", describe(leaves(error)[0]))
            else:
                started.set_result(leaves(error)[0])
        finally:
            self.ended = True

    async def _dispatch(self, reader: Any, *, task_status: Any) -> None:
        async def asked(_: object, method: str, params: Mapping[str, Any] | None) -> Json:
            return {} if method == "ping" else await self._asked(method, dict(params or {}))

        # Not in a task for each, which could be overtaken by the answer that follows it.
        def told(method: str, params: Mapping[str, Any] | None) -> bool:
            self._told(method, dict(params or {}), getattr(reader, "last_context", None))
            return True

        async def unused(*_: object) -> None: ...

        try:
            await self._dispatcher.run(asked, unused, told, task_status=task_status)
        finally:
            self.ended = True
            self.close()


async def _unreadable(error: Exception) -> None:
    log.warning("the MCP server sent something unreadable: %s", describe(error))


@contextlib.asynccontextmanager
async def _transport(address: Address) -> AsyncIterator[Any]:
    if not address.is_url:
        async with process.started(address.words, address.env) as streams:
            yield streams
        return
    # No limit on reading: a write has its own timeout, and an answer that comes later is still recorded.
    http = httpx2.AsyncClient(
        headers=dict(address.headers),
        timeout=httpx2.Timeout(30, read=None),
        event_hooks={"response": [_raise_if_turned_away]},
    )
    async with (
        http,
        streamable_http_client(
            address.words[0],
            http_client=http,
            keep_open_on_network_error=True,
            max_sse_event_size=process.MESSAGE_BYTES,
        ) as streams,
    ):
        yield streams


async def _raise_if_turned_away(response: httpx2.Response) -> None:
    """The specification gives this answer only to a request that was not acted on."""
    if response.request.method == "POST" and response.status_code == _UNAUTHORIZED:
        raise _TurnedAway("the MCP server did not accept the proxy's credentials (HTTP 401)")
