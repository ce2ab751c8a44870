"""A model's tool calls, for an agent loop in any language. The answers are those of the SDK's `ToolGate`."""

from collections import Counter
from http import HTTPStatus

import msgspec

from rescind._errors import Refused
from rescind._run import unfenced
from rescind.tools import _SUBAGENTS, _dangling, _latest
from rescind.tools._declaration import Tool, declare
from rescind.tools._linked import call_digest
from rescind.tools._telling import trim
from rescind_controlplane.transports.http.api import agents
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Section, Wait
from rescind_controlplane.transports.http.problems import Rejected, raise_if_refused
from rescind_controlplane.transports.http.tool_calls import bodies, reporting, words
from rescind_controlplane.transports.http.tool_calls.admitting import Admitting
from rescind_controlplane.transports.http.tool_calls.memory import Call, Gate, Memory
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import call_outcomes, runs
from rescind_fence.model.operations import State
from rescind_fence.model.tool_calls import IdentifyCall
from rescind_fence.model.unfenced import DeclareUnfenced

section = Section("tools", recheck=True)

_RUN = "/intents/{intent}/runs/{run}"


@section(f"POST {_RUN}/calls", IdentifyCall, status=HTTPStatus.CREATED)
async def call_tool(
    ctx: HttpContext, intent: str, run: str, body: bodies.CallBody, *, wait: Wait = 30
) -> bodies.RunTool:
    """Ask whether to run a model's tool call. Run it on a 201, at once, and on nothing else.

    It waits up to `wait` seconds for an approval or an earlier operation. A 409's `code` says what to do.
    `already_committed`: give the model `result`. `tell_model`: give it `words`. `refused`: the run has been
    stopped, so end the loop. If a 409 has a `ticket`, and you had no 201, report that as `not_started`.
    """
    held, scope = await _run(ctx, intent, run, body.scope)
    try:
        if body.tool.recorded:
            return bodies.RunTool(await Admitting(ctx, held, scope, body, wait).decide())
        if body.tool.replaces or body.tool.hold is not False:
            raise Invalid(f"{body.name[:80]!r} does not pass the gate, so it takes no `replaces` or `hold`")
        if refusal := await ctx(runs.CheckRun(held, scope)):
            raise await words.rejection(ctx, held, scope, Refused(refusal))
    except Rejected as rejected:
        await agents.note_told(ctx, held, rejected.problem.refusal, runs.Channel.GATE)
        raise
    if not body.position:
        await Memory(ctx, held).update(lambda gate, _: gate.progress.looked(gate.progress.now()))
    return bodies.RunTool(None)


@section(f"POST {_RUN}/calls/report", IdentifyCall)
async def report_call(
    ctx: HttpContext, intent: str, run: str, body: bodies.CallReportBody
) -> bodies.ReportedCall:
    """Say how a tool ended, and learn what to tell its model. It is taken from a stopped run too.

    After `timed_out`, report again if the tool does end. If the model turns out not to have had the outcome,
    send the report again with `heard` false.
    """
    held = await ctx(runs.GetRun(intent, run))
    reported = await reporting.report(ctx, held, body)
    await agents.note_told(ctx, held, reported.stopped, runs.Channel.GATE)
    return reported


@section(f"POST {_RUN}/calls/extend", IdentifyCall)
async def extend_call(
    ctx: HttpContext, intent: str, run: str, body: bodies.TicketBody
) -> bodies.ExtendedCall:
    """Restart the timeout of a tool that is still running, and that someone still waits for."""
    return bodies.ExtendedCall(await reporting.extend(ctx, await ctx(runs.GetRun(intent, run)), body))


@section(f"POST {_RUN}/calls/recover", call_outcomes.ReadOutcomes)
async def recover_calls(
    ctx: HttpContext, intent: str, run: str, body: bodies.RecoverBody, *, wait: Wait = 0
) -> bodies.RecoveredCalls:
    """Give a tool result for each call that a stop left without one, in order. No tool is to be run.

    It waits up to `wait` seconds for operations that are about to settle. A turn has waited already.
    """
    held, scope = await _run(ctx, intent, run, body.scope)
    digests = [call_digest((held.mandate.task, scope, c.position), c.name, c.call_id) for c in body.calls]
    uses = Counter(digests)
    missing = [
        _dangling.Missing(call.name, digest, msgspec.to_builtins(call.stamp), uses[digest] == 1)
        for call, digest in zip(body.calls, digests, strict=True)
    ]
    outcomes, found = await _dangling.read(ctx, held, scope, missing, wait, lambda: None), []
    for call, asked, outcome in zip(body.calls, missing, outcomes, strict=True):
        effect = declare("tool", Tool()) if call.tool.recorded or outcome.operations else None
        filled = _dangling.filled(asked, outcome, effect)
        said = filled.words | ({"result": filled.result[0]} if filled.result else {})
        found.append(bodies.RecoveredCall(said, tuple(each.told for each in filled.operations), filled.open))
    return bodies.RecoveredCalls(found)


@section(f"POST {_RUN}/told", call_outcomes.MarkTold)
async def told(ctx: HttpContext, intent: str, run: str, body: bodies.ToldBody) -> bodies.Noted:
    """Acknowledge operations, once the model has answered a prompt that has the words about them.

    Send the `operations` of a briefing, a 409 or a recovered call, before the calls in the model's answer.
    """
    held, scope = await _run(ctx, intent, run, body.scope)
    limits.names("key", [each.key for each in body.operations], len(body.operations))
    keys = list(dict.fromkeys(each.key for each in body.operations if each.state is State.COMMITTED))

    def acknowledge(gate: Gate, _: Call) -> None:
        known, agent = gate.acknowledged, body.agent or ""
        known[agent] = _latest(known.pop(agent, []), keys)
        outermost = known.pop("", [])
        trim(known, _SUBAGENTS)
        known[""] = outermost

    await Memory(ctx, held).update(acknowledge)
    # What a sub-agent has been told counts for its own calls, since its caller may never hear of it.
    for start in range(0, 0 if body.agent else len(body.operations), call_outcomes.KEYS):
        await ctx(call_outcomes.MarkTold(held, scope, body.operations[start : start + call_outcomes.KEYS]))
    return bodies.Noted()


@section(f"POST {_RUN}/unfenced", DeclareUnfenced)
async def declare_unfenced(
    ctx: HttpContext, intent: str, run: str, body: bodies.UnfencedBody
) -> bodies.Noted:
    """Declare abilities that never pass the gate, such as hosted tools. Use them only after a 200."""
    held, scope = await _run(ctx, intent, run, body.scope)
    refusal = await ctx(DeclareUnfenced(held, scope, tuple(unfenced.printable(body.names))))
    await agents.note_told(ctx, held, refusal, runs.Channel.GATE)
    raise_if_refused(refusal)
    return bodies.Noted()


async def _run(ctx: HttpContext, intent: str, run: str, scope: str | None) -> tuple[runs.Authority, str]:
    held = await ctx(runs.GetRun(intent, run))
    held.check(scope := held.scope if scope is None else scope)
    return held, scope
