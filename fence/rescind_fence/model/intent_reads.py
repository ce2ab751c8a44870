"""The requests that read intents."""

from rescind_fence import limits
from rescind_fence.model.intents import Intent, Status
from rescind_fence.requests import EVERYONE, Http, Reads, Request
from rescind_fence.wire import Page


class GetIntent(Request[Intent], frozen=True):
    """The latest version, or an earlier one. The ETag is its number."""

    method = "intent.get"
    roles = EVERYONE
    reads = Reads.VALUE
    http = Http("GET /intents/{intent}", "get", "intents")

    intent: str
    version: int | None = None


class ListIntents(Request[Page[Intent]], frozen=True):
    """List intents, newest first.

    Each word of `text` must be in the id, the objective or a group's name. `needs_person` gives those that
    are blocked, by id. With any filter, a page may be empty and still have a cursor.
    """

    method = "intent.list"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /intents", "list", "intents")

    status: Status | None = None
    group: str | None = None
    limit: int = 50
    cursor: str | None = None
    # Words that must each be in the id, the objective or a group's name, in any case.
    text: str | None = None
    # Blocked, by a report or by policy.
    needs_person: bool = False

    def check(self) -> None:
        limits.count("characters in the search", len(self.text or ""), limits.NAME_LENGTH)
        if self.group is not None:
            limits.name("group", self.group)
        super().check()
