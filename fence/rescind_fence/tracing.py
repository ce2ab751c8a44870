"""Spans, and the W3C `traceparent` that joins them across processes. Nearly free until a provider is set.

No span records an exception or its text, which may hold an effect's arguments.
"""

import re
from contextlib import AbstractContextManager, nullcontext

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags

_TRACEPARENT = re.compile("00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
_tracer = trace.get_tracer("rescind")

NO_SPAN: AbstractContextManager[Span] = nullcontext(trace.INVALID_SPAN)


def enabled() -> bool:
    return type(trace.get_tracer_provider()) is not trace.ProxyTracerProvider


def current() -> str:
    """Empty outside any trace."""
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else ""


def trace_id(traceparent: str) -> str:
    """Empty if it is malformed."""
    return found[1] if (found := _TRACEPARENT.fullmatch(traceparent)) else ""


def span(
    name: str, parent: str | None = None, kind: SpanKind = SpanKind.INTERNAL, **attributes: str | int
) -> AbstractContextManager[Span]:
    """Under `parent`, or else the current span. An empty or malformed one starts a new trace."""
    if not enabled():
        return NO_SPAN
    return _tracer.start_as_current_span(
        name,
        None if parent is None else trace.set_span_in_context(_remote(parent)),
        kind,
        {f"rescind.{name}": value for name, value in attributes.items()},
        record_exception=False,
        set_status_on_exception=False,
    )


def continuing(
    name: str, parent: str, kind: SpanKind = SpanKind.INTERNAL, **attributes: str | int
) -> AbstractContextManager[Span]:
    """For what is worth a span as part of another's trace, and not on its own."""
    return span(name, parent, kind, **attributes) if parent else NO_SPAN


def _remote(traceparent: str) -> Span:
    if (found := _TRACEPARENT.fullmatch(traceparent)) is None:
        return trace.INVALID_SPAN
    whole, part, flags = (int(digits, 16) for digits in found.groups())
    return NonRecordingSpan(SpanContext(whole, part, is_remote=True, trace_flags=TraceFlags(flags)))
