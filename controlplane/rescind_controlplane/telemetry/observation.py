"""Records the trace span and the metrics of one request."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode

from rescind_controlplane.telemetry import metrics
from rescind_fence import measures, tracing
from rescind_fence.errors import RescindError
from rescind_fence.model.effect_checks import OfferEffects
from rescind_fence.model.endings import End
from rescind_fence.model.groups import Action, ChangeGroup
from rescind_fence.model.inbox import DecideApproval, DecideProposal
from rescind_fence.model.intents import Defer, Pause, Revocation, Supersede
from rescind_fence.model.patches import Amend
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.runs import Heartbeat, TellRuns
from rescind_fence.model.tasks import Reserve
from rescind_fence.model.tokens import Hello, Principal
from rescind_fence.records import history
from rescind_fence.requests import Request
from rescind_fence.store.store import Announcement

_FENCES = (Cancel, Supersede, Amend, Pause, Defer, End)
# These fence, or do not, by what was asked for.
_DECISIONS = (DecideProposal, DecideApproval)
# A process sends these for as long as it lives, from whichever span it happened to connect in.
_ROUTINE = (Hello, Heartbeat, OfferEffects, Reserve, TellRuns)


@contextmanager
def of(principal: Principal, request: Request[Any], parent: str) -> Iterator[str]:
    """Gives the traceparent for what follows from the request: its span's, or else its caller's."""
    started, method = time.perf_counter(), request.method
    parent = parent if tracing.trace_id(parent) else ""
    # A read has a span as part of its caller's trace, and never starts one.
    traced = (parent or request.changes) and not isinstance(request, _ROUTINE)
    who = {"tenant": principal.tenant, "actor": principal.actor}
    announced: list[Announcement] = []
    metrics.announced.set(announced if isinstance(request, _DECISIONS) else None)
    with tracing.span(method, parent, SpanKind.SERVER, **who) if traced else tracing.NO_SPAN as span:
        try:
            yield tracing.current() or parent
        except RescindError as error:
            span.set_status(StatusCode.ERROR, error.code)
            raise
        finally:
            metrics.record(measures.REQUESTS.of(seconds := time.perf_counter() - started, method))
    if _fences(request) or any(_stop_by(principal, announcement) for announcement in announced):
        metrics.record(measures.FENCE.of(seconds, method))


def _fences(request: Request[Any]) -> bool:
    if isinstance(request, ChangeGroup):
        return request.action is not Action.RESUME
    return isinstance(request, _FENCES)


def _stop_by(principal: Principal, announcement: Announcement) -> bool:
    """Not a group's stop or a deadline, which the request merely took in on its way."""
    stop = Revocation.of(history.announced(*announcement)[1]) if announcement.position else None
    return stop is not None and stop.group is None and stop.actor == principal.actor
