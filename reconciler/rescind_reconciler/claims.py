"""Works through one durable queue across all partitions, lowest rank first, so many jobs at a time.

A job is claimed by moving its due time forward. If this replica dies, the job simply comes due again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from rescind_fence.errors import Unavailable
from rescind_fence.store.agenda import BAND, Job
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.store import Announcement, Store
from rescind_fence.store.txn import Add, Due, Hasten, Scored, Txn, Write, one

log = logging.getLogger("rescind.reconciler")


class Claim(NamedTuple):
    partition: PartitionKeys
    queue: str
    job: Job
    score: int

    def again(self, due: int) -> Txn:
        """Does nothing if someone has moved the job since: they knew something newer."""
        return self._if_unmoved(self.job.schedule(self.queue, due, self.score // BAND))

    def done(self) -> Txn:
        return self._if_unmoved(self.job.finish(self.queue))

    def _if_unmoved(self, write: Write) -> Txn:
        return Txn([Scored(self.queue, self.job.member, self.score)], [write])


class Queue:
    def __init__(
        self,
        store: Store,
        key: Callable[[PartitionKeys], str],
        handle: Callable[[Claim], Awaitable[None]],
        *,
        concurrency: int,
        claim_for: int,
        poll: int,
    ) -> None:
        self._store, self._handle = store, handle
        self._queues = {key(partition): partition for partition in store.partitions}
        self._free, self._claim_for, self._poll = concurrency, claim_for, poll
        self._backlog = False
        self._wake = asyncio.Event()

    async def run(self) -> None:
        self._store.listeners.append(self._notice)
        try:
            async with asyncio.TaskGroup() as jobs:
                while True:
                    self._wake.clear()
                    with contextlib.suppress(Unavailable):
                        for claim in await self._claim():
                            self._free -= 1
                            jobs.create_task(self._work(claim))
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(self._poll / 1000):
                            await self._wake.wait()
        finally:
            self._store.listeners.remove(self._notice)

    async def _claim(self) -> list[Claim]:
        """Takes no more than can start now. The rest wait in Redis, where they keep their order."""
        if not (room := self._free):
            return []
        store, queues = self._store, self._queues.items()
        found = await asyncio.gather(
            *(store.read(p, one(Due(queue, BAND, room), list)) for queue, p in queues)
        )
        due = [
            Claim(partition, queue, Job.parse(member), int(score))
            for (queue, partition), jobs in zip(queues, found, strict=True)
            for member, score in jobs
        ]
        self._backlog = len(due) >= room
        chosen = sorted(due, key=lambda claim: claim.score)[:room]
        until = store.now() + self._claim_for
        won = await asyncio.gather(*(store.commit(claim.partition, claim.again(until)) for claim in chosen))
        return [
            c._replace(score=c.score // BAND * BAND + until)
            for c, ours in zip(chosen, won, strict=True)
            if ours
        ]

    async def _work(self, claim: Claim) -> None:
        try:
            await self._handle(claim)
        except Unavailable as error:
            log.warning("a %s job will be tried again: %s", claim.job.kind, error)
        except Exception:
            log.exception("a %s job failed, and will be tried again", claim.job.kind)
        finally:
            self._free += 1
            if self._backlog:
                self._wake.set()

    async def _notice(self, txn: Txn, announcements: Sequence[Announcement]) -> None:
        for write in txn.writes:
            if (
                write.key in self._queues
                and isinstance(write, Add | Hasten)
                and write.score % BAND <= self._store.now()
            ):
                self._wake.set()
