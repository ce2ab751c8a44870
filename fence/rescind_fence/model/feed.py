"""A tenant's feed: the events of all its intents, and the changes to its groups and holds, in one stream."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.groups import GroupEvent, Selector
from rescind_fence.model.history import Event, EventKind
from rescind_fence.requests import EVERYONE, Priority, Reads, Request

# In place of a cursor: start with the next event, or with the oldest that the feed still has.
NOW, OLDEST = "now", "oldest"


class GroupEventKind(StrEnum):
    """A change to a group or the whole tenant. A hold is a pause, and its release is a resume."""

    CANCEL = "group_cancel"
    PAUSE = "group_pause"
    RESUME = "group_resume"


KINDS = frozenset({*EventKind, *GroupEventKind})


class FeedEntry(Struct, frozen=True):
    """One event in a tenant's feed. It has `event` or `change`, unless it says why that is `missing`."""

    # Unique in the tenant, and the same each time the entry is read.
    id: str
    # One of `EventKind` or `GroupEventKind`.
    kind: str
    intent: str | None = None
    event: Event | None = None
    # For a change to a group, the tenant or a hold.
    selector: Selector | None = None
    change: GroupEvent | None = None
    # "archived" or "damaged", if the event can no longer be read.
    missing: str | None = None
    # Resumes just after this entry.
    cursor: str = ""

    @property
    def at(self) -> datetime | None:
        """When it happened, or None if the event is missing."""
        return found.at if (found := self.event or self.change) else None


class FeedPage(Struct, frozen=True):
    """Entries of a tenant's feed, and where to go on."""

    items: list[FeedEntry]
    # Past these entries, and past any that were left out for their kind.
    cursor: str
    # Whether to read again at once. It can be true of an empty page.
    more: bool


class ReadFeed(Request[FeedPage], frozen=True):
    method = "feed.read"
    roles = EVERYONE
    reads = Reads.PAGE
    priority = Priority.BACKGROUND

    cursor: str = NOW
    # Every kind, if there are none.
    kinds: tuple[str, ...] = ()
    limit: int = 100
    # From a follower, which asks again soon. It may be told what another has just been: that nothing is new.
    polling: bool = False

    def check(self) -> None:
        super().check()
        if not isinstance(self.cursor, str):
            raise Invalid(f"cursor must be text, such as {NOW!r} or {OLDEST!r}, not {self.cursor!r}")
        limits.text("the cursor", self.cursor, 32 * limits.KIB)
        limits.names("kind", self.kinds, len(KINDS))
        if unknown := [kind for kind in self.kinds if kind not in KINDS]:
            raise Invalid(f"no event has the kind {unknown[0]!r}; the kinds are {', '.join(sorted(KINDS))}")
