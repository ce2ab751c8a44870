"""The search of operations across a tenant's intents."""

from datetime import datetime

from rescind_fence import limits
from rescind_fence.model.operations import FoundOperation, State
from rescind_fence.requests import EVERYONE, Http, Priority, Reads, Request
from rescind_fence.wire import Page


class SearchOperations(Request[Page[FoundOperation]], frozen=True):
    """Operations of any intent, newest first. A filtered page may be empty and still have a cursor."""

    method = "operation.search"
    roles = EVERYONE
    priority = Priority.BACKGROUND
    reads = Reads.PAGE
    http = Http("GET /operations", "search_operations", "receipts")

    effect: str | None = None
    state: State | None = None
    # Admitted at or after `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None
    limit: int = 100
    cursor: str | None = None
    needs_person: bool = False
    # Only tool calls that failed.
    failed: bool = False

    def check(self) -> None:
        if self.effect is not None:
            limits.name("effect name", self.effect)
        limits.moment("since", self.since)
        limits.moment("until", self.until)
        super().check()
