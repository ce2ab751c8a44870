"""The reads, guards and writes that `txn.lua` runs, as plain data that rules can build.

Each is sent as an array that starts with its tag, which names a function in the script. The journal stores
writes in that form, so a write's tag never changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct


class Step(Struct, array_like=True, tag=str.lower, gc=False):
    key: str


class Span(NamedTuple):
    """A lexical range of a sorted set, with its bounds written as ZRANGEBYLEX takes them."""

    low: str
    high: str


class Read(Step):
    """Looks at one key. A missing value reads as False."""


class Get(Read):
    """A field of a hash or, with no field, a string."""

    field: str | None = None


class GetEach(Read):
    """One field of several hashes, of which `key` is the first. It stops before it would pass `bytes`."""

    tables: Sequence[str]
    field: str
    bytes: int


class Values(Read):
    """Several fields of a hash."""

    fields: Sequence[str]


class Lifetime(Read):
    """Milliseconds until a key expires; negative when it is gone."""


class Length(Read):
    """Of a list."""


class Fields(Read):
    """How many a hash has."""


class Count(Read):
    span: Span


class Members(Read):
    """The first `limit` members of several spans, taken in turn."""

    spans: Sequence[Span]
    limit: int


class Join(Members):
    """Like `Members`, each paired with the field of `table` that is `prefix` plus its last part."""

    table: str
    prefix: str = ""


class Slice(Read):
    """Items of a list, by position."""

    start: int
    limit: int


class Unexpired(Read):
    """Members whose score is a time still to come, latest first."""

    limit: int


class CountUnexpired(Read):
    """How many members `Unexpired` has to choose from."""


class Due(Read):
    """Members and scores whose time has come, where a score is `rank * band + time`: `limit` of each rank."""

    band: int
    limit: int
    newest_first: bool = False


class Overdue(Read):
    """How many members `Due` has to choose from, and for how many milliseconds the oldest has been due."""

    band: int


class Queued(Read):
    """Like `Overdue`, for a stream."""


class Entries(Read):
    """The oldest entries of a stream from an id on, as (id, values)."""

    limit: int
    start: str = "-"


class Added(Read):
    """How many entries a stream has ever had, and the id of the last. Empty if that cannot be told."""


class Ranked(Read):
    """Members of a sorted set, by rank."""

    start: int
    limit: int


class Logged(Read):
    """A log's transactions past a position, as (position, packed writes). It stops once past `bytes`."""

    after: int
    limit: int
    bytes: int


class Pointers(Read):
    """Of a feed: the index of its first item, the index after its last, and items from an index on."""

    start: int
    limit: int


class Score(Read):
    member: str


class Primary(Read):
    """The primary's replication id and identity, as in `Replication`."""


class Stamped(Read):
    """The time of the last `Stamp`, and whether it came by that command rather than from a snapshot."""


class Guard(Step):
    """Must hold for the transaction to apply."""


class Equals(Guard):
    """The value that `Get` would read is this one; None stands for missing."""

    field: str | None
    value: str | None


class AtMost(Guard):
    """A field holds an integer no greater than this; a missing one counts as zero."""

    field: str
    value: int


class Within(Guard):
    """A field's integer plus `more` is no greater than the one in the field `bound`, if that exists."""

    field: str
    more: int
    bound: str


class Before(Guard):
    """A field holds a time still to come, or is missing."""

    field: str


class Empty(Guard):
    """A span has no members, apart from those excepted."""

    span: Span
    excepted: Sequence[str] = ()


class Scored(Guard):
    member: str
    score: int


class Sized(Guard):
    """A list has exactly so many items."""

    length: int


class Write(Step):
    """Applied in order once every guard has held."""


class Put(Write):
    field: str
    value: str


class Increment(Write):
    field: str
    by: int


class Drop(Write):
    field: str


class Keep(Write):
    """Set a string that expires after so many milliseconds."""

    value: str
    lifetime: int


class Add(Write):
    member: str
    score: int = 0


class BringForward(Write, tag="hasten"):
    """Lower a member's score, if it is there and higher."""

    member: str
    score: int


class MakeDue(Write, tag="stir"):
    """Like `BringForward`, to `floor` plus the present time. It wakes nobody: the next poll finds it."""

    member: str
    floor: int


class Lower(Write):
    """Add a member, or lower its score if it is there and higher."""

    member: str
    score: int


class Retime(Write):
    """Score a member with the earliest time in another sorted set, or remove it if that is empty."""

    member: str
    table: str
    band: int
    # The score is `floor` plus that time, or plus `no_sooner` if that is later.
    floor: int = 0
    no_sooner: int = 0


class Remove(Write):
    member: str


class Clear(Write):
    """Remove the members of a span."""

    span: Span


class Prune(Write):
    """Remove the members that `Unexpired` would not return."""


class Append(Write):
    """Add a record to a list and, with an outbox, queue it there under a topic with its position."""

    record: str
    outbox: str | None = None
    topic: str | None = None
    # The hash whose field `skipped` is added to that position.
    table: str | None = None


class Announce(Write):
    """Queue a record in an outbox under a topic, with no list to have a position in."""

    topic: str
    record: str


class Acknowledge(Write):
    """Remove an entry from a stream."""

    entry: str


class Trim(Write):
    """Remove a log's transactions up to a position."""

    through: int


class Stamp(Write):
    """Set a string to the time, in place. Redis encodes one that it loads from a snapshot in another way."""


class Delete(Write):
    """Remove the whole key."""


class Move(Write):
    """Give the whole key, if it exists, the name `table`."""

    table: str
