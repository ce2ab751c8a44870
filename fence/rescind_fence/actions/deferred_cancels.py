"""Cancels that come while a partition is unverified. It admits nothing then, and makes them before it opens.

They cannot be made at once: what Redis holds may be about to be overwritten from the journal.
"""

import asyncio
import contextlib
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.actions import groups, intents
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.groups import Action, ChangeGroup, GroupFence
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.model.receipts import Cancel, Outcome, Receipt, RunCounts
from rescind_fence.records import groups as group_records
from rescind_fence.records import recovery as records
from rescind_fence.requests import Request
from rescind_fence.rules import groups as group_rules
from rescind_fence.rules.intent_edit import source_of
from rescind_fence.store.store import Store, Unverified
from rescind_fence.transactions import PartitionKeys, RequestContext, Txn, codec, queries
from rescind_fence.transactions.steps import Add, Equals, Keep

# A copy stays in the journal, and must not cancel what has been reopened if it is ever read again.
_REMEMBERED = 3650 * 86_400_000


class _Waiting(Struct, frozen=True, omit_defaults=True):
    ctx: RequestContext = field(name="origin")
    # An intent's cancel; or a group's that the home partition has yet to make; or one that it has made.
    request: Cancel | None = None
    group: ChangeGroup | None = None
    fence: GroupFence | None = None


class Kept(NamedTuple):
    answer: Receipt | GroupFence
    # What `make` takes, and the partitions that hold it.
    text: str
    partitions: list[PartitionKeys]


def may_wait(request: Request[Any]) -> bool:
    if isinstance(request, ChangeGroup):
        return request.action is Action.CANCEL
    # A version cannot be checked against what may be about to be overwritten.
    return isinstance(request, Cancel) and request.change.expected_version is None


async def keep(store: Store, ctx: RequestContext, request: Request[Any]) -> Kept | None:
    """None if a partition has been verified meanwhile, so that the cancel is worth trying again."""
    if isinstance(request, ChangeGroup):
        return await _keep_for_group(store, ctx, request)
    assert isinstance(request, Cancel)
    partition = store.intent(ctx.tenant, request.change.intent).partition
    kept = Kept(_receipt(ctx, request, store.now()), codec.dump(_Waiting(ctx, request)), [partition])
    return kept if await _hold(store, ctx, partition, kept.text) else None


async def make(store: Store, partition: PartitionKeys, text: str) -> None:
    """It may be called any number of times."""
    found = codec.parser(_Waiting)(text)
    ctx = replace(found.ctx, deadline=0, keep=_REMEMBERED)
    # An earlier copy of the request may have been made, and is remembered for just a short while.
    key = ctx.answer_key(partition)
    if answer := await store.read(partition, queries.text(key)):
        await store.commit(partition, Txn([Equals(key, None, answer)], [Keep(key, answer, _REMEMBERED)]))
    if request := found.request:
        # Its caller was told that the id is fenced, and a loss may have taken the intent itself.
        with contextlib.suppress(NotFound):
            await intents.cancel(store, ctx, replace(request, leave_fence=not request.change.scope))
    if fence := (await groups.decide(store, ctx, found.group) if found.group else found.fence):
        await _copy(store, ctx, partition, fence)


async def _keep_for_group(store: Store, ctx: RequestContext, request: ChangeGroup) -> Kept | None:
    """Each partition must have the fence, or else hold the cancel."""
    try:
        fence = await groups.decide(store, ctx, request)
    except Unverified:
        # With no fence to copy, nothing would keep work out of a partition that is open.
        states = await store.read_all(records.continuity, "either")
        if states[store.home.number].verified:
            return None
        if any(state.verified for state in states):
            raise
        promised = group_rules.after(ctx, request, GroupFence(request.selector), 0, store.now())
        text = codec.dump(_Waiting(ctx, group=request))
        held = await asyncio.gather(*(_hold(store, ctx, p, text) for p in store.partitions))
        if not all(held):
            raise Unavailable("the store was opening as the cancel came", result_unknown=True) from None
        return Kept(promised, text, store.partitions)
    text = codec.dump(_Waiting(ctx, fence=fence))
    held = await asyncio.gather(*(_hold(store, ctx, p, text) for p in store.partitions))
    holders = [p for p, holds in zip(store.partitions, held, strict=True) if holds]
    await asyncio.gather(*(_copy(store, ctx, p, fence) for p in store.partitions if p not in holders))
    return Kept(fence, text, holders)


async def _hold(store: Store, ctx: RequestContext, partition: PartitionKeys, text: str) -> bool:
    txn = Txn(writes=[Add(records.waiting_cancels(partition), text)], unlogged=True)
    return await store.commit(partition, txn, deadline=ctx.deadline, when="unverified")


async def _copy(store: Store, ctx: RequestContext, partition: PartitionKeys, fence: GroupFence) -> None:
    await store.commit(partition, group_records.copy(partition, ctx.tenant, fence, store.now()))


def _receipt(ctx: RequestContext, request: Cancel, now: int) -> Receipt:
    """It claims the fence, and knows nothing else."""
    change = request.change
    who = ctx.actor, source_of(ctx, change.source), change.reason
    return Receipt(
        intent=change.intent,
        outcome=Outcome.PENDING,
        summary=(
            "What has happened is not known yet: the store is being checked for lost data. It admits nothing "
            "meanwhile, and will make this cancel before it admits anything again."
        ),
        cause=Revocation(StopKind.CANCELLED, 0, 0, change.scope, *who, timestamps.to_date(now), ctx.trace_id),
        fenced=True,
        settled=False,
        certain=False,
        reconciled=False,
        runs=RunCounts(0, 0, 0, 0, 0),
        checkpoints=[],
        dropped_tasks=0,
        cleanups=CleanupCounts(),
        counts=dict.fromkeys(State, 0),
        needs_person=0,
        operations=[],
        cursor=None,
        incomplete=True,
    )
