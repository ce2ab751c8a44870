"""Performing one operation: get it admitted, check the token again, call the effect and report the result."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from rescind import _values
from rescind._connection.calls import encode, may_have_applied, new_id
from rescind._connection.connected import Call as Send
from rescind._connection.session import Session
from rescind._effects import target_state
from rescind._effects.effect import Call, Effect, Operation, StoredCall
from rescind._effects.invoke import describe, invoke, is_async
from rescind._effects.target_state import Seen
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._run.operations import holds, late_reports, repeats
from rescind._run.state import RunState
from rescind._shared.background import until_done
from rescind_fence import tracing
from rescind_fence.errors import Invalid, NotFound, RescindError, Unavailable
from rescind_fence.model import call_keys
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.effect_checks import CleanupRequest
from rescind_fence.model.findings import Absent, Committed, Finding, Partial, Pending, Unknown
from rescind_fence.model.operations import (
    START_ALLOWANCE,
    Admission,
    Admit,
    Enquire,
    Extend,
    Original,
    Report,
    ReportState,
    State,
)
from rescind_fence.model.recovery import Redeclare
from rescind_fence.model.refusals import ReasonCode

log = logging.getLogger("rescind")

# In an outage a caller that is leaving waits no longer, and the correction is delivered later.
_CORRECTION_SECONDS = 1.0

# Values that an effect returns by mistake. Each would otherwise be taken as proof of a commit.
_NOT_RESULTS: list[tuple[type | tuple[type, ...], str]] = [
    ((Absent, BaseException, type), "to say that nothing happened, raise NotCommitted"),
    (Call, "another effect has to be passed to run.perform"),
    ((GeneratorType, AsyncGeneratorType), "nothing runs a generator"),
]


class _Withdrawn(Exception):
    """The check just before the call found the run or its scope stopped, or the admission too old."""


class _Changed(_Withdrawn):
    """That check found other arguments than were admitted. Its cause says which."""


class Failed(Exception):
    """A tool answered with an error. That settles it, though it may have changed something."""


class _Outcome(NamedTuple):
    finding: Finding
    error: BaseException | None = None

    @property
    def failed(self) -> bool:
        return isinstance(self.error, Failed)


async def perform(
    run_state: RunState,
    call: Call[Any],
    request: Admit,
    wait: float,
    seen: Seen | None = None,
    undoes: Original | None = None,
) -> Any:
    give_up = time.monotonic() + wait
    while True:
        if seen is not None:
            run_state.require()
            # Each time round, since a wait for an approval may have been long.
            request = replace(request, state=await target_state.bind(call, request, seen))
        try:
            return await once(run_state, call, request, undoes)
        except Refused as refused:
            refusal = refused.decision
        if seen is target_state.AS_FOUND and refusal.reason_code == ReasonCode.STATE_UNREADABLE:
            # As likely as not, the model has named something that does not exist.
            raise Refused(refusal)
        await holds.wait(
            run_state, request.key, refusal, partial(run_state.session.caller.call, Enquire(request)), give_up
        )


async def once(run_state: RunState, call: Call[Any], request: Admit, undoes: Original | None = None) -> Any:
    """One try. Any refusal is raised as `Refused`, whatever it means for the run."""
    if secrets := call._secret_texts:
        run_state.progress.secrets.update(secrets)
        run_state.session.responder.secrets.add(run_state.intent, secrets)
    respelled = False
    while True:
        run_state.require()
        attempt = _Attempt(run_state, call, request, undoes)
        admission = await attempt.admit()
        if admission.refusal:
            refusal = admission.refusal
            recorded = (
                None
                if respelled
                else await repeats.as_recorded(run_state.session.caller.call, call, request, refusal)
            )
            if recorded is None and request.authority.mandate.observed and refusal.keys == (request.key,):
                request = repeats.beside(request, new_id())
                continue
            if recorded is None:
                raise Refused(refusal)
            (call, request), respelled = recorded, True
            continue
        if isinstance(admission.recorded, Committed):
            run_state.token._unresolved.pop(request.key, None)
            result = _values.Encoded.read(admission.recorded.result, admission.exact)
            return call.effect._restore_result(request.key, result)
        if admission.recorded:
            raise ResultLost(f"{request.key!r} has committed, but {admission.recorded.detail}")
        # Going round again raises `Revoked`, gets the gate's own refusal, or is admitted afresh.
        with suppress(_Withdrawn):
            return await attempt.execute(admission)


async def perform_cleanup(session: Session, effect: Effect[..., Any], cleanup: CleanupRequest) -> bool:
    """Under the authority that the reconciler sent, which the gate checks as it would a run's."""
    # This process's own word on what the effect is, and not that of whoever asked for it.
    request = replace(cleanup.admit, effect=effect._spec)
    # A compensation with a reader runs on the state that the original left, and on no other.
    seen = ((cleanup.undoes and cleanup.undoes.state_after) or "unknown") if effect._reader else None
    run_state = RunState(session, request.authority.intent)
    run_state.authority = replace(request.authority, labels=session.labels)
    hide = session.responder.secrets.of(run_state.intent)
    try:
        call, undoes = StoredCall(effect, request.arguments, hide), effect._restore_original(cleanup.undoes)
        await perform(run_state, call, replace(request, authority=run_state.authority), 0, seen, undoes)
    except RescindError as error:
        log.warning("%r was not completed: %s", request.key, _values.redact(str(error), hide))
        return False
    return True


class _Attempt:
    """One attempt at an operation, from its admission to its report."""

    def __init__(self, run_state: RunState, call: Call[Any], request: Admit, undoes: Original | None) -> None:
        self._state, self._session, self._call, self._request = run_state, run_state.session, call, request
        self._ticket, self._undoes = new_id(), undoes
        self._number = 0
        # The operation's, across all its attempts, once a report has been answered.
        self._operation_state: State | None = None
        # The ledger's deadline for the attempt is no earlier than this.
        self._deadline = time.monotonic() + START_ALLOWANCE + request.effect.timeout
        self._caller_left = False
        # The report, if it said that the caller was there to hear how the call ended.
        self._said_heard: Report | None = None

    async def admit(self) -> Admission:
        request = self._call._sending(self._request)
        body, may_be_admitted = encode(request), True
        try:
            admission = await self._session.caller.send(request, body, self._ticket)
            unlinked = request.link and not admission.linked and not admission.refusal
            may_be_admitted = bool((admission.refusal or unlinked) and admission.attempt)
        except RescindError as error:
            may_be_admitted = may_have_applied(error)
            if isinstance(error, Unavailable):
                raise Unavailable(
                    f"the gate did not answer, so the effect was not called: {error.__cause__}"
                ) from None
            raise
        finally:
            # Also reached by cancellation. An attempt left in the ledger would look as if it might land.
            if may_be_admitted:
                late_reports.send(
                    self._state, self._deliver_eventually(self._report(Absent(), started=False))
                )
        if unlinked and (admission.attempt or admission.recorded):
            raise Unavailable("a control-plane replica has yet to be upgraded, so the tool was not called")
        self._call._answered(admission)
        return admission

    async def execute(self, admission: Admission) -> Any:
        run_state, key = self._state, self._request.key
        run_state.window.effect_began(self._request.effect.timeout)
        self._number, began = admission.attempt, (time.monotonic(), self._session.caller.loop_clock.now())
        # In this order, so that an effect which does not wait has ended when the second task starts.
        work = self._session.background.spawn(self._call_effect(admission))
        task = run_state.effects.adopt(self._session.effects.spawn(self._await_and_record(work, began)))
        try:
            if not self._call.effect._stoppable:
                await self._until_stopped(task)
            if not task.done():
                with anyio.CancelScope(shield=True):
                    await until_done(task)
            finding, error = task.result()
        except asyncio.CancelledError:
            await self._leave()
            raise
        if self._unheard:
            await self._leave()
        if isinstance(finding, Committed):
            return finding.result
        if isinstance(finding, Pending):
            return finding
        if isinstance(error, _Changed) and error.__cause__:
            raise error.__cause__
        if isinstance(error, _Withdrawn | Failed | KeyboardInterrupt | SystemExit):
            raise error
        if isinstance(finding, Absent):
            if error is not None and (self._operation_state is State.NOT_COMMITTED or self._number == 1):
                raise error
            raise Ambiguous(key, "this attempt failed, but an earlier one may have landed") from error
        if self._operation_state is State.NOT_COMMITTED:
            raise NotCommitted(f"{key!r} failed, and the ledger shows that it did not take effect") from error
        assert isinstance(finding, Partial | Unknown)
        detail = self._call._redact(str(finding.detail))
        raise Ambiguous(key, f"in part: {detail}" if isinstance(finding, Partial) else detail) from error

    @property
    def _stopped(self) -> bool:
        state = self._state
        return state.token.revoked or bool(
            state.revoked_scopes and state.is_scope_revoked(self._request.scope)
        )

    @property
    def _unheard(self) -> bool:
        return self._caller_left or (self._stopped and not self._call.effect._outlasts_run)

    async def _until_stopped(self, task: asyncio.Task[_Outcome]) -> None:
        """A caller's own timeout ends its wait for a tool, as it would with no gate."""
        try:
            await until_done(task)
        except asyncio.CancelledError:
            if not (self._stopped and anyio.current_effective_deadline() == -math.inf):
                raise

    async def _leave(self) -> None:
        """The model may never have this call's result, so its next like call has to meet this operation."""
        self._caller_left = True
        self._note_unanswered()
        if self._said_heard and call_keys.stem_of(self._request.key):
            correction = self._session.reports.spawn(
                self._deliver_eventually(replace(self._said_heard, heard=False))
            )
            with anyio.CancelScope(shield=True):
                await asyncio.wait([correction], timeout=_CORRECTION_SECONDS)

    def _note_unanswered(self) -> None:
        if self._state.briefing:
            self._state.briefing.unanswered = True

    async def _while_wanted(self, work: asyncio.Task[_Outcome], since: float) -> None:
        """Puts the deadline off for as long as someone waits for the call."""
        request, timeout = self._request, self._request.effect.timeout
        while True:
            await until_done(work, since + timeout / 4 - time.monotonic())
            if work.done() or self._caller_left or self._stopped or self._state.closed:
                return
            since = time.monotonic()
            self._deadline = since + timeout
            self._state.window.busy_for(timeout)
            self._session.background.spawn(
                self._extend(Extend(request.authority.intent, request.key, self._ticket))
            )

    async def _extend(self, request: Extend) -> None:
        # Failing that, the ledger takes it for unknown until its report arrives.
        with suppress(RescindError):
            await self._session.caller.call(request)

    async def _await_and_record(self, work: asyncio.Task[_Outcome], began: tuple[float, float]) -> _Outcome:
        timeout, clock = self._request.effect.timeout, self._session.caller.loop_clock
        if self._call.effect._open_ended:
            await self._while_wanted(work, began[0])
            began = time.monotonic(), clock.now()
        if not work.done():
            # A late start leaves less time, but one so late that it will be withdrawn must be seen to be.
            left = max(self._deadline - began[0], timeout / 2)
            await clock.wait(work, min(timeout, left), self._may_run_late, began)
        self._state.window.effect_ended()
        if work.done():
            outcome = work.result()
        else:
            outcome = _Outcome(Unknown(f"it did not finish within {timeout:g} s"))
            if is_async(self._call.effect._function) and self._call.effect._stoppable:
                work.cancel()
            self._session.background.spawn(self._record_late(work))
        await self._record(outcome)
        if isinstance(outcome.finding, Committed) and (state := self._request.state) and state.found:
            await self._record_state(state.found)
        return outcome

    def _may_run_late(self) -> bool:
        """After a blocked loop. Past the ledger's deadline, a trusted probe may have freed a retry."""
        return not (self._state.token.revoked or self._request.effect.trust_probe)

    async def _record_state(self, before: StateRef) -> None:
        """After the report, which must not wait for it. The receipt does without, if it cannot be had."""
        request = self._request
        try:
            async with asyncio.timeout(self._session.caller.timeout):
                after = await target_state.read(self._call, request, before)
                await self._session.caller.call(
                    ReportState(request.authority.intent, request.key, self._ticket, after)
                )
        except Exception as error:
            log.info("the state after %r was not recorded: %s", request.key, self._call._redact(str(error)))

    async def _call_effect(self, admission: Admission) -> _Outcome:
        request = self._request
        name, intent = f"perform {request.effect.name}", request.authority.intent
        self._state.on_lease_lost.add(self._declare_soon)
        try:
            with tracing.span(name, intent=intent, key=request.key, attempt=admission.attempt) as span:
                outcome = await self._outcome(admission)
                span.set_attribute("rescind.finding", type(outcome.finding).__name__.lower())
        finally:
            self._state.on_lease_lost.discard(self._declare_soon)
        return outcome

    async def _outcome(self, admission: Admission) -> _Outcome:
        request, authority = self._request, self._request.authority
        operation = Operation(
            intent=authority.intent,
            key=request.key,
            attempt=admission.attempt,
            version=authority.version,
            epoch=authority.epoch,
            scope=request.scope,
            idempotency_key=admission.idempotency_key,
            state=request.state.expected.reference if request.state else None,
            undoes=self._undoes,
        )
        try:
            value = await invoke(
                self._call.effect._function, operation, self._call.bound, self._check_before_call
            )
        except (_Withdrawn, NotCommitted) as error:
            # No caller sees the error of an undo or a clean-up, so the ledger has to keep it.
            return _Outcome(Absent(str(error) if authority.mandate.cleanup else ""), error)
        except Failed as error:
            return _Outcome(Unknown(str(error)), error)
        except BaseException as error:
            return _Outcome(Unknown(describe(error)), error)
        for kinds, advice in _NOT_RESULTS:
            if isinstance(value, kinds):
                return _Outcome(Unknown(f"the effect returned {type(value).__name__}; {advice}"))
        return _Outcome(value if isinstance(value, Finding) else Committed(value))

    def _check_before_call(self) -> None:
        run_state = self._state
        try:
            self._call._require_as_admitted()
        except Invalid as error:
            raise _Changed from error
        # Past its deadline the reconciler may have written it off, and a retry may have been admitted.
        lapsed = self._deadline - time.monotonic() < self._request.effect.timeout / 2
        if lapsed or run_state.closed or self._stopped:
            raise _Withdrawn
        run_state.token._unresolved[self._request.key] = None

    async def _record_late(self, work: asyncio.Task[_Outcome]) -> None:
        """A thread cannot be stopped, so an effect that timed out may yet say how it ended."""
        outcome = await work
        if outcome.failed or not isinstance(outcome.finding, Unknown):
            self._session.reports.spawn(self._record(outcome))

    async def _record(self, outcome: _Outcome) -> None:
        absent = isinstance(outcome.finding, Absent) and self._number == 1
        if absent or outcome.failed or isinstance(outcome.finding, Committed):
            self._state.token._unresolved.pop(self._request.key, None)
        report = self._report(outcome.finding, started=not isinstance(outcome.error, _Withdrawn))
        report = replace(report, failed=outcome.failed, heard=not self._unheard)
        if not (outcome.failed or isinstance(outcome.finding, Committed | Absent)):
            self._note_unanswered()
        self._said_heard = report if report.heard else None
        try:
            await self._deliver(report, self._session.caller.call)
        except Unavailable:
            late_reports.send(self._state, self._deliver_eventually(report))
        except RescindError as error:
            log.error("the report on %r was not taken: %s", self._request.key, error)

    async def _deliver_eventually(self, report: Report) -> None:
        await self._deliver(report, self._session.caller.call_until_answered)

    async def _deliver(self, report: Report, send: Send) -> None:
        try:
            self._note(await send(report))
        except NotFound:
            # The ledger has lost the admission.
            await send(Redeclare(self._request, self._ticket, self._number))
            self._note(await send(report))

    def _declare_soon(self) -> None:
        """A store that has lost data revokes every lease, and may have lost this admission."""
        request = Redeclare(self._request, self._ticket, self._number)
        self._session.reports.spawn(self._session.caller.call_until_answered(request))

    def _note(self, state: State | None) -> None:
        self._operation_state = state
        if state in (State.COMMITTED, State.NOT_COMMITTED):
            self._state.token._unresolved.pop(self._request.key, None)

    def _report(self, finding: Finding, *, started: bool) -> Report:
        request = self._request
        recorded = self._call._for_the_ledger(finding)
        return Report(request.authority.intent, request.scope, request.key, self._ticket, recorded, started)
