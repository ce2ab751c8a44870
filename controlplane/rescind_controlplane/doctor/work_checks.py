"""Whether partitions are open, queues are moving, and someone can answer for each open operation."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from rescind_controlplane.doctor.model import Finding
from rescind_fence.actions import recovery
from rescind_fence.model.operations import OPEN_STATES, State
from rescind_fence.model.recovery import why_closed
from rescind_fence.records import operations as records
from rescind_fence.records.ledger import Attempt
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, each, index, keys, one
from rescind_fence.transactions.steps import CountUnexpired, Members, Span
from rescind_reconciler import backlog

_BATCH, _EXAMPLES = 128, 3
_RECONCILER = "run rescind serve with the role reconciler or all, or more replicas of it"
# What is waiting in each queue, and how to get it moving.
_QUEUES = {
    "events": ("events to be relayed", _RECONCILER),
    "sweeps": ("sweeps", _RECONCILER),
    "checks": ("checks of operations", f"{_RECONCILER}; if one is running, raise --limit"),
}
# How often the journal is looked at, and for how long at most, in seconds.
_LOOK, _WATCH = 0.1, 60


async def partitions(store: Store) -> AsyncIterator[Finding]:
    found = await recovery.status(store)
    closed = [p for p in found if why_closed(p)]
    for p in closed:
        detail = f"partition {p.partition} admits nothing: {why_closed(p)}"
        unblock = "let rescind serve reach Redis and JetStream"
        fix = "decide with rescind recover" if p.needs_admin else unblock
        yield Finding("partitions", "problem", detail, fix)
    if not closed:
        yield Finding("partitions", "ok", f"all {len(found)} are open")


async def queues(store: Store, lag: float) -> AsyncIterator[Finding]:
    backlogs = await backlog.by_queue(store)
    late = [queue for queue in _QUEUES if backlogs[queue].oldest_seconds > lag]
    for queue in late:
        what, fix = _QUEUES[queue]
        count, age = backlogs[queue]
        yield Finding("reconciler", "problem", f"waiting for up to {age:.1f} s: {count} {what}", fix)
    if not late:
        yield Finding("reconciler", "ok", f"nothing has waited for it for more than {lag:g} s")


async def journal(store: Store, lag: float) -> AsyncIterator[Finding]:
    """It watches what is waiting now, until that is journalled or has waited too long."""
    watcher = backlog.JournalLag(store)
    waiting, age = await watcher.look()
    first_look_ended = time.monotonic()
    while waiting:
        await asyncio.sleep(_LOOK)
        since = time.monotonic() - first_look_ended
        waiting, age = await watcher.look()
        # Whatever is waiting came after the first look.
        if age < since:
            return
        if age > min(lag, _WATCH):
            detail = f"waiting for {age:.1f} s or more: {waiting} transactions to be journalled"
            fix = "let rescind serve write to JetStream; its log says why it cannot"
            yield Finding("journal", "problem", detail, fix)
            return


async def operations(store: Store) -> AsyncIterator[Finding]:
    counts, examples = Counter[tuple[str, str, str, bool]](), dict[tuple[str, str, str, bool], list[str]]()
    async for tenant, intent, key, attempt in _open(store):
        effect = attempt.effect
        # Until its deadline, the process that was admitted is the one to answer, by reporting.
        if effect.checkable or attempt.state is State.AMBIGUOUS or store.now() > attempt.deadline:
            counts[kind := (tenant, effect.name, effect.target, effect.checkable)] += 1
            if counts[kind] <= _EXAMPLES:
                examples.setdefault(kind, []).append(f"{key!r} in {intent!r}")
    healthy = True
    for kind, count in sorted(counts.items()):
        tenant, name, target, checkable = kind
        if await store.read(store.home, one(CountUnexpired(keys.answerers(tenant, name, target)), int)):
            continue
        healthy = False
        detail = (
            f"no connected process can answer for {name!r} at {target!r} in the tenant {tenant!r}, "
            f"which has {count} open, such as {', '.join(examples[kind])}"
        )
        first = "start a worker or gateway that has the effect" if checkable else "give it a probe or a seal"
        yield Finding("operations", "problem", detail, f"{first}, or look and then use rescind resolve")
    if healthy:
        yield Finding("operations", "ok", "none is open with nobody to answer for it")


async def _open(store: Store) -> AsyncIterator[tuple[str, str, str, Attempt]]:
    listings = [index.starting(records.listing_prefix(state)) for state in OPEN_STATES]
    for partition in store.partitions:
        tenants = [
            t async for some in _members(store, partition, partition.tenants, Span("-", "+")) for t in some
        ]
        for tenant, listing in ((tenant, listing) for tenant in tenants for listing in listings):
            async for entries in _members(store, partition, partition.intents(tenant), listing):
                names = [entry.split("\0")[-2:] for entry in entries]
                reads = [records.operation(store.intent(tenant, intent), key) for key, intent in names]
                found = await store.read(partition, each(reads))
                for (key, intent), stored in zip(names, found, strict=True):
                    if stored and stored.record.deciding.open:
                        yield tenant, intent, key, stored.record.deciding


async def _members(store: Store, partition: PartitionKeys, key: str, span: Span) -> AsyncIterator[list[str]]:
    while found := await store.read(partition, one(Members(key, [span], _BATCH), list)):
        yield found
        span = Span(f"({found[-1]}", span.high)
