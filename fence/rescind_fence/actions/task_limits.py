"""A tenant's admission limits, which hold across partitions and replicas.

Slots are counted where their tasks are. Whoever gives some out holds a short lock meanwhile, and its
writes carry a deadline inside the lock's life, so a frozen replica cannot give out what it counted long ago.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rescind_fence.actions.registry import serves
from rescind_fence.errors import Unavailable
from rescind_fence.model.tasks import AdmissionLimits, GetLimits, SetLimits, YieldSlot
from rescind_fence.records import runs, task_slots
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Txn, constant, each
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.steps import Equals, Keep

_LOCKED_FOR = 2_000


class FreeSlots:
    """The free slots of each class that has a limit, by whether it is the speculative one."""

    def __init__(self, free: dict[bool, int], deadline: int) -> None:
        self._free, self.deadline = free, deadline

    def is_limited(self, speculative: bool) -> bool:
        return speculative in self._free

    def has_room(self, speculative: bool) -> bool:
        return self._free.get(speculative, 1) > 0

    def take(self, speculative: bool) -> bool:
        if (room := self.has_room(speculative)) and speculative in self._free:
            self._free[speculative] -= 1
        return room


@asynccontextmanager
async def free_slots(store: Store, ctx: RequestContext, allowed: AdmissionLimits) -> AsyncIterator[FreeSlots]:
    tenant, lock = ctx.tenant, key_names.admitting(ctx.tenant)
    most = {speculative: n for speculative in (False, True) if (n := allowed.of(speculative)) is not None}
    if not most:
        yield FreeSlots({}, ctx.deadline)
        return
    take = Txn([Equals(lock, None, None)], [Keep(lock, ctx.request, _LOCKED_FOR)], unlogged=True)
    while True:
        asked_at = store.now()
        if await store.commit(store.home, take, deadline=ctx.deadline):
            break
        await asyncio.sleep(random.uniform(0.002, 0.02))
    try:
        used = await store.read_all(lambda p: each([task_slots.in_use(p, tenant, kind) for kind in most]))
        free = {kind: most[kind] - sum(counts) for kind, *counts in zip(most, *used, strict=True)}
        yield FreeSlots(free, min(ctx.deadline, asked_at + _LOCKED_FOR - 1))
    finally:
        with suppress(Unavailable):
            await store.commit(
                store.home, Txn([Equals(lock, None, ctx.request)], [Keep(lock, "", 1)], unlogged=True)
            )


@serves(SetLimits)
async def set_limits(store: Store, ctx: RequestContext, request: SetLimits) -> AdmissionLimits:
    def decide(_: None, now: int) -> Plan[AdmissionLimits]:
        write = task_slots.save_limits(ctx.tenant, request.wanted)
        return Plan(request.wanted, Txn(writes=[write]), remember=True)

    return await store.transact(store.home, constant(None), decide, ctx, once=AdmissionLimits)


@serves(GetLimits)
async def get_limits(store: Store, ctx: RequestContext, request: GetLimits) -> AdmissionLimits:
    return await store.read(store.home, task_slots.admission_limits(ctx.tenant))


@serves(YieldSlot)
async def yield_slot(store: Store, ctx: RequestContext, request: YieldSlot) -> None:
    """A task that goes on takes its slot back without waiting; others then wait for the count to fall."""
    authority, mandate = request.authority, request.authority.mandate
    keys = store.intent(ctx.tenant, authority.intent)
    if mandate.task:
        slot = task_slots.hold(
            keys, mandate.speculative, authority.scope, mandate.task, held=not request.resting
        )
        # If the run is no longer authorized, its slot is gone already.
        guards = runs.still_authorized(keys, ctx.actor, authority, authority.scope)
        await store.commit(keys.partition, Txn(guards, [slot]), deadline=ctx.deadline)
