"""Runs a replica's journal writers, recoveries and lease, and holds answers back until they are safe."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal.erasures import ErasureList
from rescind_controlplane.journal.lease import SECONDS, Lease
from rescind_controlplane.journal.recovery import PartitionRecovery
from rescind_controlplane.journal.sole_primary import SolePrimary
from rescind_controlplane.journal.stream import Stream
from rescind_controlplane.journal.writer import JournalWriter
from rescind_fence.actions import deferred_cancels
from rescind_fence.errors import Conflict, NotFound, Unavailable
from rescind_fence.model.erasure import Erase, Erasure, GetErasure
from rescind_fence.model.groups import ChangeGroup
from rescind_fence.model.operations import Admit
from rescind_fence.model.policy import ApplyPolicy
from rescind_fence.model.receipts import GetReceipt, ListOutcomes, ReadGroupReceipt
from rescind_fence.model.tokens import DeclareToken, DeclareTokenSet, RevokeToken
from rescind_fence.requests import Priority, Request
from rescind_fence.store.connection import REPLACED
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store, Unverified, touched
from rescind_fence.transactions import PartitionKeys, RequestContext, tombstones

T = TypeVar("T")
# Serves the request against Redis. It may be called again.
Act = Callable[[], Awaitable[T]]

# How long a stop waits for the journal, and a cancel for its partition to be verified. In seconds.
_JOURNAL_SECONDS, _VERIFY_SECONDS = 2.0, 0.5
# Safe to repeat, and their answers cannot say `unjournalled`: nobody would know to make a lost one again.
_NEVER_UNJOURNALLED = (RevokeToken, DeclareToken, DeclareTokenSet, ApplyPolicy)
_UNRECORDED = "it may be in force, but NATS could not record it; repeat it once the journal can be written"


class Journal:
    def __init__(self, store: Store, bus: NatsConnection, stream: Stream, *, trusting: bool) -> None:
        """With `trusting`, Redis is believed where the journal has lost data and so can prove nothing."""
        self._store, self._stream = store, stream
        self._writers = {p: JournalWriter(store, stream, p) for p in store.partitions}
        self.lease = lease = Lease(store, bus, self._unjournalled)
        self._erasures = ErasureList(store, bus)
        self._recoveries = {
            p: PartitionRecovery(store, stream, lease, p, s, trusting=trusting)
            for p, s in self._writers.items()
        }
        self._sole = SolePrimary(store, lease)
        store.with_journal, store.as_sole_primary = self._with_journal, self._as_sole_primary
        store.on_logged = lambda partition: self._writers[partition].written.set()
        store.on_unverified = lambda partition: self._recoveries[partition].wake.set()

    async def run(self) -> None:
        queue_as(Priority.REPORT, "")
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._erasures.run())
            for partition in self._store.partitions:
                loops.create_task(self._writers[partition].run())
                loops.create_task(self._recoveries[partition].run())

    async def settled(self, seconds: float) -> None:
        """Wait, for so long at most, until each partition is open or needs an admin."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for recovery in self._recoveries.values():
                    await recovery.settled.wait()

    async def _with_journal(self, ctx: RequestContext, request: Request[Any], act: Act[Any]) -> Any:
        return await self._sole.on_one_primary(partial(self._stop, ctx, request, act))

    async def _as_sole_primary(self, ctx: RequestContext, request: Request[Any], act: Act[Any]) -> Any:
        if isinstance(request, Admit):
            partition = self._store.intent(ctx.principal.tenant, request.authority.intent).partition
            return await self._sole.on_one_primary(partial(self._sole.under_lease, partition, act))
        if isinstance(request, Erase):
            # Begin no erasure that NATS has no room for.
            await self._erasures.make_room()
        if isinstance(request, Erase | GetErasure):
            return await self._sole.on_one_primary(partial(self._erasure, ctx, act))
        shows_stop = isinstance(request, GetReceipt | ReadGroupReceipt | ListOutcomes)
        confirmed = self._receipt if shows_stop else self._no_stop
        return await self._sole.on_one_primary(partial(confirmed, act))

    async def _no_stop(self, act: Act[T]) -> T:
        """Serve a request whose answer means "not stopped". Another primary could have accepted a stop."""
        answer, seen = await _in_one_generation(act)
        await self._sole.confirm(dict.fromkeys(seen, True))
        return answer

    async def _receipt(self, act: Act[T]) -> T:
        """Serve a receipt. It may show a stop that was never acknowledged, so make that durable first."""
        receipt, seen = await _in_one_generation(act)
        await self._make_durable(seen)
        return receipt

    async def _erasure(self, ctx: RequestContext, act: Act[Erasure]) -> Erasure:
        """Answer for no erasure until NATS has it."""
        found, seen = await _in_one_generation(act)
        with tombstones.checking(None):
            for id in (found.intent, *found.continued_in):
                await self._erasures.add(self._store.intent(ctx.tenant, id))
        if not all(await self._make_durable(seen)):
            raise Unavailable(_UNRECORDED, result_unknown=True)
        kept_for = timedelta(days=self._stream.bounds.days)
        return replace(found, journal_until=found.journal_until and found.journal_until + kept_for)

    async def _make_durable(self, seen: dict[PartitionKeys, int]) -> list[bool]:
        """Raise unless any later primary will have these positions. Returns whether the journal has each."""
        copied = await asyncio.gather(*(self._through(*where) for where in seen.items()))
        await self._sole.confirm(dict(zip(seen, copied, strict=True)))
        return copied

    async def _stop(self, ctx: RequestContext, request: Request[Any], act: Act[Any]) -> Any:
        done, seen = await self._apply_or_defer(ctx, request, partial(_or_refusal, act))
        copied = await self._make_durable(seen)
        if isinstance(request, _NEVER_UNJOURNALLED) and not all(copied):
            raise Unavailable(_UNRECORDED, result_unknown=True)
        if isinstance(done, Exception):
            raise done
        for (partition, position), safe in zip(seen.items(), copied, strict=True):
            if not safe:
                self._recoveries[partition].unjournalled.append((position, _describe(ctx, request)))
        return done if all(copied) or not hasattr(done, "unjournalled") else replace(done, unjournalled=True)

    async def _unjournalled(self) -> dict[int, tuple[int, str]]:
        """Waiting cancels go to the journal first, so that no replica opens a partition without them."""
        for partition, recovery in self._recoveries.items():
            for cancel in [cancel for cancel in recovery.deferred if cancel not in recovery.copied]:
                await self._stream.add_cancel(partition.number, cancel)
                recovery.copied.add(cancel)
        return {p.number: max(w.unjournalled) for p, w in self._recoveries.items() if w.unjournalled}

    async def _through(self, partition: PartitionKeys, position: int) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_JOURNAL_SECONDS):
                return await self._writers[partition].through(position)
        return False

    async def _apply_or_defer(
        self, ctx: RequestContext, request: Request[Any], act: Act[Any]
    ) -> tuple[Any, dict[PartitionKeys, int]]:
        loop = asyncio.get_running_loop()
        give_up, at_most = loop.time() + _VERIFY_SECONDS, loop.time() + 2 * SECONDS
        while True:
            try:
                return await _in_one_generation(act)
            except Unverified:
                if not deferred_cancels.may_wait(request):
                    raise
            # During a takeover no answer can come sooner anyway, and waiting gives it a full receipt.
            if self.lease.taking_over:
                give_up = min(loop.time() + _VERIFY_SECONDS, at_most)
            if loop.time() < give_up:
                await asyncio.sleep(0.02)
                continue
            # Stored on a replaced primary, it would be refused now but applied at some later restoration.
            if self.lease.is_replaced:
                raise Unavailable(REPLACED, result_unknown=True)
            kept, seen = await _in_one_generation(partial(deferred_cancels.keep, self._store, ctx, request))
            if kept:
                copied = await asyncio.gather(*(self._copy(p, kept.text) for p in kept.partitions))
                # A replaced primary may have a lease left, which the restoration waits out.
                await self._sole.confirm(dict(zip(kept.partitions, copied, strict=True)), wait=2 * SECONDS)
                return replace(kept.answer, unjournalled=not all(copied)), seen

    async def _copy(self, partition: PartitionKeys, cancel: str) -> bool:
        try:
            await self._stream.add_cancel(partition.number, cancel)
        except Unavailable:
            self._recoveries[partition].deferred.append(cancel)
            return False
        return True


async def _or_refusal(act: Act[T]) -> T | Conflict | NotFound:
    """Return a refusal as a value: from an old primary, "nothing to stop" can be as false as "stopped"."""
    try:
        return await act()
    except (Conflict, NotFound) as refusal:
        return refusal


async def _in_one_generation(act: Act[T]) -> tuple[T, dict[PartitionKeys, int]]:
    """Serve the request, and return the positions in Redis's log that its answer depends on.

    If a partition was restored meanwhile it may have lost the change, so the request is served again.
    """
    while True:
        seen: dict[tuple[PartitionKeys, int], int] = {}
        reset = touched.set(seen)
        try:
            done = await act()
        finally:
            touched.reset(reset)
        reached = {partition: position for (partition, _), position in seen.items()}
        if len(reached) == len(seen):
            return done, reached


def _describe(ctx: RequestContext, request: Request[Any]) -> str:
    """Describe a stop well enough for an admin to repeat it."""
    about, what = getattr(request, "change", request), request.method
    if isinstance(request, ChangeGroup):
        what = f"{request.action} of {request.selector}"
    elif names := [repr(getattr(about, field)) for field in ("id", "intent") if hasattr(about, field)]:
        what += f" of {' in '.join(names)}"
    if scope := getattr(about, "scope", ""):
        what += f" in the scope {scope!r}"
    return f"{what} by {ctx.principal.actor!r} of the tenant {ctx.principal.tenant!r}"
