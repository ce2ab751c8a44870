"""Finds tasks for a worker. An offer only delays a task by a few seconds, so a lost one is harmless."""

import asyncio
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from rescind_fence.actions import task_limits
from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged
from rescind_fence.actions.registry import serves
from rescind_fence.actions.task_limits import FreeSlots
from rescind_fence.model.budgets import pot_for
from rescind_fence.model.groups import Kind, Selector
from rescind_fence.model.intents import StopKind
from rescind_fence.model.tasks import CountQueued, Offer, Offers, Reserve
from rescind_fence.records import budgets, fences, groups, intents, task_queues, task_slots
from rescind_fence.records.groups import Membership
from rescind_fence.records.task_queues import Subqueue
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, RequestContext, queries
from rescind_fence.transactions.jobs import BAND
from rescind_fence.transactions.steps import Add, Due, Overdue, Scored
from rescind_fence.transactions.txn import Query, Txn, build, constant, each, one, together

_OFFERED_FOR = 5_000
_PLACEMENTS = 1_000
# How many subqueues to look at together, once it is known that some are dead.
_CLEARED_AT_ONCE = 32
# How many subqueues a count looks into.
_COUNTED = 64


class _QueueSnapshot(Struct, frozen=True):
    keys: IntentKeys
    subqueue: Subqueue
    revision: str | None
    path: list[fences.Fence]
    groups: list[Membership]
    balance: budgets.PotBalance
    due: list[tuple[str, int]]

    @property
    def dead(self) -> bool:
        # A group's cancel is final whether or not it has been applied to the intent, so that can wait.
        cancelled = any(stop.kind is StopKind.CANCELLED for joined in self.groups for stop in joined.pending)
        return cancelled or self.revision is None or fences.fate(self.path, self.subqueue.version) is not None

    @property
    def held(self) -> bool:
        return self.balance.left == 0 or any(f.hold for f in self.path + groups.as_fences(self.groups))


@serves(Reserve)
async def reserve(store: Store, ctx: RequestContext, request: Reserve) -> Offers:
    tenant = ctx.tenant
    holds = groups.copies(store.home, tenant, _label_keys(request.labels))
    names = await _queues(store, tenant, request)
    waiting, (allowed, on_labels) = await asyncio.gather(
        _due_subqueues(store, tenant, names, request.room),
        store.read(store.home, together(task_slots.admission_limits(tenant), holds)),
    )
    if not waiting or any(hold and hold.paused for hold in on_labels):
        return Offers([], more=False)
    async with task_limits.free_slots(store, ctx, allowed) as slots:
        offers, cleared, more = await _round(store, tenant, waiting, request.room, request.room, slots)
        if cleared and (room := request.room - len(offers)):
            # After a mass stop the head of the queue is all dead, and new work is at its other end.
            newest = await _due_subqueues(store, tenant, names, _CLEARED_AT_ONCE, newest_first=True)
            offers += (await _round(store, tenant, newest, max(room, _CLEARED_AT_ONCE), room, slots))[0]
    return Offers(offers, cleared or more)


@serves(CountQueued)
async def count(store: Store, ctx: RequestContext, request: CountQueued) -> int:
    """Dead, held and delayed tasks are left out, since more workers would do nothing for them."""
    tenant = ctx.tenant
    on_labels = await store.read(store.home, groups.copies(store.home, tenant, _label_keys(request.labels)))
    if not request.names or any(hold and hold.paused for hold in on_labels):
        return 0
    names = await _queues(store, tenant, request)

    def due(key: str) -> Query[int]:
        return one(Overdue(key, BAND), lambda found: int(found[0]))

    async def depth(subqueue: Subqueue) -> int:
        keys = store.intent(tenant, subqueue.intent)
        snapshot, tasks = await store.read(
            keys.partition, together(_look(keys, subqueue, 1), due(subqueue.key(keys)))
        )
        return 0 if snapshot.dead or snapshot.held else tasks

    if not (sample := (await _due_subqueues(store, tenant, names, _COUNTED))[:_COUNTED]):
        return 0
    depths = await asyncio.gather(*map(depth, sample))
    listed = await store.read_all(lambda p: each([due(p.ready(tenant, name)) for name in names]))
    # The other subqueues are taken to be alive as often as these, with one task each.
    unseen = max(sum(map(sum, listed)) - len(sample), 0)
    return sum(depths) + unseen * sum(map(bool, depths)) // len(sample)


def _label_keys(labels: Sequence[str]) -> list[str]:
    return [Selector(Kind.LABEL, label).key for label in labels]


async def _queues(store: Store, tenant: str, request: Reserve | CountQueued) -> list[str]:
    """Those that this worker has the functions and the labels for."""
    if not request.labels:
        return request.names
    spans = task_queues.placements(request.labels)
    found = await store.read_all(lambda p: queries.members(p.intents(tenant), spans, _PLACEMENTS))
    known = map(task_queues.needs_of, set(itertools.chain.from_iterable(found)))
    met = [needs for needs in known if set(needs) <= set(request.labels)]
    return [task_queues.queue(name, needs) for name in request.names for needs in ([], *met)]


async def _due_subqueues(
    store: Store, tenant: str, names: Sequence[str], limit: int, *, newest_first: bool = False
) -> list[Subqueue]:
    def ready(partition: PartitionKeys) -> Query[list[list[tuple[str, int]]]]:
        reads = (Due(partition.ready(tenant, name), BAND, store.share(limit), newest_first) for name in names)
        return each([one(read, list) for read in reads])

    found = await store.read_all(ready)
    scored = [
        (score // BAND, -score if newest_first else score, member, name)
        for by_name in found
        for name, listed in zip(names, by_name, strict=True)
        for member, score in listed
    ]
    # Enough of each rank, since a full class must not hide the other.
    by_rank: dict[int, list[tuple[int, int, str, str]]] = {}
    for entry in scored:
        by_rank.setdefault(entry[0], []).append(entry)
    ranks = [heapq.nsmallest(limit, by_rank[rank]) for rank in sorted(by_rank)]
    # The newest of each rank in turn, since a higher rank may be dead from end to end.
    ordered = itertools.chain.from_iterable(itertools.zip_longest(*ranks) if newest_first else ranks)
    return [Subqueue.parse(entry[2], entry[3]) for entry in ordered if entry]


async def _round(
    store: Store, tenant: str, waiting: Sequence[Subqueue], reach: int, room: int, slots: FreeSlots
) -> tuple[list[Offer], bool, bool]:
    """The offers, whether any subqueue was dead, held or damaged, and whether there may be more to be had."""
    with_room = [subqueue for subqueue in waiting if slots.has_room(subqueue.speculative)]
    places = [(store.intent(tenant, subqueue.intent), subqueue) for subqueue in with_room[:reach]]
    found = await read_each(store, [(keys, _look(keys, subqueue, room)) for keys, subqueue in places])
    snapshots = [snapshot for snapshot in found if isinstance(snapshot, _QueueSnapshot)]
    unusable = [snapshot for snapshot in snapshots if snapshot.dead or snapshot.held]
    usable = [snapshot for snapshot in snapshots if not (snapshot.dead or snapshot.held)]
    shares, now = _share_out(usable, room, slots), store.now()

    plans = [
        _take(snapshot, shares[n], now, slots)
        for n, snapshot in enumerate(usable)
        if shares[n] or not snapshot.due
    ]
    left_over = len(with_room) > reach or any(len(s.due) > shares[n] for n, s in enumerate(usable))
    more = (left_over or shares.total() == room) and any(
        slots.has_room(subqueue.speculative) for subqueue in waiting
    )
    if more and plans:
        plans[0][1].wakeups.update(subqueue.wakeup_subject(tenant) for subqueue in with_room)
    plans += ((snapshot, _park(snapshot), []) for snapshot in unusable if not snapshot.dead)
    # These need no guard, so a partition's are one transaction.
    aside: dict[PartitionKeys, Txn] = defaultdict(Txn)
    for (keys, subqueue), seen in zip(places, found, strict=True):
        if isinstance(seen, Damaged):
            aside[keys.partition].write(subqueue.retime(keys, no_sooner=now + _OFFERED_FOR))
        elif seen.dead:
            aside[keys.partition].write(*subqueue.drop(keys))
    txns = [*((snapshot.keys.partition, txn) for snapshot, txn, _ in plans), *aside.items()]
    won = await asyncio.gather(*(store.commit(*txn, deadline=slots.deadline) for txn in txns))
    offers = [offer for (_, _, made), ours in zip(plans, won, strict=False) if ours for offer in made]
    return offers, bool(unusable or aside), more or not all(won)


def _look(keys: IntentKeys, subqueue: Subqueue, room: int) -> Query[_QueueSnapshot]:
    return build(
        _QueueSnapshot,
        constant(keys),
        constant(subqueue),
        intents.revision(keys),
        fences.along(keys, subqueue.scope),
        groups.memberships(keys),
        budgets.balance(keys, budgets.INTENT, pot_for(subqueue.speculative)),
        one(Due(subqueue.key(keys), BAND, room), list),
    )


def _share_out(snapshots: Sequence[_QueueSnapshot], room: int, slots: FreeSlots) -> Counter[int]:
    """By rank, and within a rank one from each subqueue in turn, so that a huge intent holds up no other."""
    turns = sorted(
        (s.subqueue.rank, depth, n) for n, s in enumerate(snapshots) for depth in range(len(s.due))
    )
    shares = Counter[int]()
    for _, _, n in turns:
        if room and slots.take(snapshots[n].subqueue.speculative):
            shares[n] += 1
            room -= 1
    return shares


def _take(
    snapshot: _QueueSnapshot, count: int, now: int, slots: FreeSlots
) -> tuple[_QueueSnapshot, Txn, list[Offer]]:
    keys, subqueue, taken, until = snapshot.keys, snapshot.subqueue, snapshot.due[:count], now + _OFFERED_FOR
    key, limited = subqueue.key(keys), slots.is_limited(subqueue.speculative)
    txn = Txn([Scored(key, id, due) for id, due in taken], [Add(key, id, until) for id, _ in taken])
    txn.write(subqueue.retime(keys, no_sooner=now))
    if limited:
        txn.write(*task_slots.reserve(keys, subqueue.speculative, [id for id, _ in taken], until))
    offers = [Offer(keys.id, id, subqueue.version, subqueue.scope, until * limited) for id, _ in taken]
    return snapshot, txn, offers


def _park(snapshot: _QueueSnapshot) -> Txn:
    keys = snapshot.keys
    # Guarded, or a subqueue could be parked just after the wake that was meant for it.
    guards = [intents.at_revision(keys, snapshot.revision), budgets.same_allowance(keys, snapshot.balance)]
    return Txn([*guards, *groups.as_seen(keys, snapshot.groups)], snapshot.subqueue.park(keys))
