"""The ASGI application: the API, the pages that need no token, and the headers that every answer has."""

import asyncio
import functools
from http import HTTPStatus
from pathlib import Path

import msgspec
import prometheus_client
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.telemetry import metrics
from rescind_controlplane.transports.http import dispatch, openapi
from rescind_controlplane.transports.http.api import ENDPOINTS
from rescind_controlplane.transports.http.context import Backend
from rescind_controlplane.transports.http.endpoints import Endpoint
from rescind_controlplane.transports.http.problems import Rejected
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.transactions import keys, one
from rescind_fence.transactions.steps import Get

_CONSOLE = Path(__file__).parents[2] / "console"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_READY_SECONDS = 2
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def application(backend: Backend, bus: NatsConnection, *, gate: bool) -> ASGIApp:
    """A replica that is no gate serves its health and metrics alone."""
    routes = [Route("/healthz", _alive), Route("/readyz", functools.partial(_ready, backend, bus))]
    routes.append(Route("/metrics", _metrics))
    if gate:
        routes += [Route("/openapi.json", _document), *_api(backend), *_console()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _unrouted, Exception: _fault})
    app.router.redirect_slashes = False
    return _outermost(app)


def _outermost(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # Routed before it is decoded, so that a slash in an id stays in its segment.
        await app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, with_headers)

    return serve


def _api(backend: Backend) -> list[Route]:
    """One route for each path, so that a 405 lists all of its methods."""
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(endpoint.path, {})[endpoint.method] = endpoint

    async def serve(methods: dict[str, Endpoint], request: Request) -> Response:
        return await dispatch.respond(backend, methods[request.method], request)

    routes = [Route(path, functools.partial(serve, methods)) for path, methods in paths.items()]
    for route, methods in zip(routes, paths.values(), strict=True):
        # Without the HEAD that Starlette would add, which a stream would never finish answering.
        route.methods = set(methods)
    return routes


def _console() -> list[Route]:
    """The files are listed once, so no path from a request ever reaches the file system."""

    async def serve(file: Path, request: Request) -> Response:
        return FileResponse(file, media_type=_MEDIA_TYPES[file.suffix])

    files = {
        f"/console/{f.relative_to(_CONSOLE)}": f for f in _CONSOLE.rglob("*") if f.suffix in _MEDIA_TYPES
    }
    files["/"] = files.pop("/console/index.html")
    return [Route(path, functools.partial(serve, file)) for path, file in files.items()]


async def _document(request: Request) -> Response:
    return Response(msgspec.json.encode(openapi.document()), media_type="application/json")


async def _metrics(request: Request) -> Response:
    metrics.flush()
    page = await asyncio.to_thread(prometheus_client.generate_latest)
    return Response(page, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _alive(request: Request) -> Response:
    return JSONResponse({"alive": True})


async def _ready(backend: Backend, bus: NatsConnection, request: Request) -> Response:
    """NATS is reported and not required: with it down, this is how a cancel gets in."""
    store, redis = backend.store, True
    queue_as(Priority.STOP, "")
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await store.read(store.home, one(Get(keys.LAYOUT, "layout"), bool), "either")
    except (Unavailable, TimeoutError):
        redis = False
    ready = redis and not backend.closing.is_set()
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return JSONResponse({"ready": ready, "redis": redis, "nats": bus.connected}, status)


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    detail = f"there is no {request.method} for this path; /openapi.json lists what there is"
    response = Rejected(HTTPStatus(error.status_code), "no_such_endpoint", detail).response()
    response.headers.update(error.headers or {})
    return response


async def _fault(request: Request, error: Exception) -> Response:
    failure = RescindError("the request failed in the control plane; its log has the cause")
    return Rejected.of(failure, changing=request.method != "GET").response()
