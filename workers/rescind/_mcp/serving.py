"""Putting the proxy together, and serving it over standard input and output or over HTTP."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import Any

import uvicorn
from mcp import MCPError
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings

import rescind
from rescind._mcp import process
from rescind._mcp.access import Guard, Listen
from rescind._mcp.agents import Agent, SharedAcknowledgements
from rescind._mcp.authority import Authority
from rescind._mcp.briefing import Briefing
from rescind._mcp.callers import Callers
from rescind._mcp.calls import Calls
from rescind._mcp.connection import Address, NotSent
from rescind._mcp.server import ProxyServer
from rescind._mcp.settings import Settings
from rescind._mcp.upstream import Upstream
from rescind._run.ending import leaves

log = logging.getLogger("rescind")

_DRAIN_SECONDS = 2
# From a signal to the end of the process, however the shutdown goes.
_SHUTDOWN_SECONDS = 30


async def serve(settings: Settings, server: Address, *, listen: Listen | None, lease: float) -> None:
    signalled: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    try:
        async with contextlib.AsyncExitStack() as stack:
            listener = stack.enter_context(listen.bind()) if listen else None
            client = await stack.enter_async_context(rescind.connect(lease=lease))
            authority, shared = Authority(client, settings), SharedAcknowledgements(client, settings.intent)
            briefing = Briefing(client, settings, authority, await client.get(settings.intent))
            if listen or settings.agent:
                # A control plane of release 0.1 cannot, which matters only to an agent that has a name.
                with contextlib.suppress(*() if settings.agent else [rescind.RescindError]):
                    await shared.begin()
            stack.push_async_callback(authority.aclose)
            # A wrong token or version ends the proxy here. Stopped work does not: the agent has to be told.
            with contextlib.suppress(rescind.Revoked, rescind.Refused):
                await authority.term(settings.version)
            callers = Callers(server, lambda name: Agent(name, settings, shared), single=not listen)
            stack.push_async_callback(callers.aclose)
            callers.first.on_first_listing = lambda tools: _check_spelling(settings, set(tools))
            await (_try(callers.first) if listen else callers.first.start())
            proxy = ProxyServer(callers, Calls(settings, authority, briefing), settings.agent)
            stack.push_async_callback(proxy.aclose)
            await (
                _over_http(proxy, listen, listener, settings)
                if listen and listener
                else _over_stdio(proxy, signalled)
            )
    except ExceptionGroup as group:
        raise leaves(group)[0] from None
    finally:
        # The thread that reads standard input cannot be interrupted, so an ordinary exit would hang.
        if signalled.done():
            _die(signalled.result())


async def _try(upstream: Upstream) -> None:
    await upstream.open()
    with contextlib.suppress(MCPError, NotSent, TimeoutError):
        await upstream.tools()


def _check_spelling(settings: Settings, listed: set[str]) -> None:
    for name in sorted((settings.read_only | settings.writes) - listed):
        log.warning("%r is configured, but the server does not list it: check its spelling", name)


def _stop_signals() -> list[signal.Signals]:
    hung_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hung_up]


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


async def _over_stdio(proxy: ProxyServer, signalled: asyncio.Future[int]) -> None:
    """Also returns on a signal, so that what is under way is cancelled at the server."""
    loop = asyncio.get_running_loop()

    async def run() -> None:
        async with stdio_server() as (reader, writer):
            await proxy.run(reader, writer, proxy.create_initialization_options())

    def stop(number: int) -> None:
        if not signalled.done():
            signalled.set_result(number)
            running.cancel()
            loop.call_later(_SHUTDOWN_SECONDS, _die, number)

    running = asyncio.create_task(run())
    for number in _stop_signals():
        loop.add_signal_handler(number, stop, number)
    either: list[asyncio.Future[Any]] = [running, signalled]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not signalled.done():
        running.result()


async def _over_http(proxy: ProxyServer, listen: Listen, listener: socket.socket, settings: Settings) -> None:
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    app = proxy.streamable_http_app(
        # The guard checks Host and Origin, and knows the address that each request came to.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=process.MESSAGE_BYTES,
    )
    guarded = Guard(app, listen, settings.agent, proxy.stream_opened)
    config = uvicorn.Config(guarded, ws="none", log_config=None, timeout_graceful_shutdown=_DRAIN_SECONDS)
    http = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, which must not end the process before the run.
    for number in _stop_signals():
        signal.signal(number, http.handle_exit)
    print(f"rescind mcp is serving http://{host}:{port}/mcp", flush=True)
    await http.serve([listener])
