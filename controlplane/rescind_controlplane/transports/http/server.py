"""Runs the HTTP server on the replica's own event loop."""

import asyncio
import contextlib
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from rescind._shared.tls import identify
from rescind_controlplane.transports.http import stalled
from rescind_fence.errors import Invalid

_DRAIN_SECONDS = 5
# Longer than load balancers keep an idle connection, so that they close it and never meet our close.
_KEEP_ALIVE_SECONDS = 75


def listen(address: str) -> socket.socket:
    """Port 0 takes a free one."""
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address)
    if not found or int(found[3]) > 65535:
        raise Invalid(f"the HTTP address must look like 127.0.0.1:8080 or [::]:8080, not {address!r}")
    family = socket.AF_INET6 if found[1] else socket.AF_INET
    try:
        return socket.create_server((found[1] or found[2], int(found[3])), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise Invalid(f"HTTP cannot be served at {address}: {error}") from None


def tls_context(cert: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    identify(context, cert, key)
    return context


def url_of(listener: socket.socket, tls: ssl.SSLContext | None = None) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The replica handles them, and stops its parts in order."""
        yield


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, closing: asyncio.Event, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Leaving the block ends the streams, and answers the requests that were taken."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        http=stalled.protocol(),
        log_config=None,
        # Paths hold users' text.
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    # Made beforehand, so that a bad certificate stops the replica before it says that it is serving.
    config.load()
    config.ssl = tls
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        closing.set()
        server.should_exit = True
        await running
