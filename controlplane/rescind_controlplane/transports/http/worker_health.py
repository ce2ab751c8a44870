"""The health probes and metrics that `rescind worker` and `rescind gateway` serve with `--http`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from rescind._connection.session import Session
from rescind._worker.dispatch import Dispatcher
from rescind_fence.errors import RescindError
from rescind_fence.model.tasks import CountQueued

# Less than a scrape's usual timeout, so that an outage costs one series and not all of them.
_COUNT_SECONDS = 3


@dataclass
class Serving:
    session: Session
    # A gateway has neither.
    dispatcher: Dispatcher | None = None
    tasks: list[str] = field(default_factory=list)


class WorkerHealth:
    def __init__(self) -> None:
        self.serving: Serving | None = None
        self.stopping = asyncio.Event()

    @property
    def ready(self) -> bool:
        return bool(self.serving and self.serving.session.caller.bus.connected and not self.stopping.is_set())

    async def metrics(self) -> str:
        if not (self.serving and self.serving.dispatcher):
            return ""
        session, gauges = self.serving.session, {"running": self.serving.dispatcher.busy}
        # Left out when unknown: a zero would have the pool scaled down during an outage.
        with suppress(RescindError, TimeoutError):
            async with asyncio.timeout(_COUNT_SECONDS):
                gauges["queued"] = await session.caller.call(CountQueued(self.serving.tasks, session.labels))
        return "".join(
            f"# TYPE rescind_worker_tasks_{name} gauge\nrescind_worker_tasks_{name} {value}\n"
            for name, value in gauges.items()
        )

    @asynccontextmanager
    async def served(self, address: str) -> AsyncIterator[str]:
        """Gives its URL. It shares the tasks' event loop, so a loop that is stuck fails every probe."""
        # Here, so that other commands do not load the web stack.
        from starlette.applications import Starlette
        from starlette.requests import Request
        from starlette.responses import JSONResponse, Response
        from starlette.routing import Route

        from rescind_controlplane.transports.http.server import listen, serving, url_of

        def probe(name: str, holds: Callable[[], bool]) -> Callable[[Request], Awaitable[Response]]:
            async def answer(request: Request) -> Response:
                return JSONResponse({name: holds()}, 200 if holds() else 503)

            return answer

        async def metrics(request: Request) -> Response:
            return Response(await self.metrics(), media_type="text/plain; version=0.0.4")

        routes = [
            Route("/healthz", probe("alive", lambda: True)),
            Route("/startupz", probe("started", lambda: self.serving is not None)),
            Route("/readyz", probe("ready", lambda: self.ready)),
            Route("/metrics", metrics),
        ]
        with listen(address) as listener:
            url = url_of(listener)
            async with serving(Starlette(routes=routes), listener, asyncio.Event()):
                yield url
