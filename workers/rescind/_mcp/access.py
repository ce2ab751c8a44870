"""Who may call the proxy over HTTP, and which agent each request is from."""

import hmac
import ipaddress
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rescind_fence import limits
from rescind_fence.errors import Invalid

_AGENT = "rescind.agent"


@dataclass(frozen=True)
class Listen:
    host: str
    port: int
    # What every request must have as its bearer token.
    token: str | None
    # Names that callers reach it by, beside its address.
    names: Sequence[str]

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            address = str(socket.getaddrinfo(self.host, self.port, family, socket.SOCK_STREAM)[0][4][0])
            if self.token is None and not ipaddress.ip_address(address).is_loopback:
                raise Invalid(
                    f"{self.host} is beyond loopback, where anyone could call the tools: "
                    "give --listen-token VARIABLE, and have callers send its value as a bearer token"
                )
            return socket.create_server((address, self.port), family=family)
        except (OSError, UnicodeError) as error:
            raise Invalid(f"cannot listen on {self.host}:{self.port}: {error}") from None


def agent_of(scope: Scope) -> str | None:
    """Its name. A cookie would not do in place of one, since agents can share an HTTP client."""
    return scope[_AGENT]  # type: ignore[no-any-return]


class Guard:
    def __init__(
        self, app: ASGIApp, listen: Listen, agent: str | None, stream_opened: Callable[[str], None]
    ) -> None:
        self._app, self._token, self._agent, self._stream_opened = app, listen.token, agent, stream_opened
        self._names = {name.lower().strip("[]") for name in ("localhost", listen.host, *listen.names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        if refusal := self._refusal(request):
            await refusal(scope, receive, send)
            return
        scope[_AGENT] = request.query_params.get("agent", self._agent)

        async def sending(message: Message) -> None:
            starting = message["type"] == "http.response.start"
            await send(message)
            if starting and request.method == "GET" and message["status"] == 200:
                self._stream_opened(request.headers.get("mcp-session-id", ""))

        await self._app(scope, receive, sending)

    def _refusal(self, request: Request) -> PlainTextResponse | None:
        # Otherwise any page in a user's browser could call the tools.
        ours = self._names | {request.scope["server"][0]}
        if len(hosts := request.headers.getlist("host")) != 1 or _host(f"//{hosts[0]}") not in ours:
            return PlainTextResponse("The proxy is not known by this name: see --allow-host.", 421)
        if any(_host(origin) not in ours for origin in request.headers.getlist("origin")):
            return PlainTextResponse("Pages from this origin may not call the proxy.", 403)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self._token.encode())
        ):
            return PlainTextResponse("The proxy needs its bearer token.", 401, {"WWW-Authenticate": "Bearer"})
        try:
            limits.name("the agent's name", request.query_params.get("agent", "none"))
        except Invalid as error:
            return PlainTextResponse(str(error), 400)
        return None


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
