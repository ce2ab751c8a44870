"""The ways back to an agent: on the response to one of its requests, or unasked."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Coroutine
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from pydantic import RootModel

from rescind._mcp.connection import Hello, Json

Context = ServerRequestContext[Any]

LOG = "notifications/message"
_LEVELS = ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]
# For an agent that does not read them, the oldest are dropped.
_BACKLOG, _BACKLOG_BYTES = 1024, 16 << 20
# How long a call waits for an agent to come back with the input that the server asked for.
_INPUT_SECONDS = 3600
_WAITING_CALLS = 1024
_MAY_NEED_INPUT = ("tools/call", "prompts/get", "resources/read")


class Outbox:
    """Notifications, in the order that the server sent them."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Json, int]] = deque()
        self._bytes = 0
        self.stirred = asyncio.Event()

    def put(self, method: str, params: Json) -> None:
        self._waiting.append((method, params, size := len(str(params))))
        self._bytes += size
        while len(self._waiting) > _BACKLOG or (self._bytes > _BACKLOG_BYTES and len(self._waiting) > 1):
            self._bytes -= self._waiting.popleft()[2]
        self.stirred.set()

    def has(self, method: str, params: Json) -> bool:
        return any(each[:2] == (method, params) for each in self._waiting)

    async def flush(self, ctx: Context) -> None:
        while self._waiting:
            method, params, size = self._waiting.popleft()
            self._bytes -= size
            message: Any = types.Notification[Json | None, str](method=method, params=params or None)
            await ctx.session.send_notification(message, ctx.request_id)
        self.stirred.clear()


class Peer:
    """An agent's end of a session. One that has no session hears nothing but responses."""

    def __init__(self) -> None:
        self.level: str | None = None
        self.outbox = Outbox()
        # Set once it has finished its handshake.
        self.session: Context | None = None
        # Over HTTP it must also have opened the stream that carries what it has not asked for.
        self.listening = False
        self.requests: list[Exchange] = []
        self.changed = asyncio.Event()

    def tell(self, method: str, params: Json) -> None:
        if self.session and (method != LOG or _wanted(params, self.level or "debug")):
            self.outbox.put(method, params)

    async def ask(self, method: str, params: Json) -> Json:
        while not (able := [each for each in self.requests if each.can_ask]):
            if self.session and self.listening:
                return await _request(self.session, method, params)
            self.changed.clear()
            await self.changed.wait()
        return await able[-1].ask(method, params)


class Exchange:
    """The work for one request of an agent's. It outlasts the request if that is answered in the interim."""

    work: asyncio.Task[Any]

    def __init__(self, peer: Peer, ctx: Context, hello: Hello, awaiting_input: dict[str, "Exchange"]) -> None:
        self.peer, self.hello, self.method, self.params = peer, hello, ctx.method, dict(ctx.params or {})
        meta = self.params.pop("_meta", None) or {}
        self.meta: Json = meta
        self.level = meta.get(types.LOG_LEVEL_META_KEY) if hello.modern else peer.level
        self._ctx: Context | None = None
        self._outbox, self._interim = Outbox(), list[Json]()
        self._awaiting_input, self._asking = awaiting_input, asyncio.Lock()
        self._input: asyncio.Future[Json] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def begin(self, work: Coroutine[Any, Any, Any]) -> None:
        self.work = asyncio.create_task(work)
        self.work.add_done_callback(self._ended)

    async def attend(self, ctx: Context) -> Any:
        """Carry the server's messages on this request, until there is an answer to it."""
        self._ctx = ctx
        self.peer.requests.append(self)
        self.peer.changed.set()
        try:
            while True:
                await self._outbox.flush(ctx)
                if self._interim:
                    return self._interim.pop()
                if self.work.done():
                    return self.work.result()
                await self._outbox.stirred.wait()
        except asyncio.CancelledError:
            self.work.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self.work])
            raise
        finally:
            self._ctx = None
            self.peer.requests.remove(self)

    async def resume(self, ctx: Context) -> Any:
        """The agent has made its request again, with the input that it was asked for."""
        params = ctx.params or {}
        same = all(params.get(part) == self.params.get(part) for part in ("name", "uri", "arguments"))
        if ctx.method != self.method or not same:
            raise MCPError(types.INVALID_PARAMS, "this requestState belongs to another request")
        assert self._input
        assert self._expiry
        del self._awaiting_input[params["requestState"]]
        self._expiry.cancel()
        if not self._input.done():
            self._input.set_result(params.get("inputResponses") or {})
        self.meta = params.get("_meta") or {}
        return await self.attend(ctx)

    def answer_for_now(self, answer: Json) -> None:
        self._interim.append(answer)
        self._outbox.stirred.set()

    def tell(self, method: str, params: Json) -> None:
        if method == LOG and not _wanted(params, self.level or (None if self.hello.modern else "debug")):
            return
        if self._ctx:
            self._outbox.put(method, params)
        else:
            self.peer.tell(method, params)

    @property
    def can_ask(self) -> bool:
        return self.method in _MAY_NEED_INPUT if self.hello.modern else self._ctx is not None

    async def ask(self, method: str, params: Json) -> Json:
        if not self.can_ask:
            return await self.peer.ask(method, params)
        if self._ctx and not self.hello.modern:
            return await _request(self._ctx, method, params)
        answers = await self.gather({"input": {"method": method, "params": params}})
        if not isinstance(answer := answers.get("input"), dict):
            raise MCPError(types.INVALID_REQUEST, f"the client gave no answer to {method}")
        return answer

    async def gather(self, requests: Json) -> Json:
        """The agent's answers to several requests, by the same names."""
        if not self.hello.modern:
            return {name: await self.ask(it["method"], it.get("params", {})) for name, it in requests.items()}
        async with self._asking:
            if len(self._awaiting_input) >= _WAITING_CALLS:
                raise MCPError(types.INTERNAL_ERROR, f"{_WAITING_CALLS} calls are waiting for input already")
            loop, state = asyncio.get_running_loop(), secrets.token_urlsafe()
            self._input, self._awaiting_input[state] = loop.create_future(), self
            self._expiry = loop.call_later(_INPUT_SECONDS, self._abandon, state)
            asked = {"inputRequests": requests} if requests else {}
            self.answer_for_now({"resultType": "input_required", "requestState": state} | asked)
            return await self._input

    def _abandon(self, state: str) -> None:
        del self._awaiting_input[state]
        self.work.cancel()

    def _ended(self, work: asyncio.Task[Any]) -> None:
        self._outbox.stirred.set()
        # The agent may never come for it.
        with contextlib.suppress(asyncio.CancelledError):
            work.exception()


def _wanted(message: Json, least: str | None) -> bool:
    return least in _LEVELS and message.get("level") in _LEVELS[_LEVELS.index(least) :]


async def _request(ctx: Context, method: str, params: Json) -> Json:
    request: Any = types.Request[Json | None, str](method=method, params=params or None)
    related = ServerMessageMetadata(related_request_id=ctx.request_id)
    return (await ctx.session.send_request(request, _Answer, metadata=related)).root


class _Answer(RootModel[Json]):
    pass
