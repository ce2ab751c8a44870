"""The history of an intent: its events, in the order in which the store applied them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import EVERYONE, Reads, Request
from rescind_fence.wire import Page


class Source(StrEnum):
    """On whose behalf a change was made. The actor is who made it."""

    USER = "user"
    REVIEWER = "reviewer"
    PROPOSAL = "accepted_proposal"
    POLICY = "policy"
    EXTERNAL_EVENT = "external_event"
    SYSTEM = "system"
    WORKER = "worker"


class EventKind(StrEnum):
    """What an event in the history records."""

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
    # A run began to work under a new version.
    TAKEN_UP = "taken_up"
    # This and the next three are about an approval, a question or a proposal.
    ASKED = "asked"
    DECIDED = "decided"
    DECIDED_LATE = "decided_late"
    LAPSED = "lapsed"
    ARTIFACT_KEPT = "artifact_kept"
    # A constraint, a resource's state, a decision, a plan or a wait was recorded.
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
    # A run reported that it had heard of a revocation.
    RUN_LEARNED = "run_learned"
    RUN_BLOCKED = "run_blocked"
    RUN_ENDED = "run_ended"
    # A run declared an ability that does not pass the gate.
    UNFENCED = "unfenced"

    ADMITTED = "admitted"
    REFUSED = "refused"
    # The gate answered with an operation's recorded result.
    REPLAYED = "replayed"
    # Newer work said that it knew of an operation that committed late.
    ACKNOWLEDGED = "acknowledged"
    REPORTED = "reported"
    # The reconciler found something out about an operation.
    EXAMINED = "examined"
    # An operation was left for a person to settle.
    HANDED_OVER = "handed_over"
    RESOLVED = "resolved"

    RECONCILIATION_STARTED = "reconciliation_started"
    RECONCILIATION_FINISHED = "reconciliation_finished"
    RECEIPT_CORRECTED = "receipt_corrected"
    # The store lost data. The epoch and the sequence jump here.
    RECOVERED = "recovered"
    # An admin erased the intent's content.
    ERASED = "erased"


class Event(Struct, frozen=True):
    """One entry in an intent's history. It is written with the change itself, and never rewritten."""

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
        super().check()
        limits.between("after", self.after, 0, 2**48)
