"""Read, decide, compare-and-set: the one loop through which every change is made."""

import asyncio
import functools
import itertools
import random
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Conflict, Forbidden, Invalid, NotFound, RescindError, Unavailable
from rescind_fence.store import codec, keys
from rescind_fence.store.keys import IntentKeys, PartitionKeys
from rescind_fence.store.link import Link, Order
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Announce, Append, Equals, Get, Plan, Put, Query, Txn, optional

S = TypeVar("S")
T = TypeVar("T")

DEFAULT_PARTITIONS = 16
_EXPECTED = 4096


class Announcement(NamedTuple):
    """A durable record for the outside world, as the outbox holds it."""

    topic: str
    position: int
    record: str


class _Layout(Struct):
    partitions: int


Listener = Callable[[Txn, Sequence[Announcement]], Awaitable[None]]


class Store:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.now = link.now
        self.home = PartitionKeys(keys.HOME)
        self.partitions: list[PartitionKeys] = []
        self.intent = functools.lru_cache(maxsize=16384)(self._intent)
        # Told of each transaction that this process applies. For speed alone: the outbox and the
        # reconciler's queues hold the same news durably.
        self.listeners: list[Listener] = []
        self._expected: OrderedDict[Hashable, object] = OrderedDict()

    def _intent(self, tenant: str, intent: str) -> IntentKeys:
        return IntentKeys(
            self.partitions[keys.partition_of(tenant, intent, len(self.partitions))], tenant, intent
        )

    def share(self, wanted: int) -> int:
        """How many to ask of each partition, to find about the first so many of them all."""
        return min(wanted, max(4 * wanted // len(self.partitions), 4))

    def expect(self, name: Hashable, state: object) -> None:
        """Keep a guess for a later `assume`. Only the newest are kept, and a wrong one costs a round trip."""
        self._expected[name] = state
        if len(self._expected) > _EXPECTED:
            self._expected.popitem(last=False)

    def expected(self, name: Hashable) -> Any:
        return self._expected.pop(name, None)

    def still_expected(self, name: Hashable) -> Any:
        """Like `expected`, for a guess that serves many times."""
        if (state := self.expected(name)) is not None:
            self.expect(name, state)
        return state

    async def read(self, partition: PartitionKeys, query: Query[T]) -> T:
        found = await self._send(partition, Order(0, query.reads, (), ()), essential=True)
        assert found is not None  # With no guards there is nothing to refuse.
        return query.parse(found)

    async def commit(
        self, partition: PartitionKeys, txn: Txn, *, deadline: int = 0, essential: bool = True
    ) -> bool:
        """Apply a transaction if its guards hold. If this is cancelled, it may be applied all the same."""
        positions = await self._send(partition, Order(deadline, (), txn.guards, txn.writes), essential)
        if positions is None:
            return False
        queued = [(w.topic, w.record) for w in txn.writes if type(w) is Append and w.topic]
        announcements = [Announcement(t, n, record) for (t, record), n in zip(queued, positions, strict=True)]
        announcements += (Announcement(w.topic, 0, w.record) for w in txn.writes if type(w) is Announce)
        for listener in self.listeners:
            await listener(txn, announcements)
        return True

    async def transact(
        self,
        partition: PartitionKeys,
        load: Query[S] | Callable[[], Awaitable[S]],
        decide: Callable[[S, int], Plan[T]],
        origin: Origin,
        *,
        once: Any = None,
        assume: S | None = None,
        essential: bool = True,
    ) -> T:
        """Decide on what `load` finds and apply the decision, starting again whenever a guard fails.

        With `once`, the type of the answer, a resend of the request gets the first answer. With
        `assume`, the first decision is made on that state without reading: the guards prove it or not.
        """
        answer_key = origin.answer_key(partition) if once else ""
        for tries in itertools.count():
            if tries == 0 and assume is not None:
                state = assume
            else:
                state = await (self.read(partition, load) if isinstance(load, Query) else load())
            try:
                plan = decide(state, self.now())
            except (Conflict, NotFound):
                # The conflict may be with this very request's first copy.
                if once and (first := await self._recall(partition, answer_key, once)):
                    return first[0]  # type: ignore[no-any-return]
                raise
            if plan.txn is not None:
                if once:
                    plan.txn.require(Equals(answer_key, None, None))
                if plan.remember:
                    plan.txn.write(origin.remember(partition, plan.answer, self.now()))
                if await self.commit(partition, plan.txn, deadline=origin.deadline, essential=essential):
                    return plan.answer
            if once and (first := await self._recall(partition, answer_key, once)):
                return first[0]  # type: ignore[no-any-return]
            if plan.txn is None:
                return plan.answer
            if tries > 2:
                await asyncio.sleep(random.uniform(0, min(0.001 * tries, 0.05)))
        raise AssertionError("unreachable")

    async def _recall(self, partition: PartitionKeys, key: str, kind: Any) -> tuple[Any] | None:
        return await self.read(partition, optional(Get(key), lambda stored: (codec.parser(kind)(stored),)))

    async def _send(self, partition: PartitionKeys, order: Order, essential: bool) -> list[Any] | None:
        verdict, values = await self._link.send(partition.number, order, essential=essential)
        if verdict == "expired":
            raise Unavailable("the request's deadline had passed when it reached the store")
        if verdict == "failed":
            raise RescindError(f"the store could not run a transaction: {values[0]}")
        return values if verdict == "applied" else None

    async def _adopt_layout(self, partitions: int | None) -> None:
        proposed = codec.dump(_Layout(partitions or DEFAULT_PARTITIONS))
        await self.commit(
            self.home, Txn([Equals(keys.LAYOUT, "layout", None)], [Put(keys.LAYOUT, "layout", proposed)])
        )
        layout = await self.read(self.home, optional(Get(keys.LAYOUT, "layout"), codec.parser(_Layout)))
        if layout is None:
            raise Unavailable("Redis was emptied while the store was being opened")
        if partitions not in (None, layout.partitions):
            raise Invalid(
                f"this store was created with {layout.partitions} partitions, not {partitions}; "
                "the number cannot change, since it decides where each intent is kept"
            )
        self.partitions = [PartitionKeys(number) for number in range(layout.partitions)]


@asynccontextmanager
async def open_store(url: str, partitions: int | None = None) -> AsyncIterator[Store]:
    """Connect, fixing the number of partitions if this is the store's first use."""
    limits.between("the number of partitions", partitions, 1, 1024)
    link = Link(url)
    # Not a task group, which would wrap the caller's own exceptions in an exception group.
    running = asyncio.create_task(link.run())
    try:
        store = Store(link)
        try:
            await store._adopt_layout(partitions)
        except Unavailable:
            if link.refused_credentials:
                raise Forbidden("Redis refused the user and password in its URL") from None
            raise
        yield store
    finally:
        running.cancel()
        await asyncio.wait([running])
