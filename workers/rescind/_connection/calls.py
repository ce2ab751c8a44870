"""Requests to the control plane: checked, batched, resent under one id, and bounded by a deadline."""

import asyncio
import datetime
import decimal
import logging
import math
import os
import random
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from nats.aio.msg import Msg

from rescind._connection.loop_clock import LoopClock
from rescind._connection.store_clock import StoreClock
from rescind._connection.uplink import Uplink
from rescind._shared import fork
from rescind._shared.nats_connection import NatsConnection, is_no_responders
from rescind_fence import limits, timestamps, tracing, wire
from rescind_fence.errors import DEADLINE_PASSED, Invalid, RescindError, Unavailable
from rescind_fence.model.intents import Reopen, Supersede
from rescind_fence.model.operations import Admit, Report
from rescind_fence.model.patches import Amend
from rescind_fence.model.runs import Heartbeat
from rescind_fence.requests import Priority, Request
from rescind_fence.wire import Answer, Answers, Call, Problem

T = TypeVar("T")

log = logging.getLogger("rescind")

_NOT_TEXT = (bytes, bytearray, memoryview, uuid.UUID, datetime.date, datetime.datetime, decimal.Decimal)
# The store knows a change for 30 s past its deadline. A copy that came later would make it again.
_REMEMBERED_SECONDS = 25
# These stop work too, but a burst of large ones could fill the link.
_REPLACING, _URGENT_BYTES = (Supersede, Amend, Reopen), 16 * limits.KIB
_NO_RESPONDERS = Answer("", problem=Problem(Unavailable.code, "no control plane is listening on NATS"))


def new_id() -> str:
    return os.urandom(12).hex()


class Caller:
    """Sends one connection's requests, and matches the answers to them."""

    def __init__(self, bus: NatsConnection, token: str, inbox: str, timeout: float) -> None:
        self.bus, self.inbox, self.timeout = bus, inbox, timeout
        self.clock, self.loop_clock = StoreClock(), LoopClock()
        self._uplink = Uplink(bus, token, inbox, self.loop_clock)
        self._waiting: dict[str, asyncio.Future[Answer | None]] = {}
        self._closed = False

    async def run(self) -> None:
        self.loop_clock.start()
        try:
            await self._uplink.run()
        finally:
            self._closed = True
            self.loop_clock.stop()

    async def call(
        self, request: Request[T], id: str | None = None, *, resend_after: float | None = None
    ) -> T:
        """If this is cancelled, a change may still be made, but not after its deadline."""
        return await self.send(request, encode(request), id or new_id(), resend_after)

    async def call_until_answered(
        self, request: Request[T], still_wanted: Callable[[], None] | None = None
    ) -> T:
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
        """The timeout does not count a block of the event loop, or a wait behind this client's own calls."""
        fork.require_process(self.bus.pid)
        started, now = time.monotonic(), self.loop_clock.now
        give_up, traceparent = now() + self.timeout, tracing.current()
        # When the store may forget the earliest copy that could have been applied, and the copies since.
        forgotten_at, in_doubt = math.inf, 0
        # A large call costs more to repeat, and may have to wait for memory at the control plane.
        patience, pause = resend_after or 1 + len(body) / (512 * limits.KIB), 0.02
        copies, problem, retry_after = 0, "the control plane did not answer", None
        urgent, replacing, has_room = _is_urgent(request, body), isinstance(request, _REPLACING), False
        while (left := min(give_up - now(), forgotten_at - time.monotonic())) > 0:
            if self._closed:
                raise Invalid("this client has been closed; use it inside its `with` block")
            connected = self.bus.connected
            if connected and not (urgent or has_room or self._uplink.has_room(len(body), stop=replacing)):
                since = now()
                if has_room := await self._uplink.room_for(len(body), left, stop=replacing):
                    give_up += now() - since
                continue
            has_room = False
            if connected:
                copies, retry_after = copies + 1, None
                if copies > 1:
                    on_resend()
                if request.changes:
                    forgotten_at = min(forgotten_at, time.monotonic() + left + _REMEMBERED_SECONDS)
                    in_doubt += 1
                deadline = self.clock.earliest() + timestamps.from_seconds(left)
                call = Call(id, request.method, body, deadline, traceparent)
                answer = await self._exchange(call, min(patience, left), 0 if urgent else left - patience)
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
            [_NO_RESPONDERS]
            if is_no_responders(message)
            else wire.decode("answers", message.data, Answers).answers
        )
        for answer in answers:
            if answer.id:
                _settle(self._waiting.get(answer.id), answer)
            elif answer.problem:
                # It is about a whole message, and there is no telling which. Any call may be resent.
                again = Answer("", problem=Problem(Unavailable.code, answer.problem.message))
                for future in self._waiting.values():
                    _settle(future, again)

    async def _exchange(self, call: Call, patience: float, spare: float) -> Answer | None:
        """Waits up to `spare` seconds longer while the call, or its answer, may still be on the link."""
        loop, now = asyncio.get_running_loop(), self.loop_clock.now
        future: asyncio.Future[Answer | None] = loop.create_future()
        self._waiting[call.id] = future
        until = (due := now() + patience) + max(spare, 0)
        timer: asyncio.TimerHandle
        asked = spare <= 0

        def look() -> None:
            nonlocal timer, asked
            # After a block, the answer may be waiting to be read.
            if (left := (until if asked else due) - now()) > 0.001:
                timer = loop.call_later(left, look)
            elif asked:
                _settle(future, None)
            else:
                asked = True
                self._uplink.cleared().add_done_callback(cleared)
                look()

        def cleared(_: object) -> None:
            nonlocal until
            if not future.done():
                # The longer that took, the likelier it is that the call has only just arrived.
                until = min(until, now() + min(2 * (now() - due), patience))
                timer.cancel()
                look()

        timer = loop.call_later(patience, look)
        self._uplink.put(msgspec.json.encode(call))
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiting[call.id]


def _is_urgent(request: Request[Any], body: Raw) -> bool:
    """Stops, and what keeps runs alive. They wait behind no other call, and are resent by the clock alone."""
    if isinstance(request, _REPLACING):
        return len(body) <= _URGENT_BYTES
    return request.priority is Priority.STOP or isinstance(request, Heartbeat)


def encode(request: Request[Any]) -> Raw:
    """Apply the control plane's own checks here, where a mistake costs no round trip and no connection."""
    if isinstance(request, Report) or (isinstance(request, Admit) and _is_plain(request)):
        # Two of these go with every effect. What is not checked here was checked when it was made.
        if isinstance(request, Admit):
            request.check_call()
        return Raw(wire.encode("the request", request))
    try:
        # Bytes and the like are left as they are, or they would pass for text once encoded.
        fields = msgspec.to_builtins(request, builtin_types=_NOT_TEXT)
        checked = msgspec.convert(fields, type(request))
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        gave_intent = "got `object` - at" in str(error) and "intent`" in str(error)
        hint = "; pass its id, as in intent.id" if gave_intent else ""
        raise Invalid(f"malformed request: {error}{hint}") from None
    body = wire.encode("the request", checked)
    checked.check()
    if len(body) > wire.MESSAGE_BYTES - limits.KIB:
        raise Invalid(
            f"the request is {len(body)} bytes; the limit is {wire.MESSAGE_BYTES // limits.KIB - 1} KiB"
        )
    return Raw(body)


def _is_plain(request: Admit) -> bool:
    """A user gave it nothing but its key and its arguments."""
    what = request.authority, request.scope, request.key, request.effect, request.arguments
    plain = Admit(*what, sentence=request.sentence, link=request.link, first=request.first)
    return type(request.key) is str and request == plain


def may_have_applied(error: RescindError) -> bool:
    if isinstance(error, Unavailable):
        return error.result_unknown
    # The named errors all mean that nothing was changed. A failure inside the control plane does not.
    return type(error) is RescindError


def _settle(future: asyncio.Future[Answer | None] | None, answer: Answer | None) -> None:
    if future and not future.done():
        future.set_result(answer)
