"""Putting the proxy together, and serving it over standard input and output or over HTTP."""

import contextlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Mapping, Sequence

import uvicorn
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings

import rescind
from rescind._mcp.authority import Authority
from rescind._mcp.briefing import Briefing
from rescind._mcp.calls import Calls
from rescind._mcp.server import ProxyServer
from rescind._mcp.settings import Settings
from rescind._mcp.upstream import Upstream
from rescind._run.ending import leaves

log = logging.getLogger("rescind")

_DRAIN_SECONDS = 2


async def serve(
    settings: Settings,
    server: Sequence[str],
    *,
    headers: Mapping[str, str],
    listen: tuple[str, int] | None,
    lease: float,
) -> None:
    try:
        async with contextlib.AsyncExitStack() as stack:
            listener = stack.enter_context(_bind(*listen)) if listen else None
            client = await stack.enter_async_context(rescind.connect(lease=lease))
            authority, upstream = Authority(client, settings), Upstream()
            briefing = Briefing(client, settings, authority, await client.get(settings.intent))
            stack.push_async_callback(authority.aclose)
            # A wrong token or version ends the proxy here. Stopped work does not: the agent has to be told.
            with contextlib.suppress(rescind.Revoked, rescind.Refused):
                await authority.term(settings.version)
            await stack.enter_async_context(upstream.connect(server, headers))
            if configured := settings.read_only | settings.writes:
                for name in sorted(configured.difference(await upstream.tools())):
                    log.warning("%r is configured, but the server does not list it: check its spelling", name)
            proxy = ProxyServer(upstream, Calls(settings, authority, briefing, upstream))
            await (_over_http(proxy, listener) if listener else _over_stdio(proxy))
    except ExceptionGroup as group:
        raise leaves(group)[0] from None


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise rescind.Invalid(f"cannot listen on {host}:{port}: {error.strerror}") from None


async def _over_stdio(proxy: ProxyServer) -> None:
    # The thread that reads standard input cannot be interrupted, so a gentler Ctrl-C would hang.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    async with stdio_server() as (reader, writer):
        await proxy.run(reader, writer, proxy.create_initialization_options())


async def _over_http(proxy: ProxyServer, listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    # Otherwise any page in the user's browser could call the tools.
    hosts = [f"{name}:*" for name in (host, "localhost")]
    local = ipaddress.ip_address(address).is_loopback
    security = TransportSecuritySettings(
        validate_host=local, allowed_hosts=hosts, allowed_origins=[f"http://{name}" for name in hosts]
    )
    if not local:
        log.warning("the proxy has no authentication: whoever can reach %s can call its tools", host)
    app = proxy.streamable_http_app(transport_security=security)
    http = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=_DRAIN_SECONDS))
    # uvicorn raises the signal again once it has stopped, which must not end the process before the run.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, http.handle_exit)
    print(f"rescind mcp is serving http://{host}:{port}/mcp", flush=True)
    await http.serve([listener])
