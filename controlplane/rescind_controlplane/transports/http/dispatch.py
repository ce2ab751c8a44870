"""What every API request goes through, in order: origin, token, role, decoding, idempotency, handler."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from rescind_controlplane.server import estimates, service
from rescind_controlplane.server.load_shedding import LARGE
from rescind_controlplane.server.memory import overloaded
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http import decoding, idempotency, stalled
from rescind_controlplane.transports.http.api.receipts import receipt
from rescind_controlplane.transports.http.context import CALL_SECONDS, Backend, HttpContext, resending
from rescind_controlplane.transports.http.endpoints import Endpoint
from rescind_controlplane.transports.http.problems import Rejected
from rescind_fence import limits, wire
from rescind_fence.errors import Conflict, Forbidden, RescindError, Unavailable
from rescind_fence.model.erasure import Erase
from rescind_fence.model.intents import Intent
from rescind_fence.model.operations import Resolve
from rescind_fence.model.receipts import Receipt
from rescind_fence.records.answers import Reply
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Unverified

T = TypeVar("T")
_BODY_SECONDS = 30


async def respond(backend: Backend, endpoint: Endpoint, request: Request) -> Response:
    response = await _respond(backend, endpoint, request)
    if response.status_code >= HTTPStatus.BAD_REQUEST:
        await _discard_body(request)
    return response


async def _respond(backend: Backend, endpoint: Endpoint, request: Request) -> Response:
    ctx = None
    try:
        ctx = await _authenticate(backend, endpoint, request)
        arguments = decoding.parameters(request, endpoint)
        async with _held_body(ctx, endpoint.request.method) as content:
            arguments |= decoding.body(request, endpoint, content)
            if endpoint.method == "POST":
                return _response(endpoint, await _post(ctx, endpoint, arguments))
        # A GET's body is ignored, and a stream must not keep it.
        ctx.reserved, content = False, b""
        answer = await _unless_disconnected(request, endpoint.handler(ctx, **arguments))
        if endpoint.media_type:
            return _Stream(answer, endpoint.media_type)
        return _response(endpoint, _reply(answer))
    except Rejected as rejected:
        return rejected.response()
    except RescindError as error:
        expected = ctx and ctx.expected_version
        if expected and isinstance(error, Conflict) and error.current_version not in (None, expected):
            status, current = HTTPStatus.PRECONDITION_FAILED, error.current_version
            return Rejected(status, error.code, str(error), current_version=current).response()
        # However early this copy failed, an earlier one under the same key may have made the change.
        keyed = endpoint.method == "POST" and "idempotency-key" in request.headers
        return Rejected.of(error, changing=keyed or bool(ctx and ctx.changing)).response()


async def _authenticate(backend: Backend, endpoint: Endpoint, request: Request) -> HttpContext:
    # No cookie is ever accepted, so another site has no credentials to ride on. This is a second line.
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Forbidden("a page of another site may not call this API")
    token = decoding.bearer(request)
    queue_as(endpoint.request.priority, "")
    try:
        principal = await resending(lambda: backend.authenticate(token))
    except Forbidden as error:
        raise Rejected(HTTPStatus.UNAUTHORIZED, "unauthenticated", str(error)) from None
    queue_as(service.route_for(principal, endpoint.request.method).request.priority, principal.tenant)
    return HttpContext(backend, request, principal, decoding.expected_version(request, endpoint))


async def _post(ctx: HttpContext, endpoint: Endpoint, arguments: dict[str, Any]) -> Reply:
    example = "up to 200 ASCII characters with no space"
    if not (given := decoding.header(ctx.http, "Idempotency-Key", decoding.IDEMPOTENCY_KEY, example)):
        return _reply(await endpoint.handler(ctx, **arguments))
    # How long the caller waits is no part of what it asks for.
    asked = {name: value for name, value in arguments.items() if name != "wait"}
    key = idempotency.Key(ctx.backend.store, ctx.principal, given)
    fingerprint = limits.digest(endpoint.name, asked, ctx.expected_version)
    # An erasure takes the keys that are bound to its intent, and its own must go on working.
    bind = partial(key.bind, fingerprint, "" if endpoint.request is Erase else arguments.get("intent", ""))
    try:
        bound = await resending(bind)
    except Unavailable as error:
        # A cancel gets in even then, without its key: one made twice is better than one not made.
        # In a Cluster, the key's node may be lost while the intent's is not.
        reachable = isinstance(error, Unverified) or ctx.backend.store.router.topology.kind == "cluster"
        if not (reachable and endpoint.path.endswith("/cancel")):
            raise
        return _reply(await endpoint.handler(ctx, **arguments))
    ctx.id, ctx.keep = bound.request, idempotency.LIFETIME
    if bound.reply is None:
        reply = _reply(await endpoint.handler(ctx, **arguments))
        # An erasure's answer moves on. A resolution's is kept by the store, which leaves out erased text.
        if not (endpoint.recheck or endpoint.request in (Erase, Resolve)):
            await key.keep(bound, reply)
        return reply
    if endpoint.answer is not Receipt:
        return bound.reply
    # An old receipt may have been corrected since, so it is read again, for the same revocation.
    first = msgspec.json.decode(bound.reply.content, type=Receipt)
    if not first.cause.epoch:
        return bound.reply
    again = await receipt(ctx, first.intent, epoch=first.cause.epoch, wait=arguments["wait"])
    return _reply(replace(again, unjournalled=first.unjournalled))


async def _unless_disconnected(request: Request, reading: Awaitable[T]) -> T:
    """Some readings take hundreds of requests, and are not worth finishing for a caller that has gone."""
    work, gone = asyncio.ensure_future(reading), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise Rejected(HTTPStatus.REQUEST_TIMEOUT, "abandoned", "the caller has gone")
        return work.result()
    finally:
        work.cancel()
        gone.cancel()


class _Stream(StreamingResponse):
    """Closes its generator, which Starlette leaves to the garbage collector when the caller goes."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(chunks, media_type=media_type, headers={"X-Accel-Buffering": "no"})
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._chunks):
            await super().__call__(scope, receive, send)


def _reply(answer: Any) -> Reply:
    etag = f'"{answer.version}"' if isinstance(answer, Intent) else None
    return Reply(msgspec.json.encode(answer).decode(), etag)


def _response(endpoint: Endpoint, reply: Reply) -> Response:
    headers = {"ETag": reply.etag} if reply.etag else None
    return Response(reply.content, endpoint.status, headers, "application/json")


@contextlib.asynccontextmanager
async def _held_body(ctx: HttpContext, method: str) -> AsyncIterator[bytes]:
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

        content = await _read_body(ctx.http, hold)
        if estimates.SMALL < len(content) <= LARGE:
            await hold(len(content))
        if len(content) > estimates.SMALL and (estimate := estimates.of(method, len(content))):
            await stack.enter_async_context(ctx.backend.memory.reserve(tenant, estimate, CALL_SECONDS))
            ctx.reserved = True
        stalled.take_on(ctx.http)
        yield content


async def _discard_body(request: Request) -> None:
    """What has arrived of an unread body would otherwise stay in memory as long as its connection."""
    if "expect" not in request.headers:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await request.receive()


async def _read_body(request: Request, hold: Callable[[int], Awaitable[None]]) -> bytes:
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
