"""What the way that a tool ended means, for the ledger and for its model."""

import errno
import itertools

from rescind import _values
from rescind._effects.invoke import describe
from rescind._errors import Ambiguous, NotCommitted
from rescind._run.operations.perform import Failed
from rescind.tools._body import verdict
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.tool_calls import memory, words
from rescind_controlplane.transports.http.tool_calls.bodies import (
    CallReportBody,
    ErrorCause,
    ReportedCall,
    TicketBody,
    ToolError,
)
from rescind_controlplane.transports.http.tool_calls.memory import Call, Gate, Memory
from rescind_fence import limits, timestamps
from rescind_fence.errors import Invalid, NotFound, RescindError
from rescind_fence.model import call_keys
from rescind_fence.model.findings import Absent, Committed, CommittedUnrecorded, Unknown, WireFinding
from rescind_fence.model.operations import START_ALLOWANCE, Extend, Report, State
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Authority, CheckRun
from rescind_fence.records import operations
from rescind_fence.records.ledger import Attempt

# Other languages' ways to say that no answer came, beyond those that the SDK knows by name or by number.
_NO_ANSWER_NAMES = {"AbortError", "SocketError", "CanceledError", "CancellationException"}
_NO_ANSWER_CODES = (
    "UND_ERR_",
    "ABORT_ERR",
    "ERR_CANCELED",
    "ERR_NETWORK",
    "ERR_STREAM_PREMATURE_CLOSE",
    "ERR_SOCKET_",
    "ERR_HTTP2_",
    "ENOTFOUND",
    "EAI_AGAIN",
    "PROTOCOL_CONNECTION_LOST",
)
_ERRNO = {name: number for number, name in errno.errorcode.items()}


class _Harmless(Exception):
    pass


async def report(ctx: HttpContext, held: Authority, body: CallReportBody) -> ReportedCall:
    if (body.outcome == "raised") != (body.error is not None):
        raise Invalid("the outcome `raised` needs an `error`, and no other outcome takes one")
    if body.result is not None and body.outcome != "returned":
        raise Invalid("no outcome but `returned` takes a `result`")
    attempt, id = await _attempt(ctx, held, body), memory.id_of(body.ticket)
    kept = Memory(ctx, held, id)
    _, call = await kept.read()
    strict = call.strict if call.copy else attempt.effect.checkable or not call_keys.stem_of(body.key)
    # Its failure says nothing of the attempt that it repeats.
    finding, failed = _finding(body, attempt, strict or (attempt.effect.idempotent and attempt.number > 1))
    refusal, started = await ctx(CheckRun(held, attempt.scope)), body.outcome != "not_started"
    # A copy that comes after the run has ended by itself says nothing new.
    resent = call.answered and refusal is not None and refusal.reason_code == ReasonCode.RUN_ENDED
    heard = (refusal is None or resent) if body.heard is None else body.heard
    state = await ctx(
        Report(held.intent, attempt.scope, body.key, body.ticket, finding, started, failed, heard)
    )
    error = None if failed or not started else _doubt(body.key, finding, attempt, state)

    def end(gate: Gate, call: Call) -> None:
        gate.under_way.pop(id, None)
        if call.copy and started and heard and not isinstance(error, Ambiguous):
            memory.answered(gate, call)
        # What it ends with later reaches no model.
        call.answered = True

    await kept.update(end)
    stopped = refusal if refusal and words.ends_run(held, refusal) else None
    return ReportedCall(state, await words.explain(ctx, held, error) if error else None, stopped)


async def extend(ctx: HttpContext, held: Authority, body: TicketBody) -> bool:
    attempt, id = await _attempt(ctx, held, body), memory.id_of(body.ticket)

    def stay(gate: Gate, _: Call) -> None:
        if own := gate.under_way.get(id):
            seconds = START_ALLOWANCE + attempt.effect.timeout
            own.until = ctx.backend.store.now() + timestamps.from_seconds(seconds)

    if extended := await ctx(Extend(held.intent, body.key, body.ticket)):
        await Memory(ctx, held, id).update(stay)
    return extended


async def _attempt(ctx: HttpContext, held: Authority, body: TicketBody) -> Attempt:
    Extend(held.intent, body.key, body.ticket).check()
    stored = await ctx.read(held.intent, lambda keys: operations.operation(keys, body.key))
    attempt = stored.record.ticketed(body.ticket) if stored else None
    if attempt is None or attempt.run != held.run:
        raise NotFound(f"no attempt of run {held.run} at {body.key!r} has this ticket")
    return attempt


def _finding(body: CallReportBody, attempt: Attempt, strict: bool) -> tuple[WireFinding, bool]:
    """And whether the tool failed."""
    if body.error:
        error = _exception(body.error)
        meaning = verdict(error, (_Harmless,), strict=strict)
        if isinstance(meaning, NotCommitted):
            return Absent(), False
        return _values.for_the_ledger(Unknown(describe(error))), isinstance(meaning, Failed)
    if body.outcome == "returned":
        return _values.for_the_ledger(Committed(body.result), of_tool=True), False
    findings: dict[str, WireFinding] = {
        "result_not_kept": CommittedUnrecorded("its result could not be sent"),
        "timed_out": Unknown(f"it did not finish within {attempt.effect.timeout:g} s"),
    }
    return findings.get(body.outcome, Absent()), False


def _doubt(key: str, finding: WireFinding, attempt: Attempt, state: State | None) -> RescindError | None:
    """What the model gets in the place of the tool's own result or error."""
    absent = state is State.NOT_COMMITTED
    if isinstance(finding, Absent) and not absent and attempt.number > 1:
        return Ambiguous(key, "this attempt failed, but an earlier one may have landed")
    if not isinstance(finding, Unknown):
        return None
    if absent:
        return NotCommitted(f"{key!r} failed, and the ledger shows that it did not take effect")
    return Ambiguous(key, finding.detail)


def _exception(error: ToolError) -> BaseException:
    """The SDK's rule reads exceptions, so it is given their like."""
    chain = [_like(each) for each in (error, *error.causes)]
    for outer, inner in itertools.pairwise(chain):
        outer.__cause__ = inner
    return chain[0]


def _like(error: ErrorCause) -> BaseException:
    code, number = error.code or "", _ERRNO.get(error.code or "")
    unanswered = error.no_answer or error.name in _NO_ANSWER_NAMES or code.startswith(_NO_ANSWER_CODES)
    # `OSError` picks its subclass by the number.
    kind = ConnectionError if unanswered else type(OSError(number, "")) if number else Exception
    name = limits.UNPRINTABLE.sub("?", error.name)[: limits.NAME_LENGTH]
    fields = {"__module__": "remote", "status": error.status, "errno": number}
    made: BaseException = type(name, (_Harmless, kind) if error.harmless else (kind,), fields)(error.message)
    return made
