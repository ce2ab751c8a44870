"""Stopping many intents at once, and holding an effect or a kind of worker."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.history import Source
from rescind_fence.model.intents import Revocation, WhichPause
from rescind_fence.requests import EVERYONE, STEERERS, Http, Priority, Reads, Request
from rescind_fence.wire import Page

# Every intent is a member of the group with this name.
TENANT = ""


class Kind(StrEnum):
    TENANT = "tenant"
    GROUP = "group"
    EFFECT = "effect"
    LABEL = "label"


class Selector(Struct, frozen=True):
    """What a fence above the intent applies to."""

    kind: Kind
    name: str = ""

    @property
    def has_members(self) -> bool:
        return self.kind in (Kind.TENANT, Kind.GROUP)

    @property
    def key(self) -> str:
        """A group's is its name. The others start with a character that no name may contain."""
        return self.name if self.has_members else f"\1{self.kind}\1{self.name}"

    def check(self, *, with_members: bool = False) -> None:
        if with_members and not self.has_members:
            raise Invalid(f"{self} can be held and released, and has no intents of its own")
        if self.kind is not Kind.TENANT:
            limits.name(self.kind, self.name)
        elif self.name:
            raise Invalid("the tenant is the token's own, and is not named")

    def __str__(self) -> str:
        return "the whole tenant" if self.kind is Kind.TENANT else f"the {self.kind} {self.name!r}"


class Action(StrEnum):
    CANCEL = "cancel"
    PAUSE = "pause"
    RESUME = "resume"


class GroupFence(Struct, frozen=True):
    """The cancel and pause state of a group or the tenant, or the hold on an effect or a label."""

    selector: Selector
    # Rises with every change and never falls, so that the newest copy wins. In the answer to a cancel,
    # 0 says that the store is being checked for lost data, and will make it before it admits anything.
    generation: int = 0
    # The latest cancel and pause. They fence every member at once, before any is visited.
    cancel: Revocation | None = None
    pause: Revocation | None = None
    paused: bool = False
    # In the answer to a change: it is in force, but the journal in NATS could not record it.
    unjournalled: bool = False

    def stops_after(self, generation: int) -> list[Revocation]:
        """The cancel and the pause that are newer than a generation, oldest first."""
        stops = (stop for stop in (self.cancel, self.pause) if stop and stop.generation > generation)
        return sorted(stops, key=lambda stop: stop.generation)

    @property
    def last_stop(self) -> Revocation | None:
        """The more recent of the cancel and the pause, or None if there has been neither."""
        return next(reversed(self.stops_after(0)), None)


def latest_stop(*fences: GroupFence | None) -> Revocation | None:
    """The most recent cancel or pause of any of these, or the first of several that were made at once."""
    stops = (fence.last_stop for fence in fences if fence and fence.last_stop)
    return max(stops, key=lambda stop: stop.at, default=None)


class GroupEvent(Struct, frozen=True):
    action: str
    generation: int
    actor: str
    source: str
    reason: str
    at: datetime
    trace_id: str


class GroupNotice(Struct, frozen=True):
    """Broadcast to a tenant's workers once a stop is in force in every partition."""

    format: int
    stop: Revocation
    traceparent: str = ""


class ChangeGroup(Request[GroupFence], frozen=True):
    method = "group.change"
    changes = True
    roles = STEERERS
    priority = Priority.STOP

    selector: Selector
    action: Action
    reason: str = ""
    source: Source | None = None
    which: WhichPause | None = None

    def check(self) -> None:
        self.selector.check(with_members=self.action is Action.CANCEL)
        super().check()
        if self.action is Action.RESUME:
            (self.which or WhichPause()).check()


class GroupStatus(Struct, frozen=True):
    """A group's fence, its number of intents, and how far its latest stop has been followed up."""

    fence: GroupFence
    intents: int
    # How many of them the reconciler has brought the latest stop to. All are fenced either way.
    reached: int
    # The latest changes, oldest first.
    history: list[GroupEvent]
    # For a group: the fence of the whole tenant, whose stops and pause cover the group's members too.
    tenant: GroupFence | None = None


class GetGroup(Request[GroupStatus], frozen=True):
    method = "group.get"
    roles = EVERYONE

    selector: Selector

    def check(self) -> None:
        self.selector.check()


class ListPaused(Request[Page[GroupFence]], frozen=True):
    """What is held or paused above the intent: effects, labels, groups and the tenant."""

    method = "group.paused"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /holds", "holds", "groups")

    cursor: str | None = None


class GroupEntry(Struct, frozen=True):
    """A group in a listing: its number of intents, and its own latest cancel and pause."""

    name: str
    intents: int
    fence: GroupFence


class ListGroups(Request[Page[GroupEntry]], frozen=True):
    """List the groups that have intents, by name.

    A name must start with `prefix`, and have each word of `text`, in any case. With `text`, a page may be
    empty and still have a cursor.
    """

    method = "group.list"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /groups", "list_groups", "groups")

    prefix: str | None = None
    text: str | None = None
    limit: int = 50
    cursor: str | None = None

    def check(self) -> None:
        super().check()
        limits.count("characters in the search", len(self.text or ""), limits.NAME_LENGTH)
        if self.prefix:
            limits.name("the prefix", self.prefix)


class NameCheck(Struct, frozen=True):
    """Whether a name is in use, and if it is not, up to three like it that are."""

    in_use: bool
    similar: list[str]
    # What to tell a person. Empty if it is in use.
    warning: str


class CheckName(Request[NameCheck], frozen=True):
    """Check the spelling of one group, effect or label.

    A group is in use if it has an intent; an effect, if one of the latest operations has it; and a label, if
    a worker that has it opened a run in the last day.
    """

    method = "group.check_name"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /name-check", "check_name", "groups")

    group: str | None = None
    effect: str | None = None
    label: str | None = None

    @property
    def selector(self) -> Selector:
        names = {Kind.GROUP: self.group, Kind.EFFECT: self.effect, Kind.LABEL: self.label}
        given = [Selector(kind, name) for kind, name in names.items() if name is not None]
        if len(given) != 1:
            raise Invalid("name one group, effect or label")
        return given[0]

    def check(self) -> None:
        self.selector.check()
