"""How many messages a tenant's events become, which webhooks get them, and what follows an attempt."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import measures, timestamps
from rescind_fence.model.webhooks import Delivery
from rescind_fence.records import webhooks as records
from rescind_fence.records.webhooks import (
    DIGEST,
    MISSED,
    TEST,
    Burst,
    Endpoint,
    Health,
    Notice,
    Queue,
    Queued,
)
from rescind_fence.transactions import Txn

# Of each sort, so many in a minute are sent one by one. The rest are counted in a digest.
REQUESTS_A_MINUTE, REPORTS_A_MINUTE = 300, 60
QUEUE_LENGTH = 1000
_MINUTE = 60_000
# A digest goes out once its burst has been quiet for this long, or else after a minute.
_QUIET = 3_000
_NAMED = 20
_FIRST_RETRY, _LONGEST_RETRY = 2_000, 15 * _MINUTE
GIVE_UP_AFTER = 3 * 86400_000
_GONE = 410
# These say that the endpoint is away, and not that it objects to the message. None is no answer.
_AWAY = (None, 408, _GONE, 429, 502, 503, 504)


def collapse(
    before: Mapping[str, Burst], notices: Iterable[Notice], now: int
) -> tuple[dict[str, Burst], list[Notice]]:
    """The messages to send now. Each sort has its own allowance, so a flood of one swallows no other."""
    bursts, sending = dict(before), []
    for notice in notices:
        burst = bursts.get(sort := _sort(notice), Burst())
        if now >= burst.minute + _MINUTE:
            burst = replace(burst, minute=now, sent=0)
        if burst.sent < _allowance(notice.type):
            sending.append(notice)
            bursts[sort] = replace(burst, sent=burst.sent + 1)
        else:
            due = min(now + _QUIET, (burst.opened or now) + _MINUTE)
            digest = _counted(burst.digest, notice)
            bursts[sort] = replace(burst, digest=digest, opened=burst.opened or now, due=due)
    for sort, burst in bursts.items():
        if burst.digest and burst.due <= now:
            sending.append(replace(burst.digest, sequence=now))
            bursts[sort] = Burst(burst.minute, burst.sent)
    return bursts, sending


def _sort(notice: Notice) -> str:
    if notice.group is not None:
        return f"{notice.type} of {'a group' if notice.group else 'the tenant'}"
    return f"{notice.type} unfenced" if notice.unfenced else notice.type


def _allowance(type: str) -> int:
    return 0 if type == MISSED else REQUESTS_A_MINUTE if type in records.REQUESTS else REPORTS_A_MINUTE


def _counted(digest: Notice | None, notice: Notice) -> Notice:
    if notice.type == MISSED:
        return notice
    digest = digest or Notice(DIGEST, notice.at, name=notice.type, since=notice.at, unfenced=notice.unfenced)
    if notice.group is not None:
        digest = replace(digest, groups=tuple(dict.fromkeys((*digest.groups, notice.group)))[:_NAMED])
    intents = tuple(filter(None, dict.fromkeys((*digest.intents, notice.intent))))[:_NAMED]
    since, until = min(digest.since, notice.at), max(digest.at, notice.at)
    return replace(digest, at=until, since=since, count=digest.count + 1, intents=intents)


class Recipient(Struct, frozen=True):
    endpoint: Endpoint
    health: Health
    # How many messages wait in each of its queues.
    lengths: dict[Queue, int]


def enqueue(tenant: str, to: Recipient, notices: Sequence[Notice], now: int) -> Txn:
    txn, id, lengths, dropped = Txn(), to.endpoint.id, Counter(to.lengths), 0
    for notice in notices:
        if to.endpoint.events and notice.event not in (*to.endpoint.events, MISSED):
            continue
        queue = records.queue_for(tenant, id, notice)
        if to.health.disabled or lengths[queue] >= QUEUE_LENGTH:
            dropped += 1
        else:
            lengths[queue] += 1
            txn.write(*queue.add(Queued(notice), now))
    if dropped:
        txn.include(drop(tenant, id, dropped))
    return txn


def drop(tenant: str, webhook: str, count: int = 1) -> Txn:
    """The webhook is told of them after the next message that it takes."""
    txn = Txn(writes=records.count(tenant, webhook, dropped=count, untold=count))
    txn.measure(measures.WEBHOOKS.of(count, "dropped"))
    return txn


def give_up(queue: Queue, notice: Notice, status: int | None = None) -> Txn:
    """Drop a message that was queued. `status` is the last answer to it."""
    tenant, id, _ = queue
    txn = drop(tenant, id)
    if notice.type == MISSED:
        # What it stood for is still untold. But an endpoint that refuses the type would be sent one for ever.
        untold = max(notice.count, 1) if status in _AWAY else 0
        txn.writes = records.count(tenant, id, dropped=1, untold=untold)
    return txn


def retry_in(failures: int) -> int:
    return int(min(_FIRST_RETRY * 2 ** min(failures - 1, 20), _LONGEST_RETRY))


def conclude(queue: Queue, queued: Queued, health: Health, sent: Delivery, hold: int, jitter: float) -> Txn:
    """For a message that has been taken off its queue. `hold` is the answer's Retry-After."""
    (tenant, id, _), notice, now = queue, queued.notice, timestamps.from_date(sent.at)
    txn = Txn(writes=records.note(tenant, id, last_test=sent) if notice.type == TEST else [])
    txn.measure(measures.WEBHOOKS.of(1, "failed" if sent.error else "delivered"))
    if not sent.error:
        txn.write(*records.count(tenant, id, delivered=1), *records.note(tenant, id, last_delivered=sent))
        if notice.type == TEST:
            txn.write(*records.note(tenant, id, disabled=0, not_before=0))
            txn.write(*(Queue(tenant, id, lane).retime() for lane in records.LANES))
        if health.untold:
            missed = Notice(MISSED, now, count=health.untold)
            txn.require(*records.still(tenant, id, untold=health.untold))
            txn.write(*records.note(tenant, id, untold=0))
            txn.write(*records.queue_for(tenant, id, missed).add(Queued(missed), now))
        return txn

    txn.write(*records.count(tenant, id, failed_attempts=1), *records.note(tenant, id, last_failed=sent))
    if sent.status == _GONE:
        txn.write(*records.note(tenant, id, disabled=1))
    if now + hold > max(health.not_before, now):
        txn.write(*records.note(tenant, id, not_before=now + hold))
    if notice.type == TEST:
        return txn
    again = Queued(notice, queued.failures + 1, queued.failing_since or now)
    if sent.status == _GONE or now - again.failing_since >= GIVE_UP_AFTER:
        txn.include(give_up(queue, notice, sent.status))
    else:
        txn.write(*queue.add(again, now + max(hold, int(retry_in(again.failures) * jitter))))
    return txn
