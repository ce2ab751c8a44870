"""What the SDK does for a run that is stopped, done here for an agent that has HTTP alone."""

import contextlib

from rescind_controlplane.transports.http.context import HttpContext
from rescind_fence import scopes, tracing
from rescind_fence.errors import Unavailable
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority, Channel, Learned, RunName, RunNews, TellRuns
from rescind_fence.records import runs as records
from rescind_fence.records.runs import Run

# How long a run that has been told may take to close, before it counts as blocked.
_WINDOW_SECONDS = 10


async def record_of(ctx: HttpContext, authority: Authority) -> Run:
    stored = await ctx.read(authority.intent, lambda keys: records.run(keys, authority.run))
    assert stored is not None
    return stored.record


async def note_told(ctx: HttpContext, authority: Authority, refusal: Decision | None, via: Channel) -> None:
    """If the refusal is for a revocation of the run itself, record that the run is being told."""
    cause = refusal.revocation if refusal else None
    if not cause or not scopes.covers(cause.scope, authority.scope) or cause.run == authority.run:
        return
    # The refusal matters more than the record of it, which the next heartbeat can make.
    with contextlib.suppress(Unavailable):
        if not (run := await record_of(ctx, authority)).live or run.knows_revoked:
            return
        name = RunName(authority.intent, authority.run)
        learned = Learned(cause.epoch, via, ctx.backend.store.now())
        with tracing.continuing(
            "fire token", cause.traceparent or "", intent=name.intent, run=name.run, via=via, stop=cause.kind
        ):
            await ctx(TellRuns([RunNews(name, learned, _WINDOW_SECONDS)]))
