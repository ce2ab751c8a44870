"""One request to run a tool: finding its key, linking it, and waiting at the gate."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

from msgspec.structs import replace

from rescind import _values
from rescind._effects.effect import Call as EffectCall
from rescind._effects.tool_effect import unbound
from rescind._errors import Ambiguous, Refused, ResultLost
from rescind._run.operations import holds, repeats
from rescind._run.refusals import give_up_on, worth_waiting
from rescind._shared.backoff import backoff
from rescind.tools import _latest
from rescind.tools._identity import Identity
from rescind.tools._linked import call_digest
from rescind.tools._shown import Moment
from rescind_controlplane.transports.http.context import CALL_SECONDS, HttpContext
from rescind_controlplane.transports.http.problems import Rejected
from rescind_controlplane.transports.http.tool_calls import memory, words
from rescind_controlplane.transports.http.tool_calls.bodies import AdmittedCall, CallBody
from rescind_controlplane.transports.http.tool_calls.memory import Call, Gate, Memory, UnderWay
from rescind_fence import timestamps
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.model.call_outcomes import note_unlinked
from rescind_fence.model.findings import Absent, Committed
from rescind_fence.model.inbox import Approval, GetInboxRequest
from rescind_fence.model.operations import START_ALLOWANCE, Admission, Admit, CallLink, Enquire, Report
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.model.runs import Authority
from rescind_fence.model.tool_calls import AT_ONCE

T = TypeVar("T")

# How long a call keeps its place with no sign of life, as when its replica has died and it is being resent.
_PLACE_SECONDS = 2 * CALL_SECONDS


class Admitting:
    """Follows `Write` and `perform` in the SDK, up to the point at which they call the tool."""

    def __init__(self, ctx: HttpContext, held: Authority, scope: str, body: CallBody, wait: float) -> None:
        self._ctx, self._held, self._scope, self._body, self._tool = ctx, held, scope, body, body.tool
        self._give_up, self._copy = time.monotonic() + wait, secrets.token_hex(6)
        self._memory, self._effect = Memory(ctx, held, ctx.id), body.tool.effect(body.name)
        self._call = self._effect.call(body.arguments, unbound)
        where = held.mandate.task, scope, body.position
        self._position = ascii(where) if body.position else None
        if body.call_id and body.position:
            self._call.link = CallLink(call_digest(where, body.name, body.call_id))
        keyed = body.tool.key is not None
        self._identity = None if keyed else Identity(body.name, self._call, body.call_id, self._position)
        # As they were last read.
        self._gate: Gate
        self._own: Call
        self._resent = False
        # An attempt that an earlier copy was admitted to. Only the caller knows whether it has begun.
        self._in_doubt: str | None = None

    async def decide(self) -> AdmittedCall:
        """Anything but leave to run the tool is raised."""
        self._request("any" if self._tool.key is None else self._tool.key).check()
        for name in self._effect._spec.names:
            self._ctx.principal.require_grant(name, self._effect.target)
        await self._update(self._enter, entering=True)
        try:
            return await self._keyed()
        except (Refused, Ambiguous, ResultLost) as error:
            await self._end(error)
            more = {"key": self._own.key or None, "ticket": self._in_doubt}
            raise await words.rejection(self._ctx, self._held, self._scope, error, **more) from None
        except (RescindError, Rejected) as error:
            # After an outage it is resent, and so keeps its place.
            if not (isinstance(error, Unavailable) or self._own.decided):
                with suppress(RescindError):
                    await self._update(lambda gate, _: gate.under_way.pop(self._ctx.id, None))
            raise

    async def _keyed(self) -> AdmittedCall:
        if self._own.refusal:
            give_up_on(self._own.key, self._own.refusal)
        while True:
            await self._take_turn()
            if not self._own.key:
                await self._find_key()
            try:
                return await self._admit()
            except Refused as refused:
                failed = refused.decision.reason_code == ReasonCode.KEY_FAILED
                if not (failed and self._identity) or self._own.decided:
                    raise
            # The call that it was waiting for has failed, so it runs by itself.
            await self._next_try("")

    def _enter(self, gate: Gate, call: Call) -> None:
        identity, id = self._identity, self._ctx.id
        stem, call_id = (identity.stem, identity._id) if identity else ("", "")
        if not call.copy:
            if len(gate.under_way) >= AT_ONCE:
                raise Invalid(f"a run may have {AT_ONCE} tool calls under way; report those that have ended")
            call.began = Moment(gate.progress.now(), self._position, self._body.agent)
            call.key, call.strict = self._tool.key or "", not identity or self._tool.checkable
            if identity:
                twin = any((it.stem, it.call_id) == (stem, call_id) for it in gate.under_way.values())
                call.mark = identity.mark
                call.may_replay = gate.progress.may_replay(call.mark) and not twin
        call.copy = self._copy
        if not call.decided:
            filing = self._tool.hold is not False and not call.tries
            until = self._after(_PLACE_SECONDS)
            gate.under_way[id] = UnderWay(call.began.tick, stem, call_id, call.key, filing, until)

    async def _take_turn(self) -> None:
        """Like calls find their keys one at a time, so that each knows of those before it."""
        pauses = backoff(0.002, 0.05)
        while not self._own.decided and any(map(self._is_ahead, self._gate.under_way.values())):
            await self._pause(next(pauses))
            self._gate, _ = await self._memory.read()

    def _is_ahead(self, other: UnderWay) -> bool:
        like = self._identity is not None and other.stem == self._identity.stem
        unkeyed = like and not other.key and not self._own.key
        return other.tick < self._own.began.tick and (other.filing or unkeyed)

    async def _find_key(self) -> None:
        identity = self._identity
        assert identity is not None
        awaited = tuple(it.key for it in self._gate.under_way.values() if it.stem == identity.stem and it.key)
        found = await identity.find(self._ctx, self._held, self._scope, awaited, self._own.may_replay)

        def keep(gate: Gate, call: Call) -> None:
            call.key, call.new = found.key, call.new or identity.new
            self._stay(gate, call, _PLACE_SECONDS)

        await self._update(keep)

    async def _admit(self) -> AdmittedCall:
        request, respelled = self._request(self._own.key), False
        call: EffectCall[Any] = self._call
        if not (self._call.link or self._own.decided):
            await self._ctx(note_unlinked(self._held, self._scope, self._body.name))
        # After a try, an earlier copy may have been admitted, and that has to come to light.
        if not (self._own.tries or self._resent) and (behind := self._behind_rejection(self._gate)):
            raise Refused(behind)
        if request.replaces:
            faced = self._gate.shown.faced(self._own.began, self._acknowledged())
            request = replace(request, shares_names=True, faced=faced)
        request = replace(request, after=tuple(self._acknowledged()))
        while True:
            ticket = memory.ticket(self._ctx.id, self._own)
            admission = await self._ctx.send(request, ticket)
            if not (refusal := admission.refusal):
                return await self._passed(admission, ticket)
            if admission.attempt or self._own.admitted:
                self._in_doubt = ticket if admission.attempt else None
                give_up_on(request.key, refusal)
            recorded = None if respelled else await repeats.as_recorded(self._ctx, call, request, refusal)
            if recorded:
                (call, request), respelled = recorded, True
            elif self._held.mandate.observed and refusal.keys == (request.key,):
                request = repeats.beside(request, ticket)
            else:
                await self._wait(request, refusal)
            await self._next_try(request.key)

    def _request(self, key: str) -> Admit:
        tool, arguments = self._tool, self._call.arguments
        hold = self._scope if tool.hold is True else None if tool.hold is False else tool.hold
        names = tuple(dict.fromkeys(tool.replaces))
        what = key, self._effect._spec, arguments.encoded.stored, self._body.after, names
        request = Admit(
            self._held, self._scope, *what, hold=hold, shares_names=bool(names), sentence=tool.sentence
        )
        return self._call._with_approval_digest(request)

    def _acknowledged(self) -> list[str]:
        told = self._gate.acknowledged
        known = _latest(told.get("", []), told.get(self._body.agent or "", []))
        return _latest(known, list(dict.fromkeys(self._body.after)))

    async def _passed(self, admission: Admission, ticket: str) -> AdmittedCall:
        key, timeout = self._own.key, self._effect._spec.timeout
        if isinstance(admission.recorded, Committed):
            stored = _values.Encoded.read(admission.recorded.result, admission.exact)
            result = self._effect._restore_result(key, stored)
            await self._end(None)
            detail = f"{key!r} has already committed; do not run the tool again"
            raise Rejected(HTTPStatus.CONFLICT, "already_committed", detail, result=result, key=key)
        if admission.recorded:
            raise ResultLost(f"{key!r} has committed, but {admission.recorded.detail}")

        def start(gate: Gate, call: Call) -> Decision | None:
            # One may have come while this call was waiting for something else.
            if not call.admitted and (behind := self._behind_rejection(gate)):
                return behind
            call.decided = call.admitted = True
            self._stay(gate, call, START_ALLOWANCE + timeout, filed=True)
            return None

        if behind := await self._update(start):
            await self._ctx(Report(self._held.intent, self._scope, key, ticket, Absent(), started=False))
            raise Refused(behind)
        every = timeout / 4 if self._tool.timeout is None else None
        return AdmittedCall(key, ticket, admission.attempt, admission.idempotency_key, timeout, every)

    async def _wait(self, request: Admit, first: Decision) -> None:
        """Returns when it is time for another try."""
        left = self._give_up - time.monotonic()
        if left <= 0 or not worth_waiting(request.key, first):
            give_up_on(request.key, first)
        await self._update(lambda gate, call: self._stay(gate, call, left + _PLACE_SECONDS, filed=True))
        pauses = backoff()
        while (left := self._give_up - time.monotonic()) > 0:
            await self._pause(min(next(pauses), left))
            refusal = await self._ctx(Enquire(request))
            # An enquiry files no request for approval, so one that has become necessary needs an admission.
            if refusal is None or not worth_waiting(request.key, refusal) or refusal.awaits != first.awaits:
                break
        if first.reason_code == ReasonCode.HELD_FOR_APPROVAL and first.awaits:
            found = await self._ctx(GetInboxRequest(self._held.intent, first.awaits))
            assert isinstance(found, Approval)
            if verdict := await holds.outcome(
                found, first, lambda: self._ctx(Enquire(request)), self._give_up
            ):
                raise Refused(verdict)

    async def _next_try(self, key: str) -> None:
        def advance(gate: Gate, call: Call) -> None:
            call.key, call.tries = key, call.tries + 1
            self._stay(gate, call, _PLACE_SECONDS)

        await self._update(advance)

    async def _end(self, error: RescindError | None) -> None:
        """The call is answered with its recorded result, or with this error."""

        def end(gate: Gate, call: Call) -> None:
            if call.decided:
                return
            call.decided = True
            gate.under_way.pop(self._ctx.id, None)
            cause = error.__cause__ if isinstance(error, Ambiguous) else error
            refusal = cause.decision if isinstance(cause, Refused) else None
            # The gate itself tells a resend of an attempt that is in doubt.
            call.refusal, call.admitted = (None, True) if self._in_doubt else (refusal, False)
            code = refusal and refusal.reason_code
            if error is None or isinstance(error, ResultLost):
                memory.answered(gate, call)
            elif refusal and code == ReasonCode.PREDECESSOR_COMMITTED and self._tool.replaces:
                gate.shown.refused(refusal, memory.now(gate, call))
            elif refusal and code == ReasonCode.APPROVAL_REJECTED and self._tool.hold is not False:
                gate.shown.rejected(self._effect.name, refusal.current, memory.now(gate, call))

        await self._update(end)

    def _behind_rejection(self, gate: Gate) -> Decision | None:
        """A call with a hold of its own is for its own reviewer to judge."""
        return gate.shown.rejection(self._own.began) if self._tool.hold is False else None

    def _stay(self, gate: Gate, call: Call, seconds: float, *, filed: bool = False) -> None:
        if own := gate.under_way.get(self._ctx.id):
            own.key, own.until, own.filing = call.key, self._after(seconds), own.filing and not filed

    def _after(self, seconds: float) -> int:
        return self._ctx.backend.store.now() + timestamps.from_seconds(seconds)

    async def _update(self, change: Callable[[Gate, Call], T], *, entering: bool = False) -> T:
        def checked(gate: Gate, call: Call) -> tuple[T, Gate, Call]:
            if entering:
                self._resent = bool(call.copy)
            elif call.copy != self._copy:
                raise Unavailable("another copy of this request has taken its place; send it again")
            return change(gate, call), gate, call

        answer, self._gate, self._own = await self._memory.update(checked)
        return answer

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self._ctx.backend.closing.is_set():
            raise Unavailable("this replica is stopping; send the request again")
        # A call that was admitted for a caller who has gone would look as if it might land.
        if await self._ctx.http.is_disconnected():
            raise Rejected(HTTPStatus.REQUEST_TIMEOUT, "abandoned", "the caller has gone")
