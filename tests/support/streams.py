"""A real uvicorn that streams turns, and a reader of its events."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route

from rescind.integrations.starlette import TurnResponse
from tests.support.harness import PATIENCE, until


class Site:
    def __init__(self, world, client):
        self.world, self.client, self.chat = world, client, "chat 1"
        self.routes = [Route("/{n:int}", self._respond, methods=["POST"])]
        self._messages = []

    async def _respond(self, request):
        text, answer, options = self._messages[request.path_params["n"]]
        return TurnResponse(self.client, self.chat, text, answer, **options)

    def send(self, text, answer, **options):
        self._messages.append((text, answer, options))
        return Reader(self, f"/{len(self._messages) - 1}")


@asynccontextmanager
async def serving(world, client, middleware=()):
    site = Site(world, client)
    app = Starlette(routes=site.routes, middleware=middleware)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = world.spawn(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(
                base_url=url, timeout=PATIENCE, trust_env=False, verify=False
            ) as site.http:
                yield site
        finally:
            server.should_exit = True
            await asyncio.wait_for(running, PATIENCE)


class Reader:
    """One request. A response that is cut short fails it."""

    def __init__(self, site, path):
        self.events, self.comments = [], 0
        self.task = site.world.spawn(self._read(site.http, path))

    async def _read(self, http, path):
        async with http.stream("POST", path) as response:
            assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
            async for line in response.aiter_lines():
                if line.startswith(":"):
                    self.comments += 1
                elif line:
                    self.events.append(json.loads(line.removeprefix("data: ")))

    @property
    def items(self):
        return [event["item"] for event in self.events if event["type"] == "item"]

    async def turn(self):
        return (await until(lambda: self.events))[0]["turn"]

    async def end(self):
        await asyncio.wait_for(self.task, PATIENCE)
        assert [event for event in self.events if event["type"] == "end"] == self.events[-1:]
        return self.events[-1]

    async def disconnect(self):
        self.task.cancel()
        await asyncio.wait([self.task])
