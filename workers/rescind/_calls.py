"""Requests to the control plane: checked, batched, resent under one id, and bounded by a deadline."""

import asyncio
import datetime
import decimal
import logging
import math
import random
import secrets
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from nats.aio.msg import Msg

from rescind import _fork
from rescind._bus import Bus, is_no_responders
from rescind._clock import StoreClock
from rescind._loop_clock import LoopClock
from rescind_fence import limits, moments, subjects, tracing, wire
from rescind_fence.errors import DEADLINE_PASSED, Invalid, RescindError, Unavailable
from rescind_fence.wire import Answer, Answers, Call, Calls, Problem, Request

T = TypeVar("T")

log = logging.getLogger("rescind")

_NOT_TEXT = (bytes, bytearray, memoryview, uuid.UUID, datetime.date, datetime.datetime, decimal.Decimal)
# The store knows a change for 30 s past its deadline. A copy that came later would make it again.
_REMEMBERED_SECONDS = 25
_NOBODY = Answer("", problem=Problem(Unavailable.code, "no control plane is listening on NATS"))


def new_id() -> str:
    return secrets.token_hex(12)


class Caller:
    def __init__(self, bus: Bus, token: str, inbox: str, timeout: float) -> None:
        self.bus, self.inbox, self.timeout = bus, inbox, timeout
        self.clock, self.loop_clock = StoreClock(), LoopClock()
        self._token = token
        self._waiting: dict[str, asyncio.Future[Answer | None]] = {}
        self._outgoing: list[bytes] = []
        self._wake = asyncio.Event()
        self._closed = False

    async def run(self) -> None:
        """Send whatever is ready, together. Nothing waits for company."""
        self.loop_clock.start()
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                ready, self._outgoing = self._outgoing, []
                for bundle in wire.bundles(
                    ((Raw(call), len(call)) for call in ready), self.bus.message_bytes
                ):
                    message = msgspec.json.encode(Calls(wire.FORMAT, self._token, bundle))
                    await self.bus.publish(subjects.CALLS, message, self.inbox)
        finally:
            self._closed = True
            self.loop_clock.stop()

    async def call(
        self, request: Request[T], id: str | None = None, *, resend_after: float | None = None
    ) -> T:
        """If this is cancelled, a change may still be made, but not after its deadline."""
        return await self.send(request, encode(request), id or new_id(), resend_after)

    async def insist(self, request: Request[T], still_wanted: Callable[[], None] | None = None) -> T:
        """Keep trying through any outage. Without `still_wanted`, the request must be safe to repeat."""
        body, id, stalled = encode(request), new_id(), self.loop_clock.stalled
        while True:
            try:
                return await self.send(request, body, id)
            except Unavailable as error:
                if still_wanted:
                    still_wanted()
                    # An outage this long would have ended the run. A block does not.
                    if error.result_unknown and self.loop_clock.stalled - stalled > _REMEMBERED_SECONDS:
                        raise

    async def send(
        self,
        request: Request[T],
        body: Raw,
        id: str,
        resend_after: float | None = None,
        on_resend: Callable[[], None] = lambda: None,
    ) -> T:
        """Time for which the event loop is blocked does not count towards the timeout."""
        _fork.require_process(self.bus.pid)
        started, now = time.monotonic(), self.loop_clock.now
        give_up, traceparent = now() + self.timeout, tracing.current()
        # When the store may forget the earliest copy that could have been applied, and the copies since.
        forgotten_at, in_doubt = math.inf, 0
        patience, pause = resend_after or 1.0, 0.02
        copies, problem, retry_after = 0, "the control plane did not answer", None
        while (left := min(give_up - now(), forgotten_at - time.monotonic())) > 0:
            if self._closed:
                raise Invalid("this client has been closed; use it inside its `with` block")
            if self.bus.connected:
                copies, retry_after = copies + 1, None
                if copies > 1:
                    on_resend()
                if request.changes:
                    forgotten_at = min(forgotten_at, time.monotonic() + left + _REMEMBERED_SECONDS)
                    in_doubt += 1
                deadline = self.clock.earliest() + moments.from_seconds(left)
                answer = await self._exchange(
                    Call(id, request.method, body, deadline, traceparent), min(patience, left)
                )
                if answer is None:
                    patience = resend_after or patience * 2
                    continue
                if answer.now:
                    # Only a success is sure to have read the store's clock after it was asked.
                    self.clock.observe(answer.now, -math.inf if answer.problem else started)
                if answer.problem is None:
                    return wire.decode("answer", answer.body, wire.answer_type(type(request)))  # type: ignore[no-any-return]
                if answer.problem.code != Unavailable.code:
                    raise answer.problem.error()
                problem = answer.problem.message
                if in_doubt == 1 and (problem == DEADLINE_PASSED or answer.problem.retry_after):
                    # A block kept the only copy from leaving in time, or it was not read.
                    forgotten_at, in_doubt = math.inf, 0
                if retry_after := answer.problem.retry_after:
                    log.info("%s was turned away: %s", request.method, problem)
                    # That copy was turned away unread. The jitter keeps a crowd from coming back together.
                    copies, pause = copies - 1, retry_after * random.uniform(1, 2)
            else:
                problem = str(self.bus.unreachable())
            await asyncio.sleep(min(pause, give_up - now()))
            pause = min(pause * 2, (resend_after or 1.0) / 2)
        unknown = copies > 0 and request.changes
        outcome = "its result is unknown" if unknown else "nothing was changed"
        message = f"{request.method} got no answer in {self.timeout:g} s ({problem}); {outcome}"
        raise Unavailable(message, unknown, retry_after) from Unavailable(problem)

    async def receive(self, message: Msg) -> None:
        answers = (
            [_NOBODY] if is_no_responders(message) else wire.decode("answers", message.data, Answers).answers
        )
        for answer in answers:
            if answer.id:
                _settle(self._waiting.get(answer.id), answer)
            elif answer.problem:
                # It is about a whole message, and there is no telling which. Any call may be resent.
                again = Answer("", problem=Problem(Unavailable.code, answer.problem.message))
                for future in self._waiting.values():
                    _settle(future, again)

    async def _exchange(self, call: Call, patience: float) -> Answer | None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Answer | None] = loop.create_future()
        self._waiting[call.id] = future
        until = self.loop_clock.now() + patience
        timer: asyncio.TimerHandle

        def give_up() -> None:
            nonlocal timer
            # After a block, the answer may be waiting to be read.
            if (left := until - self.loop_clock.now()) > 0.001:
                timer = loop.call_later(left, give_up)
            else:
                _settle(future, None)

        timer = loop.call_later(patience, give_up)
        self._outgoing.append(msgspec.json.encode(call))
        self._wake.set()
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiting[call.id]


def encode(request: Request[Any]) -> Raw:
    """Apply the control plane's own checks here, where a mistake costs no round trip and no connection."""
    try:
        # Bytes and the like are left as they are, or they would pass for text once encoded.
        fields = msgspec.to_builtins(request, builtin_types=_NOT_TEXT)
        checked = msgspec.convert(fields, type(request))
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        hint = (
            "; pass its id, as in intent.id"
            if "got `object` - at" in str(error) and "intent`" in str(error)
            else ""
        )
        raise Invalid(f"malformed request: {error}{hint}") from None
    body = wire.encode("the request", checked)
    checked.check()
    if len(body) > wire.MESSAGE_BYTES - limits.KIB:
        raise Invalid(
            f"the request is {len(body)} bytes; the limit is {wire.MESSAGE_BYTES // limits.KIB - 1} KiB"
        )
    return Raw(body)


def may_have_applied(error: RescindError) -> bool:
    if isinstance(error, Unavailable):
        return error.result_unknown
    # The named errors all mean that nothing was changed. A failure inside the control plane does not.
    return type(error) is RescindError


def _settle(future: asyncio.Future[Answer | None] | None, answer: Answer | None) -> None:
    if future and not future.done():
        future.set_result(answer)
