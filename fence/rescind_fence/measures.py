"""What is measured. A rule attaches readings to its transaction, and they count if that is applied."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from rescind_fence import timestamps


class Measure(Struct, frozen=True, eq=False):
    name: str
    kind: Literal["counter", "histogram", "gauge"]
    unit: str
    description: str
    # Its values come from a fixed set, never from users' text.
    label: str = ""

    def of(self, value: float = 1, label: str = "") -> "Reading":
        return Reading(self, value, label)

    def since(self, start: datetime, now: int, label: str = "") -> "Reading":
        return Reading(self, max(now - timestamps.from_date(start), 0) / 1000, label)


class Reading(Struct, frozen=True, gc=False):
    measure: Measure
    value: float
    label: str


def _time(name: str, description: str, label: str = "") -> Measure:
    return Measure(f"rescind.{name}.duration", "histogram", "s", description, label)


def _count(name: str, description: str, label: str = "") -> Measure:
    return Measure(f"rescind.{name}", "counter", "", description, label)


REQUESTS = _time("request", "Serving one request, from either front.", "method")
ERRORS = _count("request.errors", "Requests that were answered with an error, or turned away.", "code")
FENCE = _time("fence", "From a stop's arrival until it is durable and answered.", "method")
PROPAGATION = _time("propagation", "From a fence until a run learned of it.", "via")
QUEUE_CANCELLATION = _time("queue_cancellation", "From a fence until its dead tasks have been filed away.")
QUIET = _time("quiet", "From a fence until its last run has ended and its last check is over.", "kind")
CLASSIFICATION = _time("classification", "From a fence until an open operation is marked for checking.")
RECONCILIATION = _time("reconciliation", "From a fence until nothing is left to check.", "kind")
ADMITTED = _count("admitted", "Attempts that the gate admitted.")
REFUSED = _count("refused", "Attempts that the gate refused, for any reason.", "reason")
STALE = _count("stale_commits_refused", "Attempts refused because their authority was gone.")
DROPPED = _count("tasks_dropped", "Queued tasks that a fence kept from starting.")
WASTED = Measure(
    "rescind.wasted_compute", "counter", "s", "Time that runs went on after their fence.", "ending"
)
LANDED = _count("landed_after_fence", "Attempts that were open at a fence, and then proved to have landed.")
CORRECTED = _count("receipts_corrected", "Attempts that were thought absent, and were not.")
FAILED = _count("calls_failed", "Tool calls that answered with an error.")
HANDED_OVER = _count("handed_over", "Attempts that were left for a person to settle.")
BLOCKED = _count("runs_blocked", "Runs that outlasted their stop window.")
RESTORED = _count("partitions_restored", "Partitions that had lost data, and were restored from the journal.")
WEBHOOKS = _count("webhook_deliveries", "Webhook attempts, and messages that were dropped.", "result")
CLOSED = Measure("rescind.partitions_closed", "gauge", "", "Partitions that admit nothing.")
BACKLOG = Measure("rescind.backlog", "gauge", "", "The reconciler's jobs that are due.", "queue")
BACKLOG_AGE = Measure("rescind.backlog.age", "gauge", "s", "How long the oldest has been due.", "queue")

ALL = [value for value in list(globals().values()) if isinstance(value, Measure)]
