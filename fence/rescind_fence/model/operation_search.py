"""The search of operations across a tenant's intents."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.operations import FoundOperation, State
from rescind_fence.requests import EVERYONE, Http, Priority, Reads, Request
from rescind_fence.wire import Page

VALUE_LENGTH = 1000


class ArgumentMatch(Struct, frozen=True):
    """An argument that has the value that was searched for."""

    # Such as `order` or `lines[0].sku`.
    path: str
    value: Any


class SearchResult(FoundOperation, frozen=True, kw_only=True):
    """An operation that a search found. A search by value adds the first few arguments that matched."""

    matches: tuple[ArgumentMatch, ...] = ()


class Unsearched(Struct, frozen=True):
    """What a search could not look into. It is true if there is any, and then there may be more matches."""

    # Intents of the tenant have been archived, so their operations have left the store.
    archived: bool = False
    # Operations whose arguments were erased.
    erased: int = 0
    # Operations whose arguments this token may not read.
    forbidden: int = 0
    # Operations that did not match, but had a part that was too large to store, or was not JSON.
    abridged: int = 0

    def __bool__(self) -> bool:
        return bool(self.archived or self.erased or self.forbidden or self.abridged)

    def __add__(self, other: "Unsearched") -> "Unsearched":
        return Unsearched(
            self.archived or other.archived,
            self.erased + other.erased,
            self.forbidden + other.forbidden,
            self.abridged + other.abridged,
        )


class SearchPage(Page[SearchResult], frozen=True):
    """One part of a search. Its counts are of this part. The search is over when `cursor` is None."""

    # How many operations were looked through. None from a replica that cannot search by group or value.
    searched: int | None = None
    unsearched: Unsearched = Unsearched()
    # With `group`: how many intents are in it.
    members: int | None = None

    def __add__(self, later: "SearchPage") -> "SearchPage":
        """This part and the next, as one."""
        return SearchPage(
            self.items + later.items,
            later.cursor,
            tuple(dict.fromkeys(self.damaged + later.damaged)),
            (self.searched or 0) + (later.searched or 0),
            self.unsearched + later.unsearched,
            later.members,
        )


class SearchOperations(Request[SearchPage], frozen=True):
    """Operations of any intent, newest first.

    `value` finds those with an argument that equals it, at any depth, and `argument` says which argument.
    A filtered page may be empty and still have a cursor, so follow that before you conclude that nothing
    matches. Each page's `unsearched` says what it could not look into.
    """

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
    group: str | None = None
    value: str | None = None
    argument: str | None = None

    def check(self) -> None:
        if self.effect is not None:
            limits.name("effect name", self.effect)
        if self.group is not None:
            limits.name("group", self.group)
        if self.value is not None:
            limits.count("characters in the value", len(self.value), VALUE_LENGTH)
            if not self.value.strip():
                raise Invalid("the value to search for is empty")
        if self.argument is not None:
            limits.name("the argument's name", self.argument)
            limits.name("the argument's name", self.argument.strip())
            if self.value is None:
                raise Invalid(f"give the value that the argument {self.argument!r} should have")
        limits.moment("since", self.since)
        limits.moment("until", self.until)
        super().check()
