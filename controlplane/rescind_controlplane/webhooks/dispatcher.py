"""Turns the feeds of tenants that have webhooks into queued messages. No endpoint's health affects it.

One transaction moves a cursor and queues what was passed, so nothing is lost or queued twice.
"""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from rescind_controlplane.webhooks import faults, notices
from rescind_controlplane.webhooks.notices import Found
from rescind_controlplane.webhooks.reading import Reader
from rescind_fence import limits
from rescind_fence.actions import feed
from rescind_fence.errors import CursorExpired, Unavailable
from rescind_fence.model.feed import OLDEST
from rescind_fence.model.history import EventKind
from rescind_fence.records import webhooks as records
from rescind_fence.records.feed import Pointer
from rescind_fence.records.webhooks import MISSED, Awaited, AwaitedStops, Endpoint, Notice, Queue
from rescind_fence.requests import Priority
from rescind_fence.rules import webhooks as rules
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import Query, Txn, build, each, queries, together
from rescind_fence.transactions.jobs import NEVER
from rescind_fence.transactions.steps import Equals, Keep
from rescind_reconciler.claims import a_few_at_a_time, until_tick

log = logging.getLogger("rescind.webhooks")

# In milliseconds. With many tenants the feeds are looked at less often, so that the cost a second is bounded.
_POLL, _POLL_FOR_EACH_TENANT, _IDLE_POLL = 200, 5, 500
_LEASE = 4_000
# An event bears the time at which it was decided, and may reach the feed a little later.
_LATE = 10_000
_LOOKS_AT_ONCE = 16
MOST_AWAITED = 10_000


@dataclass
class _Lane:
    """What saves a step when nothing has happened. It is lost with the lease."""

    task: asyncio.Task[None] | None = None
    # The feed as it was before the last step, and when another is due in any case.
    seen: list[str] | None = None
    due: int = 0


class Dispatcher:
    def __init__(self, store: Store, queued: asyncio.Event, in_use: asyncio.Event) -> None:
        """It sets `queued` when it has queued a message, and clears `in_use` while nobody has a webhook."""
        self._queued, self._in_use = queued, in_use
        in_use.set()
        self._store, self._id, self._renew_at = store, secrets.token_hex(8), 0
        self._lanes: dict[tuple[str, str], _Lane] = {}

    async def run(self) -> None:
        queue_as(Priority.BACKGROUND, "")
        async with asyncio.TaskGroup() as steps:
            while True:
                tenants: list[str] = []
                with contextlib.suppress(Unavailable):
                    tenants = await self._tenants()
                    self._lanes = {
                        (tenant, lane): self._lanes.get((tenant, lane)) or _Lane()
                        for tenant in tenants
                        for lane in records.FEED_LANES
                    }
                    await a_few_at_a_time(partial(self._poll, steps), tenants)
                period = max(_POLL, _POLL_FOR_EACH_TENANT * len(tenants)) if tenants else _IDLE_POLL
                await asyncio.sleep(until_tick(period))

    async def _tenants(self) -> list[str]:
        """None, unless this replica has the lease. That only saves work: two dispatchers would be safe."""
        store = self._store
        listed = queries.members(records.TENANTS, [records.ALL], limits.LARGEST_NUMBER)
        if not self._in_use.is_set() and await store.read(store.home, listed) == []:
            return []
        self._in_use.set()
        holder, tenants = await store.read(store.home, together(queries.text(records.DISPATCHER), listed))
        if not tenants:
            self._in_use.clear()
        if not tenants or holder not in (None, self._id):
            return []
        if holder is None or store.now() >= self._renew_at:
            guard, keep = Equals(records.DISPATCHER, None, holder), Keep(records.DISPATCHER, self._id, _LEASE)
            if not await store.commit(store.home, Txn([guard], [keep], unlogged=True)):
                return []
            self._renew_at = store.now() + _LEASE // 3
        return tenants

    async def _poll(self, steps: asyncio.TaskGroup, tenant: str) -> None:
        try:
            newest = await feed.newest(self._store, tenant)
        except Unavailable:
            return
        except Exception:
            # The step meets the same damage, and reports it.
            newest = []
        for name in records.FEED_LANES:
            lane = self._lanes[tenant, name]
            idle = lane.task is None or lane.task.done()
            if idle and (newest != lane.seen or self._store.now() >= lane.due):
                lane.seen, lane.task = newest, steps.create_task(self._catch_up(tenant, name, lane))

    async def _catch_up(self, tenant: str, name: str, lane: _Lane) -> None:
        queue_as(Priority.BACKGROUND, tenant)
        lane.due = 0
        async with faults.contained(
            "the events of %r could not be turned into messages; trying again", tenant
        ):
            with contextlib.suppress(Unavailable):
                while lane.due <= self._store.now() and self._lanes.get((tenant, name)) is lane:
                    lane.due = await _step(Reader(self._store, tenant), name, self._queued)


async def _step(read: Reader, lane: str, queued: asyncio.Event) -> int:
    """Deal with the next stretch of the feed. Returns when to step again if no event comes."""
    store, tenant, began = read.store, read.tenant, read.store.now()
    query = together(records.endpoints(tenant), records.progress(tenant, lane))
    endpoints, stored = await store.read(store.home, query)
    if endpoints is None or stored is None:
        return NEVER
    before, kinds, reports = stored.record, notices.KINDS[lane], lane == "reports"
    try:
        scan = await feed.scan(
            store, tenant, before.cursor, (*kinds, *notices.SETTLING) if reports else kinds
        )
    except CursorExpired:
        log.error("the webhooks of %r have missed events that its feed no longer has", tenant)
        scan, found = feed.Scan([], OLDEST, True), [Found([Notice(MISSED, began)])]
        before = replace(before, floor=before.level_at - _LATE)
    else:
        wanted = [pointer for pointer in scan.pointers if pointer.kind not in notices.SETTLING]
        found = await a_few_at_a_time(partial(notices.of_pointer, read, before.floor), wanted)

    txn = Txn([records.unchanged(tenant, endpoints), records.progress_unchanged(tenant, lane, stored)])
    new = [notice for each_found in found for notice in each_found.notices]
    due = NEVER
    if reports:
        due = await _follow_stops(read, scan.pointers, [s for f in found for s in f.awaited], txn, new)
    now = store.now()
    bursts, sending = rules.collapse(before.bursts, sorted(new, key=lambda notice: notice.at), now)
    if sending:
        for to in await store.read(store.home, each([_recipient(tenant, e) for e in endpoints.record])):
            txn.include(rules.enqueue(tenant, to, sending, now))
    if txn.writes or bursts != before.bursts or scan.cursor != before.cursor:
        # A cursor that a restore sets back over events that called for nothing does no harm.
        txn.unlogged = not txn.writes and bursts == before.bursts
        level_at = before.level_at if scan.more else began
        after = records.Progress(scan.cursor, level_at, before.floor, bursts, before.steps + 1)
        txn.write(records.save_progress(tenant, lane, after))
        if not await store.commit(store.home, txn):
            return 0
    if sending:
        queued.set()
    return 0 if scan.more else min([due, *(burst.due for burst in bursts.values() if burst.digest)])


def _recipient(tenant: str, endpoint: Endpoint) -> Query[rules.Recipient]:
    queues = [Queue(tenant, endpoint.id, lane) for lane in records.EVENT_LANES]
    lengths = each([queue.length() for queue in queues]).map(lambda ns: dict(zip(queues, ns, strict=True)))
    return build(partial(rules.Recipient, endpoint), records.health(tenant, endpoint.id), lengths)


async def _follow_stops(
    read: Reader, pointers: list[Pointer], added: list[Awaited], txn: Txn, new: list[Notice]
) -> int:
    """Look at the receipts that may have settled, adding to `txn` and `new`. Returns when to look again."""
    store, stops = read.store, AwaitedStops(read.tenant)
    query = together(stops.count(), stops.due(_LOOKS_AT_ONCE), stops.first())
    count, due, first = await store.read(store.home, query)
    looks = await a_few_at_a_time(partial(notices.look_again, read), due)
    now = store.now()
    for stop, look in zip(due, looks, strict=True):
        new += look.notices
        txn.write(*stops.remove(stop))
        for still in look.awaited:
            txn.write(*stops.add(still, now + _wait(still, now) if still == stop else now))
    for stop in added[: (room := max(MOST_AWAITED - count, 0))]:
        txn.write(*stops.add(stop, now + _wait(stop, now) if stop.group is None else now))
    if added[room:]:
        new.append(Notice(MISSED, now))

    touched = {pointer.subject for pointer in pointers if pointer.kind in notices.SETTLING}
    if any(pointer.kind == EventKind.RESOLVED for pointer in pointers):
        # Those of groups, which name no intent. A group's page is too dear to count at every report.
        touched.add("")
    if count and touched:
        txn.write(*(stops.hasten(member, now) for member in await store.read(store.home, stops.of(touched))))
    if txn.writes or not first:
        return 0 if txn.writes else NEVER
    return await store.read(store.home, stops.score(first[0])) or 0


def _wait(stop: Awaited, now: int) -> int:
    """An intent's own events bring its look forward, so polling for it is only a fallback."""
    return min(max((now - stop.at) // 4, 250), 60_000) if stop.group is not None else 3600_000
