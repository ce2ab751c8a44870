"""The requests that read intents."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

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


class NeedKind(StrEnum):
    """Why an intent needs a person."""

    # The operation still stands. Ask for its undo again, or undo it by hand and resolve it as compensated.
    FAILED_UNDO = "failed_undo"
    # An operation waits to be resolved.
    DOUBT = "doubt"
    APPROVAL = "approval"
    QUESTION = "question"
    PROPOSAL = "proposal"
    # By a report or by policy.
    BLOCKED = "blocked"


class Need(Struct, frozen=True):
    """One thing that waits for a person."""

    kind: NeedKind
    # In brief: the effect and its target, the question, the proposal, or what would lift the block.
    about: str
    since: datetime | None
    # The id of the approval, question or proposal.
    request: str | None = None
    # The operation's key.
    key: str | None = None


class ListedIntent(Intent, frozen=True, kw_only=True):
    """An intent in a listing. It equals the same intent as `get` gives it."""

    # With `needs_person`: most serious first, and at most 10 each of failed undos, doubts and requests.
    needs_person: tuple[Need, ...] | None = None

    def __eq__(self, other: object) -> bool:
        fields = Intent.__struct_fields__
        return isinstance(other, Intent) and all(getattr(self, f) == getattr(other, f) for f in fields)

    def __ne__(self, other: object) -> bool:
        return not self == other


class ListIntents(Request[Page[ListedIntent]], frozen=True):
    """List intents, newest first.

    Each word of `text` must be in the id, the objective or a group's name. `needs_person` gives, by id, those
    that are blocked or have an open request, an operation in doubt or a failed undo. Each says what it
    needs, and `need` selects one kind. With any filter, a page may be empty and still have a cursor.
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
    needs_person: bool = False
    need: NeedKind | None = None

    def check(self) -> None:
        limits.count("characters in the search", len(self.text or ""), limits.NAME_LENGTH)
        if self.group is not None:
            limits.name("group", self.group)
        super().check()
