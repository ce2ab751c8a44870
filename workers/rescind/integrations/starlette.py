"""For Starlette and FastAPI: a response that streams a turn as server-sent events. It needs no extra."""

import contextlib
from collections.abc import Mapping
from typing import Any

import anyio
from starlette.background import BackgroundTask
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rescind import Client
from rescind.integrations.streaming import Answer, TurnStream
from rescind_fence import limits

__all__ = ["TurnResponse"]

# Caches and proxies must pass each event on as it comes. The second is for nginx.
_HEADERS = {"cache-control": "no-store, no-transform", "x-accel-buffering": "no"}


class TurnResponse(Response):
    """Runs `answer(turn)`, an async generator, in a turn, and sends the events of a `TurnStream`.

    The status is always 200, and the last event says how the turn ended. A comment is sent after each
    `keep_alive` seconds of silence. If the browser disconnects, the turn is stopped, unless
    `on_disconnect="finish"` is given. That and the other options are those of `TurnStream` and `Client.turn`.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        client: Client,
        conversation: str,
        text: str | None,
        answer: Answer,
        *,
        keep_alive: float = 15,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
        **options: Any,
    ) -> None:
        limits.seconds("keep_alive", keep_alive, 0.01)
        self._stream = TurnStream(client, conversation, text, answer, **options)
        self._keep_alive = keep_alive
        # As in Starlette's own streams: the base class would give it an empty body, and a length.
        self.status_code, self.background = 200, background
        self.init_headers(_HEADERS | {name.lower(): value for name, value in (headers or {}).items()})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._stream, anyio.create_task_group() as tasks:
            # From ASGI 2.4 a send fails too, but a turn that is silent must not go on until its next one.
            tasks.start_soon(_until_disconnect, receive, tasks.cancel_scope)
            with contextlib.suppress(OSError):
                await self._send_events(send)
            tasks.cancel_scope.cancel()
        if self.background:
            await self.background()

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while True:
            chunk = ": keep-alive\n\n"
            with anyio.move_on_after(self._keep_alive):
                if (event := await anext(self._stream, None)) is None:
                    break
                chunk = f"data: {event}\n\n"
            await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})


async def _until_disconnect(receive: Receive, sending: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    sending.cancel()
