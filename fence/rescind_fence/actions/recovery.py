"""Showing how partitions stand, taking an admin's ruling, and taking a worker's declaration."""

import logging
from functools import partial

from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, Forbidden
from rescind_fence.model.recovery import ListPartitions, PartitionStatus, Recover, Redeclare, Ruling
from rescind_fence.records import fences, intents, operations, runs
from rescind_fence.records import recovery as records
from rescind_fence.rules import recovery as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext, Txn, build, one, positions, together
from rescind_fence.transactions.steps import Queued

log = logging.getLogger("rescind.journal")


async def status(store: Store) -> list[PartitionStatus]:
    found = await store.read_all(
        lambda p: together(records.continuity(p), one(Queued(p.log), list)), "either"
    )
    return [
        PartitionStatus(
            n, c.verified, c.closed, c.needs_admin, positions.generation(c.position), c.incarnation, log[0]
        )
        for n, (c, log) in enumerate(found)
    ]


@serves(ListPartitions)
async def partitions(store: Store, ctx: RequestContext, request: ListPartitions) -> list[PartitionStatus]:
    _require_root(ctx)
    return await status(store)


@serves(Recover)
async def recover(store: Store, ctx: RequestContext, request: Recover) -> list[int]:
    _require_root(ctx)
    found = await store.read_all(records.continuity, "either")
    waiting = [(p, seen) for p, seen in zip(store.partitions, found, strict=True) if seen.needs_admin]
    if request.ruling is Ruling.NOTHING_LOST and (lost := [(p, c) for p, c in waiting if _proven(c)]):
        raise Conflict(f"partition {lost[0][0].number} is known to have lost data: {lost[0][1].closed}")
    for partition, seen in waiting:
        # Unverified again, so that recovery takes it up, and with it any cancel that has been waiting.
        ruled = records.note(partition, ruling=request.ruling, primary="")
        txn = Txn(records.still(partition, closed=seen.closed), ruled, unlogged=True)
        if not await store.commit(partition, txn, deadline=ctx.deadline, when="either"):
            raise Conflict(f"partition {partition.number} has changed meanwhile; look at it again")
        log.warning(
            "%r ruled %s for partition %d: %r", ctx.actor, request.ruling, partition.number, request.reason
        )
        store.on_unverified(partition)
    return [partition.number for partition, _ in waiting]


@serves(Redeclare)
async def redeclare(store: Store, ctx: RequestContext, request: Redeclare) -> bool:
    admit = request.admit
    ctx.principal.require_grant(admit.effect.name, admit.effect.target)
    keys = store.intent(ctx.tenant, admit.authority.intent)
    query = build(
        rules.RedeclareSnapshot,
        intents.existing_head(keys),
        records.floor(keys.partition),
        operations.operation(keys, admit.key),
        fences.along(keys, admit.scope),
        runs.run(keys, admit.authority.run),
    )
    return await current_state.transact(store, keys, query, partial(rules.redeclare, keys, ctx, request), ctx)


def _proven(seen: records.Continuity) -> bool:
    return seen.closed not in (records.SHORT, records.UNHEARD)


def _require_root(ctx: RequestContext) -> None:
    if not ctx.principal.root:
        raise Forbidden("the store is shared by all tenants, so this needs the root token")
