"""What an agent in any language needs: open a run, keep it alive, be admitted, report, and close it."""

import asyncio
import contextlib
import time
from http import HTTPStatus
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from rescind.tools import _advice
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Section, Wait
from rescind_controlplane.transports.http.problems import Rejected, raise_if_refused
from rescind_fence import encoding, limits, scopes, tracing
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model import runs
from rescind_fence.model.findings import Absent, Committed, Partial, Unknown, WireFinding
from rescind_fence.model.inbox import Ask, InboxRequest
from rescind_fence.model.intents import Intent, Level, Revocation
from rescind_fence.model.operations import DEFAULT_TARGET, Admit, EffectSpec, Report, Reversibility, State
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.records import operations
from rescind_fence.records import runs as records

section = Section("agents", recheck=True)

_RUN = "/intents/{intent}/runs/{run}"

Lease = Annotated[float, Meta(ge=0.1, le=limits.LEASE_SECONDS)]
# How long a run that has been told may take to close, before it counts as blocked.
_WINDOW_SECONDS = 10
# Between a waiting heartbeat's checks, so that a busy intent does not cost a read for each event and run.
_CHECK_SECONDS = 0.025


class HeartbeatBody(Body, frozen=True, kw_only=True):
    """`lease` is the seconds from now for which the run lives without another heartbeat."""

    lease: Lease


class OpenRunBody(Body, frozen=True, kw_only=True):
    """`version` is the one that you planned against. `lease` is the seconds until a heartbeat is due."""

    version: int
    lease: Lease = 30
    scope: str = ""
    labels: tuple[str, ...] = ()
    continues: str | None = None


class OpenedRun(Struct, frozen=True):
    """`if_unreachable` is the tool result for a model whose call you could not get an answer about."""

    run: str
    epoch: int
    intent: Intent
    if_unreachable: dict[str, Any]


class Renewed(Struct, frozen=True):
    lease: float


class EffectDeclaration(Body, frozen=True, kw_only=True):
    """Say `checkable` if a process answers checks for it, and `undoable` if a Python one can undo it."""

    name: str
    target: str = DEFAULT_TARGET
    reversibility: Reversibility = Reversibility.UNKNOWN
    authority: Level = Level.CONSEQUENTIAL
    timeout: float = 30
    settles_within: float = 0
    idempotent: bool = False
    checkable: bool = False
    undoable: bool = False


class AdmitBody(Body, frozen=True, kw_only=True):
    """`sentence` says in a plain receipt what the call did, such as "Refunded order 881"."""

    key: str
    effect: EffectDeclaration
    arguments: dict[str, Any] = field(default_factory=dict)
    scope: str | None = None
    after: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    sentence: str = ""


class Admitted(Struct, frozen=True):
    """Send `idempotency_key` and `attempt` to the target, and `ticket` with the report."""

    ticket: str
    attempt: int
    idempotency_key: str


class ReportBody(Body, frozen=True, kw_only=True):
    """Say `not_committed` only with proof. After an error or a timeout, it is `unknown`."""

    ticket: str
    outcome: Literal["committed", "not_committed", "not_started", "partial", "unknown"]
    result: Any = None
    detail: str = ""


class Recorded(Struct, frozen=True):
    state: State | None


class CloseRunBody(Body, frozen=True, kw_only=True):
    """`owes_briefing` has the next turn briefed as if this one had been cut short, although it finished.

    Set it if the model never answered a prompt with this turn's briefing, if that was `unsettled`, or if
    the outcome of a call did not reach its caller.
    """

    ending: Literal["finished", "failed", "stopped"]
    owes_briefing: bool = False


class ClosedRun(Struct, frozen=True):
    """The work was a success if `ending`, which is what was recorded, is `finished`, and not otherwise."""

    ending: runs.Ending
    # What had stopped the run. Its own ending of the intent does not count.
    revoked_by: Revocation | None


class AskBody(Body, frozen=True, kw_only=True):
    """`key` tells apart two questions that have the same words."""

    text: str
    options: tuple[str, ...] = ()
    timeout: float = 86400
    key: str = ""


@section("POST /intents/{intent}/runs", runs.OpenRun, status=HTTPStatus.CREATED)
async def open_run(ctx: HttpContext, intent: str, body: OpenRunBody) -> OpenedRun:
    """Take authority to work."""
    # Each run is a session of its own, since nothing says which of them share a process.
    opened = await ctx(
        runs.OpenRun(intent, body.version, body.scope, ctx.id, body.lease, body.labels, body.continues)
    )
    if opened.refusal and opened.authority:
        # An earlier copy of the request opened it, and its holder never heard so.
        await abandon(ctx, intent, ctx.id)
    raise_if_refused(opened.refusal)
    assert opened.authority is not None
    assert opened.intent is not None
    return OpenedRun(opened.authority.run, opened.authority.epoch, opened.intent, outage(opened.intent))


@section(f"POST {_RUN}/heartbeat", runs.Heartbeat)
async def heartbeat(
    ctx: HttpContext, intent: str, run: str, body: HeartbeatBody, *, wait: Wait = 0
) -> Renewed:
    """Renew the lease, and ask whether the run may go on. A 409 says why it may not.

    With `wait`, the answer is held for that long, or half of the lease if that is less, and a stop ends the
    wait at once. The lease counts from when the request arrived.
    """
    give_up = time.monotonic() + min(wait, body.lease / 2)
    authority = await renew(ctx, intent, run, body.lease)
    if wait:
        await _await_stop(ctx, authority, give_up)
    return Renewed(body.lease)


@section(f"POST {_RUN}/admit", runs.OpenRun, status=HTTPStatus.CREATED)
async def admit(ctx: HttpContext, intent: str, run: str, body: AdmitBody) -> Admitted:
    """Ask the gate for leave to perform an operation. Act on a 201, at once, and on nothing else.

    If the key has already committed, the answer is a 409 with the code `already_committed` and its `result`.
    """
    authority = await ctx(runs.GetRun(intent, run))
    declared = asdict(body.effect)
    effect = EffectSpec(compensable=declared.pop("undoable"), **declared)
    scope = authority.scope if body.scope is None else body.scope
    what = body.key, effect, body.arguments, body.after, body.replaces
    admission = await ctx(Admit(authority, scope, *what, sentence=body.sentence))
    await note_told(ctx, authority, admission.refusal, runs.Channel.GATE)
    raise_if_refused(admission.refusal, ticket=ctx.id if admission.attempt else None)
    if recorded := admission.recorded:
        result = recorded.result if isinstance(recorded, Committed) else {encoding.OMITTED: recorded.detail}
        detail = f"{body.key!r} has already committed; do not perform it again"
        raise Rejected(HTTPStatus.CONFLICT, "already_committed", detail, result=result)
    return Admitted(ctx.id, admission.attempt, admission.idempotency_key)


@section("POST /intents/{intent}/operations/{key}/report", Report)
async def report(ctx: HttpContext, intent: str, key: str, body: ReportBody) -> Recorded:
    """Say how an attempt ended. It is taken from a revoked run too, and is safe to repeat."""
    findings: dict[str, WireFinding] = {
        "committed": Committed(body.result),
        "partial": Partial(body.detail),
        "unknown": Unknown(body.detail),
    }
    finding, started = findings.get(body.outcome, Absent()), body.outcome != "not_started"
    request = Report(intent, "", key, body.ticket, finding, started)
    if not started:
        # The SDK may withdraw an admission that has yet to arrive. Here a ticket comes from one that has.
        request.check()
        stored = await ctx.read(intent, lambda keys: operations.operation(keys, key))
        if not (stored and stored.record.ticketed(body.ticket)):
            raise NotFound(f"no attempt at {key!r} in intent {intent!r} has this ticket")
    return Recorded(await ctx(request))


@section(f"POST {_RUN}/questions", Ask, status=HTTPStatus.CREATED)
async def ask(ctx: HttpContext, intent: str, run: str, body: AskBody) -> InboxRequest:
    """Ask a person. Asking the same again gives the same question, with its answer once it has one."""
    authority = await ctx(runs.GetRun(intent, run))
    raised = await ctx(Ask(authority, authority.scope, body.text, body.options, body.timeout, body.key))
    await note_told(ctx, authority, raised.refusal, runs.Channel.GATE)
    raise_if_refused(raised.refusal)
    assert raised.request is not None
    return raised.request


@section(f"POST {_RUN}/close", runs.TellRuns)
async def close_run(ctx: HttpContext, intent: str, run: str, body: CloseRunBody) -> ClosedRun:
    """End the run, once its operations are reported. Until then, a receipt counts it as running."""
    authority, ending = await ctx(runs.GetRun(intent, run)), runs.Ending(body.ending)
    refusal = await ctx(runs.CheckRun(authority, authority.scope))
    if refusal and refusal.reason_code == ReasonCode.LEASE_LOST:
        ending = runs.Ending.LEASE_LOST
    outcome = runs.RunOutcome(ending, owes_briefing=body.owes_briefing)
    [cause] = await ctx(runs.TellRuns([runs.RunNews(runs.RunName(intent, run), run_outcome=outcome)]))
    # Read back, since a revocation, or an earlier close, may have had it recorded otherwise.
    recorded = (await _record_of(ctx, authority)).ending
    return ClosedRun(recorded or ending, cause if cause and cause.run != run else None)


async def renew(ctx: HttpContext, intent: str, run: str, lease: float, **problem: Any) -> runs.Authority:
    """Raises the refusal, with `problem` as its further fields, if the run may not go on."""
    authority = await ctx(runs.GetRun(intent, run))
    await ctx(
        runs.Heartbeat(authority.session, lease, [runs.Watch(intent, authority.lease, authority.epoch)])
    )
    refusal = await ctx(runs.CheckRun(authority, authority.scope))
    await note_told(ctx, authority, refusal, runs.Channel.HEARTBEAT)
    raise_if_refused(refusal, **problem)
    return authority


def outage(intent: Intent) -> dict[str, Any]:
    return _advice.explain(Unavailable("no answer"), intent)


async def _await_stop(ctx: HttpContext, authority: runs.Authority, give_up: float) -> None:
    async with contextlib.AsyncExitStack() as stack:
        try:
            news = await stack.enter_async_context(ctx.backend.feeds.follow(ctx.principal, authority.intent))
        except Unavailable:
            # The replica has all the streams that it can hold. The lease is renewed, so this is no error.
            await asyncio.sleep(min(1, give_up - time.monotonic()))
            return
        gone = asyncio.ensure_future(ctx.http.receive())
        gone.add_done_callback(lambda _: news.end())
        stack.callback(gone.cancel)
        while (left := give_up - time.monotonic()) > 0 and await news.woken(left) and not news.ended:
            refusal = await ctx(runs.CheckRun(authority, authority.scope))
            await note_told(ctx, authority, refusal, runs.Channel.EVENT)
            raise_if_refused(refusal)
            await asyncio.sleep(_CHECK_SECONDS)


async def abandon(ctx: HttpContext, intent: str, run: str) -> None:
    """Close a run whose holder will never hear that it was opened."""
    news = runs.RunNews(runs.RunName(intent, run), run_outcome=runs.RunOutcome(runs.Ending.STOPPED))
    await ctx(runs.TellRuns([news]))


async def _record_of(ctx: HttpContext, authority: runs.Authority) -> records.Run:
    stored = await ctx.read(authority.intent, lambda keys: records.run(keys, authority.run))
    assert stored is not None
    return stored.record


async def note_told(
    ctx: HttpContext, authority: runs.Authority, refusal: Decision | None, via: runs.Channel
) -> None:
    """If the refusal is for a revocation of the run itself, record that the run is being told."""
    cause = refusal.revocation if refusal else None
    if not cause or not scopes.covers(cause.scope, authority.scope) or cause.run == authority.run:
        return
    # The refusal matters more than the record of it, which the next heartbeat can make.
    with contextlib.suppress(Unavailable):
        if not (run := await _record_of(ctx, authority)).live or run.knows_revoked:
            return
        name = runs.RunName(authority.intent, authority.run)
        learned = runs.Learned(cause.epoch, via, ctx.backend.store.now())
        with tracing.continuing(
            "fire token", cause.traceparent or "", intent=name.intent, run=name.run, via=via, stop=cause.kind
        ):
            await ctx(runs.TellRuns([runs.RunNews(name, learned, _WINDOW_SECONDS)]))
