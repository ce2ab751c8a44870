"""Records the trace span and the metrics of one request."""

import time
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

_MAY_FENCE = frozenset({Cancel, Supersede, Amend, Pause, Defer, End, ChangeGroup})
# These fence, or do not, by what was asked for.
_DECISIONS = frozenset({DecideProposal, DecideApproval})
# A process sends these for as long as it lives, from whichever span it happened to connect in.
_ROUTINE = (Hello, Heartbeat, OfferEffects, Reserve, TellRuns)


class Observation:
    """Gives the traceparent for what follows from the request: its span's, or else its caller's."""

    __slots__ = ("_announced", "_parent", "_principal", "_request", "_span", "_started", "_tracing")

    def __init__(self, principal: Principal, request: Request[Any], parent: str) -> None:
        self._principal, self._request = principal, request
        self._parent = parent if parent and tracing.trace_id(parent) else ""
        self._tracing = tracing.NO_SPAN

    def __enter__(self) -> str:
        request, parent, principal = self._request, self._parent, self._principal
        self._started = time.perf_counter()
        self._announced: list[Announcement] | None = [] if type(request) in _DECISIONS else None
        metrics.announced.set(self._announced)
        if not tracing.enabled():
            return parent
        # A read has a span as part of its caller's trace, and never starts one.
        if (parent or request.changes) and not isinstance(request, _ROUTINE):
            who = {"tenant": principal.tenant, "actor": principal.actor}
            self._tracing = tracing.span(request.method, parent, SpanKind.SERVER, **who)
            self._span = self._tracing.__enter__()
        return tracing.current() or parent

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        seconds, request = time.perf_counter() - self._started, self._request
        metrics.record(measures.REQUESTS.of(seconds, request.method))
        if self._tracing is not tracing.NO_SPAN:
            if isinstance(error, RescindError):
                self._span.set_status(StatusCode.ERROR, error.code)
            self._tracing.__exit__(kind, error, traceback)
        stopped = self._announced and any(_stop_by(self._principal, it) for it in self._announced)
        if error is None and (stopped or (type(request) in _MAY_FENCE and _fences(request))):
            metrics.record(measures.FENCE.of(seconds, request.method))


def _fences(request: Request[Any]) -> bool:
    return not isinstance(request, ChangeGroup) or request.action is not Action.RESUME


def _stop_by(principal: Principal, announcement: Announcement) -> bool:
    """Not a group's stop or a deadline, which the request merely took in on its way."""
    stop = Revocation.of(history.announced(*announcement)[1]) if announcement.position else None
    return stop is not None and stop.group is None and stop.actor == principal.actor
