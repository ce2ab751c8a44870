"""How webhooks and their queues are stored. All of it is in the home partition."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rescind_fence import limits, timestamps
from rescind_fence.model.webhooks import Delivery, Webhook, WebhookEvent, origin
from rescind_fence.transactions import (
    PartitionKeys,
    Query,
    Stored,
    build,
    codec,
    each,
    index,
    one,
    optional,
    queries,
)
from rescind_fence.transactions.jobs import BAND
from rescind_fence.transactions.keys import HOME
from rescind_fence.transactions.steps import (
    Add,
    BringForward,
    Delete,
    Due,
    Equals,
    Get,
    Guard,
    Increment,
    Lower,
    Put,
    Ranked,
    Remove,
    Retime,
    Score,
    Span,
    Write,
)

_home = PartitionKeys(HOME)
# The tenants that have a webhook. Nothing is read for any other.
TENANTS = _home.key("webhook-tenants")
# Holds the id of the replica that turns events into messages.
DISPATCHER = _home.key("lease", "webhooks")
# The queues that have messages, each scored no later than its earliest.
_QUEUES = _home.key("webhook-queues")
ALL = Span("-", "+")

# Types of message that every webhook gets.
TEST, DIGEST, MISSED = "test", "digest", "missed"
REQUESTS = (WebhookEvent.APPROVAL, WebhookEvent.QUESTION, WebhookEvent.PROPOSAL)
# Each reads the feed by itself, so that what needs a person does not wait behind a mass stop's events.
FEED_LANES = ("requests", "problems", "reports")
# A webhook has a queue for each, so that no number of routine receipts delays or crowds out the rest.
EVENT_LANES = ("requests", "problems", "groups", "reports")
LANES = (*EVENT_LANES, TEST)


class Endpoint(Struct, frozen=True):
    id: str
    name: str
    url: str
    format: str
    events: tuple[str, ...]
    created_at: int
    created_by: str
    secret: str
    # Where the replica that took it served the console, for a sender that has not been told.
    console: str = ""
    old_secret: str = ""
    old_secret_until: int = 0

    def secrets(self, now: int) -> list[str]:
        return [self.secret, self.old_secret] if now < self.old_secret_until else [self.secret]

    def shown(self, now: int) -> Webhook:
        until = self.old_secret_until
        return Webhook(
            id=self.id,
            name=self.name,
            origin=origin(self.url),
            format=self.format,
            events=self.events,
            created_at=timestamps.to_date(self.created_at),
            created_by=self.created_by,
            old_secret_until=timestamps.to_date(until) if now < until else None,
        )


class Notice(Struct, frozen=True, omit_defaults=True):
    """What a message is about. It holds none of the intent's content, which is read when it is sent."""

    type: str
    # When it happened, and what tells it from another of that millisecond.
    at: int
    sequence: int = 0
    intent: str = ""
    # A request's id or an operation's key; for a digest, the type that it counts.
    name: str = ""
    # The epoch of a receipt; for a group's, its generation.
    epoch: int = 0
    group: str | None = None
    # The stop of an intent that had observe-only work.
    unfenced: bool = False
    # The stop is not waited for any longer.
    last: bool = False
    # For a digest: how many it stands for, from when, and the first few intents or groups.
    count: int = 0
    since: int = 0
    intents: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    @property
    def event(self) -> str:
        return self.name if self.type == DIGEST else self.type


class Queued(Struct, frozen=True, array_like=True):
    notice: Notice
    failures: int = 0
    failing_since: int = 0


class Burst(Struct, frozen=True, omit_defaults=True):
    """How many messages of one sort have been sent lately, and the digest of those that were not."""

    minute: int = 0
    sent: int = 0
    digest: Notice | None = None
    # When the digest was begun, and when it goes out.
    opened: int = 0
    due: int = 0


class Progress(Struct, frozen=True):
    """How far one lane has read a tenant's feed."""

    cursor: str
    # When it had last read all that there was.
    level_at: int
    # After the cursor was lost: events before this time have been dealt with.
    floor: int = 0
    bursts: dict[str, Burst] = field(default_factory=dict)
    # So that a guard on this record also covers the awaited stops.
    steps: int = 0


class Awaited(Struct, frozen=True, array_like=True):
    """A stop whose receipt has yet to settle."""

    # Empty for a group's stop, whose `epoch` is its generation.
    intent: str
    epoch: int
    at: int
    group: str | None = None
    # The first page of the group's members that has not been passed.
    page: str | None = None
    # The generation of a later stop of the tenant, if the pages were counted under one.
    under: int = 0
    # A page that was passed waits for a person.
    needs_person: bool = False
    # That has been said. From then on, only a page that has settled is passed.
    told: bool = False

    @property
    def member(self) -> str:
        return index.join(self.intent, codec.dump(self))


class AwaitedStops:
    """A tenant's, in one sorted set by when to look again, and in another by intent."""

    def __init__(self, tenant: str) -> None:
        self.by_time = _home.key("webhook-awaited", tenant)
        self.by_intent = _home.key("webhook-awaited-index", tenant)

    def count(self) -> Query[int]:
        return queries.count(self.by_intent, ALL)

    def due(self, limit: int) -> Query[list[Awaited]]:
        parse = codec.parser(Awaited)
        return one(
            Due(self.by_time, BAND, limit), lambda rows: [parse(m.partition("\0")[2]) for m, _ in rows]
        )

    def first(self) -> Query[list[str]]:
        return one(Ranked(self.by_time, 0, 1), list)

    def score(self, member: str) -> Query[int | None]:
        return _score(self.by_time, member)

    def of(self, intents: Iterable[str]) -> Query[list[str]]:
        spans = [index.starting(f"{intent}\0") for intent in intents]
        return queries.members(self.by_intent, spans, limits.LARGEST_NUMBER)

    def add(self, stop: Awaited, due: int) -> list[Write]:
        return [Add(self.by_time, stop.member, due), Add(self.by_intent, stop.member)]

    def remove(self, stop: Awaited) -> list[Write]:
        return [Remove(self.by_time, stop.member), Remove(self.by_intent, stop.member)]

    def hasten(self, member: str, now: int) -> Write:
        return BringForward(self.by_time, member, now)


class Health(Struct, frozen=True):
    disabled: bool
    # From a Retry-After: nothing is sent before this.
    not_before: int
    # Messages that were dropped, and that it has not been told of.
    untold: int


class Queue(NamedTuple):
    tenant: str
    webhook: str
    lane: str

    @property
    def key(self) -> str:
        return _home.key("webhook-queue", *self)

    def add(self, queued: Queued, due: int) -> list[Write]:
        return [Add(self.key, codec.dump(queued), due), Lower(_QUEUES, index.join(*self), due)]

    def retime(self, no_sooner: int = 0) -> Write:
        return Retime(_QUEUES, index.join(*self), self.key, BAND, 0, no_sooner)

    def length(self) -> Query[int]:
        return queries.count(self.key, ALL)

    def score(self, member: str) -> Query[int | None]:
        return _score(self.key, member)

    def due(self, limit: int) -> Query[list[tuple[str, int]]]:
        return one(Due(self.key, BAND, limit), lambda rows: [(text, int(score)) for text, score in rows])


def _score(key: str, member: str) -> Query[int | None]:
    # Redis may write a round number as 1e+12.
    return optional(Score(key, member), lambda text: int(float(text)))


def queue_for(tenant: str, webhook: str, notice: Notice) -> Queue:
    lanes = (
        (notice.type == TEST, TEST),
        (notice.event in REQUESTS, "requests"),
        (notice.group is not None or notice.groups, "groups"),
        (notice.unfenced or notice.event not in (WebhookEvent.SETTLED, MISSED), "problems"),
    )
    return Queue(tenant, webhook, next((lane for fits, lane in lanes if fits), "reports"))


def due_queues(limit: int) -> Query[list[Queue]]:
    """A damaged entry is passed over, so that it holds up no other."""

    def parse(rows: list[tuple[str, int]]) -> list[Queue]:
        entries = (member.split("\0") for member, _ in rows)
        return [Queue(*parts) for parts in entries if len(parts) == len(Queue._fields)]

    return one(Due(_QUEUES, BAND, limit), parse)


def message_id(webhook: str, notice: Notice) -> str:
    return f"msg_{notice.at:012x}{limits.digest(webhook, notice)[:20]}"


# A tenant's webhooks


def of_tenant(tenant: str) -> str:
    """A hash with its endpoints, and with how far its events have been turned into messages."""
    return _home.key("webhooks", tenant)


def progress(tenant: str, lane: str) -> Query[Stored[Progress] | None]:
    return queries.stored(of_tenant(tenant), lane, Progress)


def progress_unchanged(tenant: str, lane: str, seen: Stored[Progress]) -> Guard:
    return Equals(of_tenant(tenant), lane, seen.text)


def save_progress(tenant: str, lane: str, after: Progress) -> Write:
    return Put(of_tenant(tenant), lane, codec.dump(after))


def endpoints(tenant: str) -> Query[Stored[list[Endpoint]] | None]:
    return queries.stored(of_tenant(tenant), "endpoints", list[Endpoint])


def unchanged(tenant: str, seen: Stored[list[Endpoint]] | None) -> Guard:
    return Equals(of_tenant(tenant), "endpoints", seen.text if seen else None)


def save(tenant: str, after: Sequence[Endpoint]) -> list[Write]:
    if not after:
        stops = AwaitedStops(tenant)
        return [*map(Delete, (of_tenant(tenant), stops.by_time, stops.by_intent)), Remove(TENANTS, tenant)]
    return [Put(of_tenant(tenant), "endpoints", codec.dump(after)), Add(TENANTS, tenant)]


def discard(tenant: str, webhook: str) -> list[Write]:
    queues = [Queue(tenant, webhook, lane) for lane in LANES]
    gone = [Delete(_status(tenant, webhook)), *(Delete(queue.key) for queue in queues)]
    return [*gone, *(queue.retime() for queue in queues)]


# How delivery to one webhook is going


def _status(tenant: str, webhook: str) -> str:
    return _home.key("webhook", tenant, webhook)


def _number(tenant: str, webhook: str, name: str) -> Query[int]:
    return one(Get(_status(tenant, webhook), name), int)


def health(tenant: str, webhook: str) -> Query[Health]:
    found = each([_number(tenant, webhook, name) for name in Health.__struct_fields__])
    return found.map(lambda numbers: Health(bool(numbers[0]), numbers[1], numbers[2]))


def still(tenant: str, webhook: str, **values: int) -> list[Guard]:
    """For parts of its `Health` that are not 0, and so are stored."""
    return [Equals(_status(tenant, webhook), name, str(value)) for name, value in values.items()]


def count(tenant: str, webhook: str, **more: int) -> list[Write]:
    return [Increment(_status(tenant, webhook), name, by) for name, by in more.items()]


def note(tenant: str, webhook: str, **values: int | Delivery) -> list[Write]:
    return [
        Put(_status(tenant, webhook), name, codec.dump(v) if isinstance(v, Delivery) else str(int(v)))
        for name, v in values.items()
    ]


def view(tenant: str, endpoint: Endpoint, now: int) -> Query[Webhook]:
    id, counts = endpoint.id, ("delivered", "dropped", "failed_attempts")
    lasts = "last_delivered", "last_failed", "last_test"

    def parse(state: Health, waiting: list[int], numbers: list[int], last: list[Delivery | None]) -> Webhook:
        found = dict(zip((*counts, *lasts), (*numbers, *last), strict=True))
        return replace(endpoint.shown(now), disabled=state.disabled, waiting=sum(waiting), **found)

    return build(
        parse,
        health(tenant, id),
        each([Queue(tenant, id, lane).length() for lane in LANES]),
        each([_number(tenant, id, name) for name in counts]),
        each([queries.record(_status(tenant, id), name, Delivery) for name in lasts]),
    )
