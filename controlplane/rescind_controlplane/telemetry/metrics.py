"""Turns readings into OpenTelemetry metrics. Until `start` is called, they are dropped."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from opentelemetry.metrics import Meter
from opentelemetry.util.types import Attributes

from rescind_fence import measures
from rescind_fence.actions import recovery
from rescind_fence.errors import Unavailable
from rescind_fence.model.recovery import why_closed
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Announcement, Store
from rescind_fence.transactions import Txn
from rescind_reconciler import backlog

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)
_SAMPLE_SECONDS = 2
_MOST_PENDING = 64

_instruments: dict[measures.Measure, Callable[[float, Attributes], None]] = {}
_pending: list[measures.Reading] = []
# Set by a request that needs to know what its own transactions announced.
announced: ContextVar[list[Announcement] | None] = ContextVar("announced", default=None)


def start(meter: Meter) -> None:
    for measure in measures.ALL:
        about = measure.name, measure.unit, measure.description
        if measure.kind == "histogram":
            histogram = meter.create_histogram(*about, explicit_bucket_boundaries_advisory=_BUCKETS)
            _instruments[measure] = histogram.record
        elif measure.kind == "counter":
            _instruments[measure] = meter.create_counter(*about).add
        else:
            _instruments[measure] = meter.create_gauge(*about).set
    # A series that appears at 1 shows no increase, so an alert would miss the first time.
    record(*(m.of(0) for m in measures.ALL if m.kind == "counter" and not m.label))
    record(*(measures.ERRORS.of(0, code) for code in ("internal", "unavailable", "overloaded")))
    record(*(measures.WEBHOOKS.of(0, result) for result in ("delivered", "failed", "dropped")))


def started() -> bool:
    return bool(_instruments)


def record(*readings: measures.Reading) -> None:
    if _instruments:
        _pending.extend(readings)
        if len(_pending) >= _MOST_PENDING:
            flush()


def flush() -> None:
    """Hand the readings to OpenTelemetry, which takes far less time over each when they come together."""
    readings, _pending[:] = _pending[:], []
    totals = defaultdict[tuple[measures.Measure, str], float](int)
    for reading in readings:
        if reading.measure.kind == "counter":
            totals[reading.measure, reading.label] += reading.value
        else:
            _hand_over(reading.measure, reading.value, reading.label)
    for (measure, label), value in totals.items():
        _hand_over(measure, value, label)


def _hand_over(measure: measures.Measure, value: float, label: str) -> None:
    _instruments[measure](value, {measure.label: str(label)} if measure.label else None)


def error(code: str, *, overloaded: bool = False) -> None:
    """Count an error. A transport calls this as it answers, so that each failed request counts once."""
    record(measures.ERRORS.of(1, "overloaded" if overloaded else code))


async def on_commit(txn: Txn, announcements: Sequence[Announcement]) -> None:
    record(*txn.readings)
    if (kept := announced.get()) is not None:
        kept += announcements


async def sample_backlog(store: Store) -> None:
    queue_as(Priority.BACKGROUND, "")
    lag = backlog.JournalLag(store)
    while True:
        try:
            record(*await _gauges(store, lag))
        except Unavailable:
            # Otherwise an idle replica would raise no alert when Redis is lost.
            error(Unavailable.code)
        flush()
        await asyncio.sleep(_SAMPLE_SECONDS)


async def _gauges(store: Store, lag: backlog.JournalLag) -> list[measures.Reading]:
    backlogs, partitions = await backlog.by_queue(store), await recovery.status(store)
    backlogs["journal"] = await lag.look()
    readings = [measures.CLOSED.of(sum(bool(why_closed(p)) for p in partitions))]
    for queue, (waiting, age) in backlogs.items():
        readings += measures.BACKLOG.of(waiting, queue), measures.BACKLOG_AGE.of(age, queue)
    return readings
