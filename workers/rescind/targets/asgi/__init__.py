"""ASGI middleware that makes a service's endpoints sealable. It needs no web framework."""

import hashlib
import inspect
import os
import re
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import anyio
import anyio.to_thread
import msgspec

from rescind.targets import _http_protocol as protocol
from rescind.targets._http_protocol import Answer, Outcome, Record, Response, say
from rescind_fence.errors import Invalid

__all__ = ["SQLiteStore", "Sealable", "Store"]

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# The longest key is 200 characters of four bytes each, percent-encoded.
_KEY = re.compile(r"[!-~]{1,2400}")
_NUMBER = re.compile(r"[1-9][0-9]{0,8}")
_RECORDING_SECONDS = 60


@runtime_checkable
class Store(Protocol):
    """Where `Sealable` keeps its records, shared by every replica. Losing one can make a seal untrue."""

    async def read(self, key: str) -> bytes | None:
        """Return the latest durable record, or None. It must never come from a cache or a lagging replica."""

    async def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Atomically write `new` if the record is still `old`. True means durable; in doubt, raise."""


class SQLiteStore:
    """A `Store` in the SQLite file at `path`, which the processes of one machine may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise Invalid("SQLiteStore needs a file: a seal that a restart forgets proves nothing")
        self._uri = Path(path).absolute().as_uri()
        try:
            with self._open("rwc") as database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS rescind_requests (key TEXT PRIMARY KEY, record BLOB NOT NULL)"
                )
        except sqlite3.Error as error:
            raise Invalid(f"{os.fspath(path)!r} cannot be used as a SQLite store: {error}") from None

    async def read(self, key: str) -> bytes | None:
        """Return the record with this key, or None."""
        return await anyio.to_thread.run_sync(self._read, key)

    async def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Write `new` durably if the record is still `old`, and return whether it was."""
        return await anyio.to_thread.run_sync(self._swap, key, old, new)

    def _read(self, key: str) -> bytes | None:
        with self._open() as database:
            rows = database.execute("SELECT record FROM rescind_requests WHERE key = ?", [key]).fetchall()
        return rows[0][0] if rows else None

    def _swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        statement = (
            "INSERT INTO rescind_requests VALUES (:key, :new) ON CONFLICT DO NOTHING"
            if old is None
            else "UPDATE rescind_requests SET record = :new WHERE key = :key AND record = :old"
        )
        with self._open() as database:
            # FULL leaves the journal's removal unsynced, so a power cut could roll a commit back.
            database.execute("PRAGMA synchronous = EXTRA")
            return database.execute(statement, {"key": key, "old": old, "new": new}).rowcount == 1

    def _open(self, mode: str = "rw") -> closing[sqlite3.Connection]:
        # A file that goes missing must be an error, and not a fresh store in which all is absent.
        uri = f"{self._uri}?mode={mode}"
        return closing(sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None))


class Sealable:
    """ASGI middleware that runs a handler at most once for an idempotency key, and answers seals.

    Seals and replays never reach `app`, so `authenticate` must apply the service's own checks: given the ASGI
    scope, it returns the caller's name, or None to refuse. `refusals` are the 4xx statuses that `app` gives
    only when it has changed nothing. A body over `max_body` bytes is rejected. Requests that have none of
    Rescind's headers pass through untouched.
    """

    def __init__(
        self,
        app: App,
        *,
        store: Store,
        authenticate: Callable[[Scope], Awaitable[str | None] | str | None],
        refusals: Iterable[int],
        max_body: int = 1 << 20,
    ) -> None:
        if not isinstance(store, Store):
            raise Invalid(f"store needs read and swap, as SQLiteStore(path) has, not {type(store).__name__}")
        if not callable(authenticate):
            raise Invalid("authenticate must be a function from the ASGI scope to a caller's name or None")
        if not isinstance(max_body, int) or max_body < 0:
            raise Invalid(f"max_body must be a number of bytes, not {max_body!r}")
        self._app, self._store, self._authenticate = app, store, authenticate
        self._refusals, self._max_body = protocol.refusals_of(refusals), max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _speaks_the_protocol(scope):
            await self._app(scope, receive, send)
        elif answer := await self._answer(scope, receive):
            await _deliver(answer, send)

    async def _answer(self, scope: Scope, receive: Receive) -> Answer | None:
        named = self._authenticate(scope)
        caller = await named if inspect.isawaitable(named) else named
        if not caller or not isinstance(caller, str):
            return say(Outcome.REJECTED, 403, "the service does not accept these credentials")

        sealing = scope["method"] == protocol.SEAL_METHOD
        wanted, other = (protocol.SEAL, protocol.ATTEMPT) if sealing else (protocol.ATTEMPT, protocol.SEAL)
        key, number = _header(scope, protocol.KEY) or "", _header(scope, wanted) or ""
        if not _KEY.fullmatch(key) or not _NUMBER.fullmatch(number) or _header(scope, other) is not None:
            needs = f"one {protocol.KEY}, one {wanted} that counts from 1, and no {other}"
            return say(Outcome.REJECTED, 400, f"{scope['method']} needs {needs}")
        if sealing:
            return await self._change(key, caller, lambda record: protocol.seal(record, caller, int(number)))

        # All of it first: a client frozen half way through its upload can then still be sealed out.
        body = await _read_body(receive, self._max_body)
        if body is None:
            return None
        if len(body) > self._max_body:
            return say(Outcome.REJECTED, 413, f"the body is over {self._max_body} bytes")
        request = scope["method"], scope["path"], scope.get("query_string", b""), body
        digest = hashlib.sha256(msgspec.msgpack.encode(request)).hexdigest()
        if answer := await self._change(
            key, caller, lambda r: protocol.begin(r, caller, int(number), digest)
        ):
            return answer

        # An exception, a cancellation or a crash from here on leaves the record running, which is the truth.
        response = await _run(self._app, scope, body, receive)
        with anyio.fail_after(_RECORDING_SECONDS, shield=True):
            return await self._change(key, caller, lambda r: protocol.finish(r, response, self._refusals))

    async def _change(self, key: str, caller: str, rule: Callable[[Record], tuple[Record, T]]) -> T:
        while True:
            stored = await self._store.read(key)
            before = Record(caller) if stored is None else msgspec.json.decode(stored, type=Record)
            after, answer = rule(before)
            if after == before or await self._store.swap(key, stored, msgspec.json.encode(after)):
                return answer


def _speaks_the_protocol(scope: Scope) -> bool:
    marks = protocol.ATTEMPT, protocol.SEAL
    return scope["type"] == "http" and any(_header(scope, name) is not None for name in marks)


def _header(scope: Scope, name: str) -> str | None:
    """Repeats are joined with a space, which no valid value has."""
    values = [value.decode("latin-1") for field, value in scope["headers"] if field.lower() == name.encode()]
    return " ".join(values) if values else None


async def _read_body(receive: Receive, limit: int) -> bytes | None:
    """None if the client left. Stops as soon as it is over the limit."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > limit or not message.get("more_body"):
            return bytes(body)
    return None


async def _run(app: App, scope: Scope, body: bytes, receive: Receive) -> Response:
    """Waits for the application to return, since it may go on working after it has responded."""
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
    sent: list[Message] = []

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def keep(message: Message) -> None:
        sent.append(message)

    # Files by path, trailers and the like are ways of responding that could not be recorded.
    offered = scope.get("extensions") or {}
    extensions = {name: value for name, value in offered.items() if not name.startswith("http.response.")}
    await app({**scope, "extensions": extensions}, replay, keep)
    if len(sent) < 2 or sent[-1].get("more_body"):
        return say(Outcome.UNKNOWN, 500, "the handler did not finish its response").response
    start, *parts = sent
    headers = [(bytes(name).lower(), bytes(value)) for name, value in start.get("headers", ())]
    return Response(int(start["status"]), headers, b"".join(part.get("body", b"") for part in parts))


async def _deliver(answer: Answer, send: Send) -> None:
    response, ours = answer.response, protocol.OUTCOME.encode()
    # A handler that relays another service's response must not pass that one's word off as ours.
    headers = [*(h for h in response.headers if h[0] != ours), (ours, answer.outcome.encode())]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})
