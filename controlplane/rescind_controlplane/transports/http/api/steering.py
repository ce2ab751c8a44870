"""Stopping, changing and ending intents."""

import time
from typing import Any, Literal

from msgspec import field

from rescind import Forecast
from rescind._client.receipts import settle
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, IfMatch, Moment, Section, Wait
from rescind_fence.model import intents
from rescind_fence.model.endings import End
from rescind_fence.model.history import Source
from rescind_fence.model.patches import Amend, Patch
from rescind_fence.model.receipts import Cancel, PreviewIntent, Receipt
from rescind_fence.model.runs import GetRun

section = Section("steering")


class ChangeBody(Body, frozen=True, kw_only=True):
    """An empty scope is the whole intent. A `system` token may choose the source."""

    scope: str = ""
    reason: str = ""
    source: Source | None = None

    def change(self, ctx: HttpContext, intent: str) -> intents.Change:
        return intents.Change(intent, self.scope, self.reason, ctx.expected_version, self.source)


class CancelBody(ChangeBody, frozen=True, kw_only=True):
    """With `leave_fence`, an id that does not exist yet is cancelled in advance."""

    leave_fence: bool = False


class DeferBody(ChangeBody, frozen=True, kw_only=True):
    until: Moment


class ResumeBody(ChangeBody, frozen=True, kw_only=True):
    """`pause` is the epoch of the hold to lift, so that a request that was held up lifts no later one."""

    pause: int


class ReopenBody(ChangeBody, frozen=True, kw_only=True):
    objective: str | None = None
    deadline: Moment | None = None


class SupersedeBody(ChangeBody, frozen=True, kw_only=True):
    objective: str
    parameters: dict[str, Any] | None = None
    constraints: tuple[str, ...] | None = None
    ceiling: intents.Level | None = None
    deadline: Moment | None = None


class Changes(Body, frozen=True, kw_only=True):
    """What is not mentioned is kept. `parameters` is a JSON merge patch."""

    objective: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    add_constraints: tuple[str, ...] = ()
    remove_constraints: tuple[str, ...] = ()
    ceiling: intents.Level | None = None
    deadline: Moment | None = None
    no_deadline: bool = False
    needs: tuple[str, ...] | None = None
    done_when: tuple[str, ...] | None = None

    def patch(self) -> Patch:
        return Patch(**{name: getattr(self, name) for name in Changes.__struct_fields__})


class AmendBody(ChangeBody, frozen=True, kw_only=True):
    changes: Changes


class EndBody(ChangeBody, frozen=True, kw_only=True):
    """The reason is the evidence. A worker reports through its `run`."""

    how: Literal["completed", "conditionally_complete", "already_satisfied", "unachievable", "blocked"]
    blocker: intents.Blocker | None = None
    tried: tuple[str, ...] = ()
    needs: str = ""
    owner: str = ""
    run: str | None = None


@section("POST /intents/{intent}/cancel", Cancel, if_match=IfMatch.OPTIONAL)
async def cancel(ctx: HttpContext, intent: str, body: CancelBody, *, wait: Wait = 0) -> Receipt:
    """Fence the work, and give the receipt. Safe to repeat, and needs no NATS."""
    give_up = time.monotonic() + wait
    return await settle(ctx, await ctx(Cancel(body.change(ctx, intent), body.leave_fence)), give_up)


@section("POST /intents/{intent}/pause", intents.Pause)
async def pause(ctx: HttpContext, intent: str, body: ChangeBody) -> intents.Intent:
    """Fence the work and keep new work out, without changing the version."""
    return await ctx(intents.Pause(body.change(ctx, intent)))


@section("POST /intents/{intent}/defer", intents.Defer)
async def defer(ctx: HttpContext, intent: str, body: DeferBody) -> intents.Intent:
    """A pause that lifts itself."""
    return await ctx(intents.Defer(body.change(ctx, intent), body.until))


@section("POST /intents/{intent}/resume", intents.Resume)
async def resume(ctx: HttpContext, intent: str, body: ResumeBody) -> intents.Intent:
    """Lift one pause, deferral or block."""
    return await ctx(intents.Resume(body.change(ctx, intent), intents.WhichPause(body.pause)))


@section("POST /intents/{intent}/forecast", PreviewIntent)
async def preview_amend(ctx: HttpContext, intent: str, body: AmendBody) -> Forecast:
    """What an amendment would stop, keep and void. Changes nothing."""
    return await ctx.composite._forecast(intent, body.scope, body.changes.patch())


@section("POST /intents/{intent}/amend", Amend, if_match=IfMatch.REQUIRED)
async def amend(ctx: HttpContext, intent: str, body: AmendBody) -> intents.Intent:
    """Patch the intent, and fence earlier work in the scope."""
    return await ctx(Amend(body.change(ctx, intent), body.changes.patch()))


@section("POST /intents/{intent}/supersede", intents.Supersede, if_match=IfMatch.REQUIRED)
async def supersede(ctx: HttpContext, intent: str, body: SupersedeBody) -> intents.Intent:
    """Replace the objective, and fence earlier work in the scope. What is not mentioned is kept."""
    wanted = intents.Wanted(body.objective, body.parameters, body.constraints, body.ceiling, body.deadline)
    return await ctx(intents.Supersede(body.change(ctx, intent), wanted))


@section("POST /intents/{intent}/reopen", intents.Reopen, if_match=IfMatch.REQUIRED)
async def reopen(ctx: HttpContext, intent: str, body: ReopenBody) -> intents.Intent:
    """Go on from a cancel or another ending, as a new version."""
    return await ctx(
        intents.Reopen(body.change(ctx, intent), intents.Wanted(body.objective, deadline=body.deadline))
    )


@section("POST /intents/{intent}/end", End, if_match=IfMatch.OPTIONAL)
async def end(ctx: HttpContext, intent: str, body: EndBody) -> intents.Intent:
    """Say how the work ended, or that it is blocked.

    A system that sees a ticket closed or a pull request merged sends `already_satisfied`, with the source
    `external_event`.
    """
    left = intents.Remainder(body.blocker, body.tried, body.needs, body.owner)
    authority = None if body.run is None else await ctx(GetRun(intent, body.run))
    change = body.change(ctx, intent)
    return await ctx(
        End(change, intents.StopKind(body.how), None if left == intents.Remainder() else left, authority)
    )
