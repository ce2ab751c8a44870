"""Reading a request's body, within the replica's bounds on bytes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from rescind_controlplane.server import estimates
from rescind_controlplane.server.load_shedding import LARGE
from rescind_controlplane.server.memory import overloaded
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http import stalled
from rescind_controlplane.transports.http.context import CALL_SECONDS, HttpContext, resending
from rescind_controlplane.transports.http.problems import Rejected
from rescind_fence import limits, wire
from rescind_fence.requests import Priority

_BODY_SECONDS = 30


@contextlib.asynccontextmanager
async def held(ctx: HttpContext, method: str) -> AsyncIterator[bytes]:
    """The body, with memory set aside for what it will be decoded into."""
    shedder, tenant, priority = ctx.backend.shedder, ctx.principal.tenant, ROUTES[method].request.priority
    async with contextlib.AsyncExitStack() as stack:

        async def take(size: int) -> None:
            if not shedder.hold(priority, tenant, size):
                raise overloaded()
            stack.callback(shedder.release, priority, tenant, size)

        async def hold(size: int) -> None:
            # A stop waits for capacity with its body unread, since its caller may not ask again.
            await (resending(lambda: take(size)) if priority is Priority.STOP else take(size))
            stalled.take_on(ctx.http)

        content = await _read(ctx.http, hold)
        if estimates.SMALL < len(content) <= LARGE:
            await hold(len(content))
        if len(content) > estimates.SMALL and (estimate := estimates.of(method, len(content))):
            await stack.enter_async_context(ctx.backend.memory.reserve(tenant, estimate, CALL_SECONDS))
            ctx.reserved = True
        stalled.take_on(ctx.http)
        yield content


async def discard(request: Request) -> None:
    """What has arrived of an unread body would otherwise stay in memory as long as its connection."""
    if "expect" not in request.headers:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await request.receive()


async def _read(request: Request, hold: Callable[[int], Awaitable[None]]) -> bytes:
    """Read the body. A large one reserves its whole size at once, or many could each get half way."""
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                if len(content) <= LARGE < len(content) + len(chunk):
                    # The header means nothing beside chunks.
                    chunked = "transfer-encoding" in request.headers
                    size = wire.MESSAGE_BYTES if chunked else int(request.headers["content-length"])
                    await hold(min(size, wire.MESSAGE_BYTES))
                content += chunk
                if len(content) > wire.MESSAGE_BYTES:
                    detail = f"the body is over {wire.MESSAGE_BYTES // limits.KIB} KiB"
                    raise Rejected(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "malformed", detail)
    except (TimeoutError, ClientDisconnect):
        raise Rejected(HTTPStatus.REQUEST_TIMEOUT, "malformed", "the body did not arrive whole") from None
    return bytes(content)
