"""Sends the messages that are due. Each queue has slots of its own, so no endpoint waits for another.

A message is claimed by moving its due time forward. If this replica dies, it simply comes due again.
"""

import asyncio
import contextlib
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from rescind_controlplane.webhooks import guard, messages, posting, slack
from rescind_controlplane.webhooks.reading import GroupCounts, Reader
from rescind_fence import timestamps
from rescind_fence.errors import Unavailable
from rescind_fence.model.webhooks import Delivery
from rescind_fence.records import webhooks as records
from rescind_fence.records.webhooks import TEST, Endpoint, Health, Queue, Queued
from rescind_fence.requests import Priority
from rescind_fence.rules import webhooks as rules
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, Txn, codec, system, together
from rescind_fence.transactions.steps import Add, Remove, Scored
from rescind_fence.waits import until_set
from rescind_reconciler.claims import until_tick

log = logging.getLogger("rescind.webhooks")

_POLL = 500
# From one queue, by one replica.
_AT_ONCE = 4
_QUEUES_AT_ONCE = 64
# A claim is renewed for as long as the work takes.
_CLAIM, _RENEW_SECONDS = 6_000, 2


@dataclass
class _Claim:
    queue: Queue
    member: str
    until: int

    def held(self) -> Scored:
        return Scored(self.queue.key, self.member, self.until)

    def finish(self) -> Txn:
        return Txn([self.held()], [Remove(self.queue.key, self.member)])


class Sender:
    def __init__(
        self,
        store: Store,
        allowed: Sequence[guard.Network],
        console: str,
        wake: asyncio.Event,
        in_use: asyncio.Event,
    ) -> None:
        """`wake` saves waiting for the next poll. There is none unless `in_use` is set."""
        self._store, self._allowed, self._console = store, allowed, console
        self._counts = GroupCounts(store.now)
        self._busy = Counter[Queue]()
        self._wake, self._in_use = wake, in_use

    async def run(self) -> None:
        queue_as(Priority.BACKGROUND, "")
        store = self._store
        async with asyncio.TaskGroup() as sending:
            while True:
                await self._in_use.wait()
                self._wake.clear()
                with contextlib.suppress(Unavailable):
                    # Past those whose slots are all taken, which would otherwise hide the rest.
                    due = await store.read(store.home, records.due_queues(_QUEUES_AT_ONCE + len(self._busy)))
                    free = [queue for queue in due if self._busy[queue] < _AT_ONCE]
                    for claims in await asyncio.gather(*map(self._claim, free)):
                        for claim in claims:
                            self._busy[claim.queue] += 1
                            sending.create_task(self._work(claim))
                await until_set(self._wake, until_tick(_POLL))

    async def _claim(self, queue: Queue) -> list[_Claim]:
        store = self._store
        query = together(queue.due(_AT_ONCE - self._busy[queue]), records.health(queue.tenant, queue.webhook))
        try:
            due, health = await store.read(store.home, query)
            until, held_until = store.now() + _CLAIM, 0 if queue.lane == TEST else health.not_before
            taken = due if held_until <= store.now() else []
            txn = Txn([Scored(queue.key, *row) for row in taken], unlogged=True)
            txn.write(*(Add(queue.key, member, until) for member, _ in taken), queue.retime(held_until))
            if held_until:
                # Or it would put back a hold that a test has just lifted.
                txn.require(*records.still(queue.tenant, queue.webhook, not_before=held_until))
            won = await store.commit(store.home, txn)
        except Unavailable:
            return []
        except Exception:
            log.exception("the queue of the webhook %s cannot be read", queue.webhook)
            return []
        return [_Claim(queue, member, until) for member, _ in taken] if won else []

    async def _work(self, claim: _Claim) -> None:
        queue_as(Priority.BACKGROUND, claim.queue.tenant)
        try:
            await self._deliver(claim)
        except Unavailable as error:
            log.warning("a message for the webhook %s will be tried again: %s", claim.queue.webhook, error)
        except Exception:
            log.exception("a message for the webhook %s will be tried again", claim.queue.webhook)
        finally:
            self._busy -= Counter([claim.queue])
            self._wake.set()

    async def _deliver(self, claim: _Claim) -> None:
        store, (tenant, id, lane) = self._store, claim.queue
        stored, health = await store.read(
            store.home, together(records.endpoints(tenant), records.health(tenant, id))
        )
        endpoint = next((e for e in stored.record if e.id == id), None) if stored else None
        if endpoint is None:
            await store.commit(store.home, claim.finish())
            return
        queued = _parse(claim.member)
        if queued is None or (health.disabled and lane != TEST):
            dropped = rules.give_up(claim.queue, queued.notice) if queued else rules.drop(tenant, id)
            (txn := claim.finish()).include(dropped)
            await store.commit(store.home, txn)
            return

        attempt = asyncio.create_task(self._attempt(tenant, endpoint, queued.notice))
        try:
            while not (await asyncio.wait([attempt], timeout=_RENEW_SECONDS))[0]:
                if not await self._renew(claim):
                    return
        finally:
            attempt.cancel()
        if (result := attempt.result()) is None:
            await store.commit(store.home, claim.finish())
            return
        if result.error:
            log.warning("a message to the webhook %s of %r failed: %s", id, tenant, result.error)
        await self._record(claim, queued, result)

    async def _renew(self, claim: _Claim) -> bool:
        until = self._store.now() + _CLAIM
        txn = Txn([claim.held()], [Add(claim.queue.key, claim.member, until)], unlogged=True)
        if kept := await self._store.commit(self._store.home, txn):
            claim.until = until
        return kept

    async def _attempt(
        self, tenant: str, endpoint: Endpoint, notice: records.Notice
    ) -> posting.Result | None:
        """None if there is no longer anything to say."""
        try:
            message = await messages.write(
                Reader(self._store, tenant), notice, self._console or endpoint.console, self._counts
            )
        except Unavailable:
            raise
        except Exception:
            # As a failed attempt, it backs off and can be seen.
            log.exception("a message for the webhook %s could not be written", endpoint.id)
            return posting.Result(
                None, "the message could not be written; the control plane's log has the cause"
            )
        if message is None:
            return None
        body = msgspec.json.encode(slack.body(message) if endpoint.format == "slack" else message.body())
        now, id = self._store.now(), records.message_id(endpoint.id, notice)
        headers = posting.signed_headers(id, body, endpoint.secrets(now), now // 1000)
        return await posting.post(endpoint.url, headers, body, self._allowed)

    async def _record(self, claim: _Claim, queued: Queued, result: posting.Result) -> None:
        store, queue, notice = self._store, claim.queue, queued.notice

        def decide(found: tuple[Health, int | None], now: int) -> Plan[None]:
            health, score = found
            if score != claim.until:
                # The webhook was removed, or the claim lapsed and another replica has the message.
                return Plan(None)
            id = records.message_id(queue.webhook, notice)
            sent = Delivery(id, notice.type, timestamps.to_date(now), result.status, result.error)
            hold, txn = timestamps.from_seconds(result.retry_after), claim.finish()
            txn.include(rules.conclude(queue, queued, health, sent, hold, random.uniform(0.8, 1.2)))
            return Plan(None, txn)

        query = together(records.health(queue.tenant, queue.webhook), queue.score(claim.member))
        await store.transact(store.home, query, decide, system(queue.tenant))


def _parse(member: str) -> Queued | None:
    try:
        return codec.parser(Queued)(member)
    except codec.Unreadable as error:
        log.error("a queued message is dropped: %s", error)
        return None
