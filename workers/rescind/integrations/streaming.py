"""Streams a turn to a reader, over any transport. It needs no extra."""

import asyncio
import contextlib
import inspect
import json
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal, Self

import anyio

from rescind import Client, Invalid, RescindError, Revoked, Turn
from rescind._connection.calls import new_id
from rescind.integrations import _turn_ending as ending
from rescind_fence import limits

__all__ = ["TurnStream"]

log = logging.getLogger("rescind")

Answer = Callable[[Turn], AsyncGenerator[Any, None]]

# The generator waits while the reader is this far behind.
_BUFFER_BYTES = 64 * 1024
# A stopped generator is cancelled at its next `await`. After so many items with none, a `yield` will do.
_ITEMS_AFTER_A_STOP = 1000
_NOT_A_GENERATOR = "`answer` must be an async generator function: an `async def` that yields"


class TurnStream:
    """Runs `answer(turn)`, an async generator, in a turn, and gives a reader its events as lines of JSON.

    Use it as `async with TurnStream(...) as events`, and then `async for event in events`. The events are a
    `start` with the turn's id, an `item` for each JSON value that `answer` yields, and an `end` that says why
    the turn ended and what it had done. The turn has a task of its own, so neither a stop nor an error of
    `answer` is raised in the reader's.

    Leaving the block before the end stops the turn, unless `on_disconnect` is `"finish"`. Either way it waits
    for the turn. `receipt_wait` is the most seconds that the last event waits for work to settle. `text`,
    `id` and any other options are those of `Client.turn`.
    """

    def __init__(
        self,
        client: Client,
        conversation: str,
        text: str | None,
        answer: Answer,
        *,
        id: str | None = None,
        on_disconnect: Literal["stop", "finish"] = "stop",
        receipt_wait: float = 5,
        **options: Any,
    ) -> None:
        if not isinstance(client, Client):
            raise Invalid("a stream needs the async client, which `async with rescind.connect()` gives")
        if not callable(answer) or inspect.iscoroutinefunction(answer) or inspect.isgeneratorfunction(answer):
            raise Invalid(_NOT_A_GENERATOR)
        if on_disconnect not in ("stop", "finish"):
            raise Invalid(f"on_disconnect must be 'stop' or 'finish', not {on_disconnect!r}")
        limits.seconds("receipt_wait", receipt_wait)
        self._client, self._answer = client, answer
        self._on_disconnect, self._receipt_wait = on_disconnect, receipt_wait
        self._goes_on = text is None
        # Named here, so that a Stop can reach it while it is queued. Nobody else can have run such a turn.
        self._named_here = id is None and text is not None
        self._id = new_id() if self._named_here else id
        self._opening = client.turn(conversation, text, id=self._id, **options)
        # A closing client cancels these while it can still report that their runs have ended.
        self._tasks = client._session.responder.tasks
        self._turn: Turn | None = None
        self._buffer = _Buffer()
        self._supervisor: asyncio.Task[None] | None = None
        self._reader_left = False
        # Set by whatever the supervisor waits for: a stop, the turn's end, or the reader's leaving.
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._supervisor:
            raise Invalid("a stream answers one message; make another for the next")
        if self._id:
            self._buffer.add(_event("start", turn=self._id))
        self._supervisor = self._tasks.spawn(self._supervise())
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._supervisor is not None
        self._reader_left = True
        self._buffer.refuse_items()
        self._changed.set()
        # If this wait is cancelled, the supervisor still does its work.
        await asyncio.wait([self._supervisor])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        """Cancelling this loses no event, so it may be given a timeout."""
        if self._supervisor is None:
            raise Invalid("read a stream inside `async with TurnStream(...) as events`")
        return await self._buffer.take()

    async def _supervise(self) -> None:
        reason, done, scope = "failed", None, anyio.CancelScope()
        work = self._tasks.spawn(self._work(scope))
        work.add_done_callback(lambda _: self._changed.set())
        try:
            while not (work.done() or self._stop()):
                await self._changed.wait()
                self._changed.clear()
                if self._reader_left and self._on_disconnect == "stop" and not work.done():
                    await self._abandon(scope)
                    break
            # A run ends only after its tools have, and the reader is not kept waiting for a slow one.
            give_up = time.monotonic() + self._receipt_wait
            await asyncio.wait([work], timeout=self._receipt_wait)
            if work.cancelled() or self._reader_left:
                return
            error = work.result() if work.done() else self._stop()
            reason = ending.reason_for(error, self._turn)
            with contextlib.suppress(RescindError):
                done = await self._done(error, reason, max(give_up - time.monotonic(), 0))
        finally:
            self._buffer.end(_event("end", turn=self._id, reason=reason, **ending.describe(done)))

    def _stop(self) -> Revoked | None:
        return self._turn.token._error() if self._turn and self._turn.token.revoked else None

    async def _abandon(self, scope: anyio.CancelScope) -> None:
        # Until the turn opens, its id may be that of an earlier delivery, which somebody else is reading.
        if (turn := self._turn) and not (turn.token.revoked or turn._state.closed):
            try:
                await self._client.stop_turn(turn.conversation, turn.id, reason="its reader left")
            except RescindError as error:
                log.warning("turn %r lost its reader, and is stopped only here: %s", turn.id, error)
        if not self._stop():
            scope.cancel()

    async def _work(self, scope: anyio.CancelScope) -> Exception | None:
        """Returns the error that ended the turn."""
        try:
            with scope:
                async with self._opening as turn:
                    self._turn = turn
                    turn._state.on_stop.add(self._changed.set)
                    if not self._id:
                        self._id = turn.id
                        self._buffer.add(_event("start", turn=turn.id))
                    await self._run_answer(turn, scope)
        except Exception as error:
            if ending.reason_for(error, self._turn) in ("failed", "refused", "unavailable"):
                log.error("the streamed turn %r failed", self._id, exc_info=error)
            return error
        return None

    async def _run_answer(self, turn: Turn, scope: anyio.CancelScope) -> None:
        """Outside the run's cancel scope, which cancels every `await` from a stop on.

        That would cancel clean-up too: the saving of messages, and LangGraph's cancelling of its own tasks.
        """
        task = asyncio.create_task(self._forward(turn, scope))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # In this order, a generator that was waiting for the reader resumes first. Cancelled at its
            # `yield`, it would leave the framework's generators beneath it suspended, and still working.
            self._buffer.refuse_items()
            with anyio.CancelScope(shield=True):
                while not task.done():
                    asyncio.get_running_loop().call_soon(task.cancel)
                    await asyncio.wait([task], timeout=max(turn._state.session.stop_window, 1))
            if not task.cancelled():
                task.result()
            raise
        if task.cancelled():
            turn.token.raise_if_revoked()
            raise RescindError("`answer` raised CancelledError, though its turn was not stopped")
        task.result()

    async def _forward(self, turn: Turn, scope: anyio.CancelScope) -> None:
        items = self._answer(turn)
        if not isinstance(items, AsyncGenerator):
            raise Invalid(_NOT_A_GENERATOR)
        failure: BaseException | None = None
        late = 0
        async with contextlib.aclosing(items):
            while late <= _ITEMS_AFTER_A_STOP:
                try:
                    item = await (items.athrow(failure) if failure else anext(items))
                except StopAsyncIteration:
                    return
                failure = None
                if turn.token.revoked or scope.cancel_called:
                    late += 1
                    failure = asyncio.CancelledError() if late == _ITEMS_AFTER_A_STOP else None
                    continue
                try:
                    await self._buffer.put(_event("item", item=item))
                except (Invalid, asyncio.CancelledError) as error:
                    # Raised at its `yield`, where a timeout or a task group of its own expects it.
                    failure = error

    async def _done(self, error: Exception | None, reason: str, wait: float) -> ending.Done | None:
        cause = error.cause if isinstance(error, Revoked) and reason != "failed" else None
        if isinstance(error, Revoked) and cause and cause.turn and self._id in (cause.turn.id, None):
            if not cause.epoch:
                return ending.NOTHING
            return await ending.from_receipt(self._client, error.intent, cause.epoch, wait)
        if self._turn:
            return await ending.from_ledger(self._client, self._turn, wait)
        return ending.NOTHING if self._named_here or (reason == "busy" and not self._goes_on) else None


class _Buffer:
    """The events that the reader has yet to take."""

    def __init__(self) -> None:
        self._events: deque[str] = deque()
        self._bytes = 0
        self._refusing = self._ended = False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    def add(self, event: str) -> None:
        self._events.append(event)
        self._bytes += len(event)
        self._readable.set()

    async def put(self, item: str) -> None:
        if self._refusing:
            # With no reader to wait for, a generator that never awaits would hold the loop.
            await asyncio.sleep(0)
            return
        self.add(item)
        while self._bytes >= _BUFFER_BYTES and not self._refusing:
            self._writable.clear()
            await self._writable.wait()

    def refuse_items(self) -> None:
        self._refusing = True
        self._writable.set()

    def end(self, event: str) -> None:
        self.refuse_items()
        self.add(event)
        self._ended = True

    async def take(self) -> str:
        while not self._events:
            if self._ended:
                raise StopAsyncIteration
            self._readable.clear()
            await self._readable.wait()
        event = self._events.popleft()
        self._bytes -= len(event)
        self._writable.set()
        return event


def _event(type: str, **fields: object) -> str:
    """In ASCII, so that no character in users' text can be taken for the end of a line."""
    try:
        return json.dumps({"type": type, **fields}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Invalid(f"`answer` must yield text or other JSON values: {error}") from None
