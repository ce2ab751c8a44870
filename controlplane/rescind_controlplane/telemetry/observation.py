"""The span and the readings of one request."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode

from rescind_controlplane.telemetry import metrics
from rescind_fence import measures, tracing
from rescind_fence.endings.model import End
from rescind_fence.errors import RescindError
from rescind_fence.groups.model import Action, ChangeGroup
from rescind_fence.intents.model import Defer, Pause, Supersede
from rescind_fence.intents.patches import Amend
from rescind_fence.operations.questions import OfferEffects
from rescind_fence.receipts.model import Cancel
from rescind_fence.runs.model import Heartbeat, TellRuns
from rescind_fence.tasks.model import Reserve
from rescind_fence.tokens.model import Hello, Principal
from rescind_fence.wire import Request

_FENCES = (Cancel, Supersede, Amend, Pause, Defer, End, ChangeGroup)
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
    with tracing.span(method, parent, SpanKind.SERVER, **who) if traced else tracing.NO_SPAN as span:
        try:
            yield tracing.current() or parent
        except RescindError as error:
            span.set_status(StatusCode.ERROR, error.code)
            metrics.record(measures.ERRORS.of(1, error.code))
            raise
        finally:
            metrics.record(measures.REQUESTS.of(seconds := time.perf_counter() - started, method))
    if isinstance(request, _FENCES) and getattr(request, "action", None) is not Action.RESUME:
        metrics.record(measures.FENCE.of(seconds, method))
