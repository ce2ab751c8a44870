"""Read, decide, compare-and-set: the one loop through which every change is made."""

import asyncio
import functools
import itertools
import random
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from rescind_fence import errors, limits
from rescind_fence.store import late_writes, packing
from rescind_fence.store.contention import Contender, Contention
from rescind_fence.store.router import RedisRouter
from rescind_fence.store.script import Command, When
from rescind_fence.transactions import IntentKeys, PartitionKeys, codec, keys, positions, tombstones
from rescind_fence.transactions.context import RequestContext
from rescind_fence.transactions.steps import Announce, Append, Equals, Get, Put
from rescind_fence.transactions.templates import Values
from rescind_fence.transactions.txn import Plan, Query, Txn, optional

S = TypeVar("S")
T = TypeVar("T")

DEFAULT_PARTITIONS = 16
_CACHE_SIZE = 4096
# How long a change with no deadline waits for its turn.
_TURN_SECONDS = 5
_SEE = ", since Redis may have lost data; `rescind recover` shows an admin how that stands"


class Announcement(NamedTuple):
    """A durable record for the outside world, as the outbox holds it."""

    topic: str
    position: int
    record: str


class _Layout(Struct):
    partitions: int


PARTITION_COUNT = optional(Get(keys.LAYOUT, "layout"), lambda text: codec.parser(_Layout)(text).partitions)

# Runs around the serving of a request. It takes the context, the request and the call that serves it.
Wrapper = Callable[[RequestContext, Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
Listener = Callable[[Txn, Sequence[Announcement]], Awaitable[None]]


# While a request that must be journalled is served: how far it has seen each partition, by generation.
touched = ContextVar[dict[tuple[PartitionKeys, int], int] | None]("touched", default=None)


class Unverified(errors.Unavailable):
    """The partition may have been rolled back, and has yet to be compared with the journal."""


class _NotText(errors.Unavailable, codec.Unreadable):
    pass


class Store:
    def __init__(self, router: RedisRouter) -> None:
        self.router = router
        self.now = router.now
        self.home = PartitionKeys(keys.HOME)
        self.partitions: list[PartitionKeys] = []
        self.intent = functools.lru_cache(maxsize=16384)(self._intent)
        # Told of each transaction that this process applies. For speed alone: the outbox and the
        # reconciler's queues hold the same news durably.
        self.listeners: list[Listener] = []
        self._cache: OrderedDict[Hashable, object] = OrderedDict()
        self._generations: dict[int, int] = {}
        self._contention = Contention()
        # Makes a change, and answers once the journal has it too.
        self.with_journal: Wrapper | None = None
        # Lets work go on, or gives a receipt, only if no other primary can be at work.
        self.as_sole_primary: Wrapper | None = None
        # Refuses a URL that this replica would never send to, or else gives its console's address.
        self.vet_webhook: Callable[[str], Awaitable[str]] | None = None
        self.on_logged: Callable[[PartitionKeys], None] = lambda partition: None
        self.on_unverified: Callable[[PartitionKeys], None] = lambda partition: None

    def _intent(self, tenant: str, intent: str) -> IntentKeys:
        return IntentKeys(
            self.partitions[keys.partition_of(tenant, intent, len(self.partitions))], tenant, intent
        )

    def share(self, wanted: int) -> int:
        """How many to ask of each partition, to find about the first so many of them all."""
        return min(wanted, max(4 * wanted // len(self.partitions), 4))

    def cache(self, name: Hashable, state: object) -> None:
        """Keep a state for a later `guess`. Only the newest are kept, and a stale one costs a round trip."""
        self._cache[name] = state
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)

    def take_cached(self, name: Hashable) -> Any:
        return self._cache.pop(name, None)

    def cached(self, name: Hashable) -> Any:
        """Like `take_cached`, but the state stays in the cache."""
        if (state := self.take_cached(name)) is not None:
            self.cache(name, state)
        return state

    async def read(self, partition: PartitionKeys, query: Query[T], when: When = "verified") -> T:
        query = tombstones.checked(partition, query)
        found = await self._send(partition, Command.of(0, query.reads, (), (), when=when), essential=True)
        assert found is not None  # With no guards there is nothing to refuse.
        return query.parse(found)

    async def read_all(self, query: Callable[[PartitionKeys], Query[T]], when: When = "verified") -> list[T]:
        """Read every partition at once. The answers are in order of partition."""
        return await asyncio.gather(*(self.read(p, query(p), when) for p in self.partitions))

    async def commit(
        self,
        partition: PartitionKeys,
        txn: Txn,
        *,
        deadline: int = 0,
        essential: bool = True,
        when: When = "verified",
    ) -> bool:
        """Apply a transaction if its guards hold. If this is cancelled, it may be applied all the same."""
        places = await self._apply(partition, txn, deadline, essential, when)
        if places is not None:
            await self._announce(txn, places)
        return places is not None

    async def commit_prepared(
        self,
        partition: PartitionKeys,
        txn: packing.PreparedTxn,
        values: Values,
        deadline: int,
        *,
        essential: bool = True,
    ) -> bool:
        """Like `commit`. Listeners hear of its readings alone, so any other news waits for a poll."""
        if await self._send(partition, txn.command(values, deadline), essential) is None:
            return False
        self.on_logged(partition)
        if txn.news.readings:
            await self._announce(txn.news, [])
        return True

    async def _apply(
        self,
        partition: PartitionKeys,
        txn: Txn,
        deadline: int,
        essential: bool,
        when: When = "verified",
        *,
        look: bool = True,
    ) -> list[int] | None:
        """With `look`, a refusal costs a read, to see whether an erasure is its cause."""
        logged, command = txn.logged, packing.command(txn, deadline, when)
        places = await self._send(partition, command, essential)
        if (
            places is None
            and logged
            and look
            and await late_writes.redact(txn, lambda query: self.read(partition, query, "either"))
        ):
            return await self._apply(partition, txn, deadline, essential, when)
        if logged and places is not None:
            self.on_logged(partition)
        return places

    async def _announce(self, txn: Txn, places: list[int]) -> None:
        announcements = _announcements(txn, places)
        for listener in self.listeners:
            await listener(txn, announcements)

    async def transact(
        self,
        partition: PartitionKeys,
        load: Query[S] | Callable[[], Awaitable[S]],
        decide: Callable[[S, int], Plan[T]],
        ctx: RequestContext,
        *,
        once: Any = None,
        guess: Plan[T] | None = None,
        essential: bool = True,
        contender: Contender | None = None,
    ) -> T:
        """Decide on what `load` finds and apply the decision, starting again whenever a guard fails.

        With `once`, the type of the answer, a resend of the request gets the first answer. A `guess` was
        decided on an assumed state, and is tried before any read: its guards prove that state or fail.
        A change that has lost a race takes turns from then on, and a `contender` does from the start.
        """
        answer_key = ctx.answer_key(partition) if once else ""
        contender = contender or Contender()
        for tries in itertools.count():
            places = None
            patience = (ctx.deadline + 1 - self.now()) / 1000 if ctx.deadline else _TURN_SECONDS
            async with self._contention.turn(contender, patience):
                if tries == 0 and guess is not None:
                    plan = guess
                else:
                    state = await (self.read(partition, load) if isinstance(load, Query) else load())
                    try:
                        plan = decide(state, self.now())
                    except (errors.Conflict, errors.NotFound):
                        # The conflict may be with this very request's first copy.
                        if once and (first := await self._recall(partition, answer_key, once)):
                            return first[0]  # type: ignore[no-any-return]
                        raise
                if plan.txn is not None:
                    if once:
                        plan.txn.require(ctx.unanswered(partition))
                    if plan.remember:
                        plan.txn.write(ctx.remember(partition, plan.answer, self.now()))
                    places = await self._apply(partition, plan.txn, ctx.deadline, essential, look=tries > 1)
                    if places is None and plan is not guess:
                        contender.lose(plan.txn)
            if plan.txn is not None and places is not None:
                # After its turn, so that a slow NATS holds up no other change.
                await self._announce(plan.txn, places)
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

    async def _send(self, partition: PartitionKeys, command: Command, essential: bool) -> list[Any] | None:
        verdict, values = await self.router.send(partition, command, essential=essential)
        self._note(partition, relied_on=command.when == "verified" and verdict != "unverified")
        if verdict == "applied":
            return values
        # Without the reason, which may name another tenant's work.
        if verdict == "unverified":
            self.on_unverified(partition)
            raise Unverified(f"partition {partition.number} is being compared with the journal{_SEE}")
        if verdict == "closed":
            raise errors.Unavailable(f"partition {partition.number} is closed to new work{_SEE}")
        if verdict == "expired":
            raise errors.Unavailable(errors.DEADLINE_PASSED)
        if verdict == "unreadable":
            raise _NotText(f"a value stored in partition {partition.number} is damaged: it is not UTF-8")
        if verdict == "failed":
            raise errors.RescindError(f"the store could not run a transaction: {values[0]}")
        return None

    def _note(self, partition: PartitionKeys, *, relied_on: bool) -> None:
        position = self.router.known.seen.get(partition.number, 0)
        generation = positions.generation(position)
        if relied_on and (seen := touched.get()) is not None:
            seen[partition, generation] = position
        if self._generations.get(partition.number) != generation:
            # After a loss, a policy's number may have been given out again.
            self._generations[partition.number] = generation
            self._cache.clear()

    async def adopt_layout(self, partitions: int | None) -> None:
        proposed = Put(keys.LAYOUT, "layout", codec.dump(_Layout(partitions or DEFAULT_PARTITIONS)))
        first = Txn([Equals(keys.LAYOUT, "layout", None)], [proposed], unlogged=True)
        await self.commit(self.home, first, when="either")
        count = await self.read(self.home, PARTITION_COUNT, "either")
        if count is None:
            raise errors.Unavailable("Redis was emptied while the store was being opened")
        if partitions not in (None, count):
            raise errors.Invalid(
                f"this store was created with {count} partitions, not {partitions}; "
                "the number cannot change, since it decides where each intent is kept"
            )
        self.partitions = self.partitions or [self.home, *map(PartitionKeys, range(1, count))]


def _announcements(txn: Txn, places: list[int]) -> list[Announcement]:
    """`places` has the position that the script gave each event that has a topic."""
    remaining, found = iter(places), []
    for write in txn.writes:
        if type(write) is Announce:
            found.append(Announcement(write.topic, 0, write.record))
        elif type(write) is Append and write.topic:
            found.append(Announcement(write.topic, next(remaining), write.record))
    return found


@asynccontextmanager
async def open_store(
    url: str, partitions: int | None = None, *, watched: bool = False, replicas: int | None = None
) -> AsyncIterator[Store]:
    """Connect, fixing the number of partitions if this is the store's first use. See `SharedState`."""
    limits.between("the number of partitions", partitions, 1, 1024)
    router = RedisRouter(url, watched=watched, replicas=replicas)
    try:
        store = Store(router)
        try:
            await store.adopt_layout(partitions)
        except errors.Unavailable as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = "Check the URL's host name and its ssl_ca_certs"
                raise errors.Forbidden(f"Redis failed the TLS handshake ({error}). {hint}") from None
            if router.known.refused_credentials:
                raise errors.Forbidden("Redis refused the user and password in its URL") from None
            raise
        yield store
    finally:
        await router.close()
