"""Events, in the order in which the store applied them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import EVERYONE, Reads, Request
from rescind_fence.wire import Page


class Source(StrEnum):
    USER = "user"
    REVIEWER = "reviewer"
    PROPOSAL = "accepted_proposal"
    POLICY = "policy"
    EXTERNAL_EVENT = "external_event"
    SYSTEM = "system"
    WORKER = "worker"


class EventKind(StrEnum):
    CREATED = "created"
    SUPERSEDED = "superseded"
    AMENDED = "amended"
    CANCEL_REQUESTED = "cancel_requested"
    REOPENED = "reopened"
    PAUSED = "paused"
    DEFERRED = "deferred"
    RESUMED = "resumed"
    COMPLETED = "completed"

    CONDITIONALLY_COMPLETE = "conditionally_complete"
    ALREADY_SATISFIED = "already_satisfied"
    UNACHIEVABLE = "unachievable"
    BLOCKED = "blocked"
    TAKEN_UP = "taken_up"
    ASKED = "asked"
    DECIDED = "decided"
    DECIDED_LATE = "decided_late"
    LAPSED = "lapsed"
    ARTIFACT_KEPT = "artifact_kept"
    NOTED = "noted"
    UNDO_REQUESTED = "undo_requested"
    UNDO_FAILED = "undo_failed"
    UNDONE = "undone"
    SUBMITTED = "submitted"
    ADOPTED = "adopted"
    TASKS_DROPPED = "tasks_dropped"
    TASKS_RESTARTED = "tasks_restarted"
    TASK_BLOCKED = "task_blocked"
    CHECKPOINTED = "checkpointed"
    CLEANUP_REGISTERED = "cleanup_registered"
    CLEANUP_ENDED = "cleanup_ended"
    BUDGET_SET = "budget_set"
    SPENT = "spent"

    RUN_OPENED = "run_opened"
    RUN_REFUSED = "run_refused"
    RUN_LEARNED = "run_learned"
    RUN_BLOCKED = "run_blocked"
    RUN_ENDED = "run_ended"
    UNFENCED = "unfenced"

    ADMITTED = "admitted"
    REFUSED = "refused"
    REPLAYED = "replayed"
    ACKNOWLEDGED = "acknowledged"
    REPORTED = "reported"
    EXAMINED = "examined"
    HANDED_OVER = "handed_over"
    RESOLVED = "resolved"

    RECONCILIATION_STARTED = "reconciliation_started"
    RECONCILIATION_FINISHED = "reconciliation_finished"
    RECEIPT_CORRECTED = "receipt_corrected"
    RECOVERED = "recovered"


class Event(Struct, frozen=True):
    # One of `EventKind`; typed as text so that a reader survives kinds added after it was written.
    kind: str
    intent: str
    # Counts from 1 within the intent, with no gap but before `recovered`. Order by this, never by `at`.
    sequence: int
    at: datetime
    # Equal, unless the event made a version. For a run or an operation, the version it worked under.
    old_version: int
    new_version: int
    epoch: int
    scope: str
    actor: str
    source: str
    reason: str
    trace_id: str
    details: dict[str, Any]


class Notice(Struct, frozen=True):
    """An event as it is broadcast. It may be lost, repeated or late."""

    format: int
    event: Event
    traceparent: str = ""


class ReadHistory(Request[Page[Event]], frozen=True):
    method = "history.read"
    roles = EVERYONE
    reads = Reads.VALUE

    intent: str
    after: int = 0
    limit: int = limits.PAGE_ITEMS

    def check(self) -> None:
        limits.name("intent id", self.intent)
        limits.between("after", self.after, 0, 2**48)
        limits.between("limit", self.limit, 1, limits.PAGE_ITEMS)
