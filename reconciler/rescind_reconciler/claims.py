"""Claims durable jobs from Redis and runs a bounded number at a time. A `Source` chooses which.

A job is claimed by moving its due time forward. If this replica dies, the job simply comes due again.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from rescind_fence.errors import Unavailable
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Announcement, Store
from rescind_fence.transactions import PartitionKeys, Txn, one
from rescind_fence.transactions.jobs import BAND, Job
from rescind_fence.transactions.steps import Add, BringForward, Due, Lower, Scored, Write
from rescind_fence.waits import until_set
from rescind_reconciler import group_order

log = logging.getLogger("rescind.reconciler")

T = TypeVar("T")
U = TypeVar("U")
Work = Callable[[], Awaitable[None]]

# In place of a job's next due time, from a step whose own transaction has removed the job.
REMOVED = -1

_A_FEW = 8
# The event loop's timers count in milliseconds, and may fire that much before their time.
_EARLY = 0.002
# In seconds. Choosing costs as much for one job as for thirty, so a busy queue rests between choices.
_LONGEST_REST = 0.025


class Claim(NamedTuple):
    partition: PartitionKeys
    queue: str
    job: Job
    score: int

    def turn(self, ageing: int) -> int:
        """Lowest goes first. Each step down in rank is worth so much waiting, so that none starves."""
        rank, due = divmod(self.score, BAND)
        return due + rank * ageing

    def again(self, due: int) -> Txn:
        """Does nothing if someone has moved the job since: they knew something newer."""
        return self._if_unmoved(self.job.schedule(self.queue, due, self.score // BAND))

    def take(self, until: int) -> Txn:
        """Not worth restoring: without it, the job is merely due sooner."""
        txn = self.again(until)
        txn.unlogged = True
        return txn

    def done(self) -> Txn:
        return self._if_unmoved(self.job.finish(self.queue))

    def _if_unmoved(self, write: Write) -> Txn:
        return Txn([Scored(self.queue, self.job.member, self.score)], [write])


class Source(Protocol):
    @property
    def keys(self) -> Container[str]:
        """A write to one of these may mean that a job has come due."""

    async def choose(self, room: int, written: Container[str]) -> list[Claim]:
        """No more than can start now. The rest wait in Redis, where they keep their order.

        `written` has the keys in which a job may have come due since the last call.
        """

    def start(self, claim: Claim) -> Work:
        """Count a claim that was won as under way, and say how to carry it out."""


async def due(
    store: Store, partition: PartitionKeys, queue: str, limit: int, *, newest_first: bool = False
) -> list[Claim]:
    """The jobs that have waited longest, up to `limit` of each rank."""
    found = await listed(store, partition, Due(queue, BAND, limit, newest_first))
    return [Claim(partition, queue, Job.parse(member), int(score)) for member, score in found]


def until_tick(period: int) -> float:
    """In seconds. Loops that poll on the same ticks share their calls to Redis."""
    return (period - time.monotonic() * 1000 % period) / 1000 + 0.001


async def listed(store: Store, partition: PartitionKeys, read: Due) -> list[tuple[str, int]]:
    """Nothing, for a partition that is closed or out of reach, so that the others go on."""
    with contextlib.suppress(Unavailable):
        return await store.read(partition, one(read, list))
    return []


async def a_few_at_a_time(work: Callable[[T], Awaitable[U]], items: Sequence[T]) -> list[U]:
    """A whole batch at once would hold the event loop, and so every caller, for tens of milliseconds."""
    done: list[U] = []
    for start in range(0, len(items), _A_FEW):
        done += await asyncio.gather(*map(work, items[start : start + _A_FEW]))
    return done


class StoreJobs:
    """Work inside the store, which no target limits."""

    def __init__(self, store: Store, handle: Callable[[Claim], Awaitable[None]], ageing: int) -> None:
        self._store, self._handle, self._ageing = store, handle, ageing
        self.keys = {partition.jobs for partition in store.partitions}
        self._had_some: set[PartitionKeys] = set()
        # Groups' triages and walks that are under way, and the partitions in which one waits for those.
        self._of_groups, self._held_back = list[Job](), set[PartitionKeys]()

    async def choose(self, room: int, written: Container[str]) -> list[Claim]:
        store, share = self._store, self._store.share(room)

        async def of(partition: PartitionKeys) -> list[Claim]:
            oldest = await due(store, partition, partition.jobs, share)
            if len(oldest) < share:
                return oldest
            # The newest too: a tenant's only job would be out of sight behind another's backlog.
            return oldest + await due(store, partition, partition.jobs, share, newest_first=True)

        likely = [p for p in store.partitions if p in self._had_some or p.jobs in written]
        self._had_some, under_way = set(), list(self._of_groups)
        found = await asyncio.gather(*map(of, likely))
        waiting = sorted({claim for claims in found for claim in claims}, key=lambda c: c.turn(self._ageing))
        held = group_order.held_back([(claim.job, claim.score // BAND) for claim in waiting], under_way)
        # Tenants alternate, so that one's backlog does not come before another's first job.
        seen, turns = Counter[str](), []
        for claim, waits in zip(waiting, held, strict=True):
            (self._held_back if waits else self._had_some).add(claim.partition)
            if not waits:
                turns.append((seen[claim.job.tenant], claim))
                seen[claim.job.tenant] += 1
        return [claim for _, claim in sorted(turns, key=lambda turn: turn[0])[:room]]

    def start(self, claim: Claim) -> Work:
        if claim.job.kind not in ("triage", "walk"):
            return partial(self._handle, claim)
        self._of_groups.append(claim.job)

        async def work() -> None:
            try:
                await self._handle(claim)
            finally:
                self._of_groups.remove(claim.job)
                self._had_some |= self._held_back
                self._held_back.clear()

        return work


class JobQueue:
    def __init__(
        self, store: Store, source: Source, *, concurrency: int, claim_for: int, poll: int, refill_at: int = 1
    ) -> None:
        """Choosing has a cost, so between polls it waits until `refill_at` slots are free."""
        self._store, self._source, self._refill_at = store, source, refill_at
        self._free, self._claim_for, self._poll = concurrency, claim_for, poll
        self._wake = asyncio.Event()
        # Between polls, it looks where this replica has written. In seconds, when the next one is.
        self._written: set[str] = set()
        self._poll_at = 0.0

    async def run(self) -> None:
        queue_as(Priority.BACKGROUND, "")
        self._store.listeners.append(self._notice)
        try:
            async with asyncio.TaskGroup() as jobs:
                while True:
                    self._wake.clear()
                    began = time.monotonic()
                    with contextlib.suppress(Unavailable):
                        for claim in await self._claim() if self._free else ():
                            self._free -= 1
                            jobs.create_task(self._work(claim, self._source.start(claim)))
                    rested = time.monotonic() + min(2 * (time.monotonic() - began), _LONGEST_REST)
                    await until_set(self._wake, until_tick(self._poll))
                    if (left := rested - time.monotonic()) > 0:
                        await asyncio.sleep(left)
        finally:
            self._store.listeners.remove(self._notice)

    async def _claim(self) -> list[Claim]:
        written: Container[str]
        written, self._written = self._written, set()
        if time.monotonic() >= self._poll_at:
            written, self._poll_at = self._source.keys, time.monotonic() + until_tick(self._poll) - _EARLY
        chosen = await self._source.choose(self._free, written)
        until = self._store.now() + self._claim_for
        won = await asyncio.gather(*(self._store.commit(c.partition, c.take(until)) for c in chosen))
        return [
            c._replace(score=c.score // BAND * BAND + until)
            for c, ours in zip(chosen, won, strict=True)
            if ours
        ]

    async def _work(self, claim: Claim, work: Work) -> None:
        queue_as(Priority.BACKGROUND, claim.job.tenant)
        try:
            await work()
        except Unavailable as error:
            log.warning("a %s job will be tried again: %s", claim.job.kind, error)
        except Exception:
            log.exception("a %s job failed, and will be tried again", claim.job.kind)
        finally:
            self._free += 1
            self._wake_if_free()

    def _wake_if_free(self) -> None:
        if self._free >= self._refill_at:
            self._wake.set()

    async def _notice(self, txn: Txn, announcements: Sequence[Announcement]) -> None:
        for write in txn.writes:
            watched = write.key in self._source.keys
            if (
                watched
                and isinstance(write, Add | BringForward | Lower)
                and write.score % BAND <= self._store.now()
            ):
                self._written.add(write.key)
                self._wake_if_free()
