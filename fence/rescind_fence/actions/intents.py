"""Making, changing and reading intents."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from rescind_fence.actions import (
    current_state,
    intent_batches,
    intent_cache,
    intent_status,
    receipts,
    successors,
)
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Archived, Conflict
from rescind_fence.model import intents as model
from rescind_fence.model.erasure import ERASED
from rescind_fence.model.groups import TENANT
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.patches import Amend
from rescind_fence.model.receipts import Cancel, Receipt
from rescind_fence.model.turns import successor
from rescind_fence.records import group_summaries, groups, retention
from rescind_fence.records import intents as records
from rescind_fence.rules import intents as rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.rules.retention import last_receipt
from rescind_fence.store.contention import Contender
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, Query, RequestContext, Txn, together, tombstones

T = TypeVar("T")


@serves(model.Create)
async def create(store: Store, ctx: RequestContext, request: model.Create) -> model.Intent:
    rule = partial(rules.create, request=request)
    try:
        return await _change(store, ctx, request.change, rule, essential=False, joining=request.groups)
    except Archived as error:
        raise Conflict(f"{error}. An id is never used again") from None


@serves(model.Supersede)
async def supersede(store: Store, ctx: RequestContext, request: model.Supersede) -> model.Intent:
    return await _change(store, ctx, request.change, lambda edit: rules.supersede(edit, request))


@serves(Amend)
async def amend(store: Store, ctx: RequestContext, request: Amend) -> model.Intent:
    return await _change(store, ctx, request.change, lambda edit: rules.amend(edit, request.patch))


@serves(model.Reopen)
async def reopen(store: Store, ctx: RequestContext, request: model.Reopen) -> model.Intent:
    return await _change(store, ctx, request.change, lambda e: rules.reopen(e, request), essential=False)


@serves(model.Pause)
async def pause(store: Store, ctx: RequestContext, request: model.Pause) -> model.Intent:
    return await _change(store, ctx, request.change, rules.pause, halts=True)


@serves(model.Defer)
async def defer(store: Store, ctx: RequestContext, request: model.Defer) -> model.Intent:
    return await _change(store, ctx, request.change, lambda edit: rules.defer(edit, request.until))


@serves(model.Resume)
async def resume(store: Store, ctx: RequestContext, request: model.Resume) -> model.Intent:
    return await _change(store, ctx, request.change, lambda e: rules.resume(e, request), essential=False)


@serves(Cancel)
async def cancel(store: Store, ctx: RequestContext, request: Cancel) -> Receipt:
    keys = store.intent(ctx.tenant, request.change.intent)

    def decide(state: records.State, now: int) -> Plan[model.Revocation]:
        rule = partial(rules.cancel, leave_fence=request.leave_fence)
        change = request.change
        if state.head and state.head.erased_at:
            change = replace(change, reason=change.reason and ERASED)
        return _remembered(intent_batches.decide(store, Edit(keys, ctx, change, state, now), rule))

    async def load() -> records.State:
        # Built here, since a good guess never needs it.
        return await current_state.read(store, keys, state_to_change(keys, request.change.scope, holds=False))

    guess = None if request.change.scope else intent_cache.guess(store, keys, decide)
    # An intent has one guess at most, so that starts no crowd, and waits for no turn unless it loses a race.
    contender = Contender(first=True) if guess else _contender(keys, request.change, halts=True)
    try:
        with tombstones.checking(keys, "follow"):
            cause = await store.transact(
                keys.partition, load, decide, ctx, once=model.Revocation, guess=guess, contender=contender
            )
            return await receipts.of(store, keys, cause)
    except Archived as error:
        archived = error
    with tombstones.checking(None):
        gone = await store.read(keys.partition, retention.tombstone(keys))
    if gone and await successors.goes_on(store, keys, gone):
        # The conversation may have gone on, or may yet, under another id.
        change = replace(request.change, intent=successor(keys.id), expected_version=None)
        return await cancel(store, ctx, Cancel(change, leave_fence=not change.scope))
    if request.leave_fence:
        raise Archived(f"{archived}. It needs no new fence, since an id is never used again")
    return last_receipt(keys, gone)


@serves(GetIntent)
async def get(store: Store, ctx: RequestContext, request: GetIntent) -> model.Intent:
    return await intent_status.intent(store, store.intent(ctx.tenant, request.intent), request.version)


async def _change(
    store: Store,
    ctx: RequestContext,
    change: model.Change,
    rule: Callable[[Edit], Plan[model.Intent]],
    essential: bool = True,
    joining: Sequence[str] = (),
    halts: bool = False,
) -> model.Intent:
    keys = store.intent(ctx.tenant, change.intent)

    def decide(state: records.State, now: int) -> Plan[model.Intent]:
        return _remembered(intent_batches.decide(store, Edit(keys, ctx, change, state, now), rule))

    load = partial(current_state.read, store, keys, state_to_change(keys, change.scope, joining))
    contender = _contender(keys, change, halts)
    return await store.transact(
        keys.partition, load, decide, ctx, once=model.Intent, essential=essential, contender=contender
    )


def _contender(keys: IntentKeys, change: model.Change, halts: bool) -> Contender:
    """Any two changes to an intent race. One that halts all of it does not wait behind the rest."""
    return Contender(tombstones.place(keys), first=halts and not change.scope)


def _remembered(plan: Plan[T]) -> Plan[T]:
    """Even one that changed nothing, or the resend of a cancel could end what was reopened since."""
    return Plan(plan.answer, plan.txn or Txn(), remember=True)


def state_to_change(
    keys: IntentKeys, scope: str, joining: Sequence[str] = (), *, holds: bool = True
) -> Query[records.State]:
    """An intent that does not exist yet is given the groups that it would join, as they stand now."""
    joined = groups.joining(keys, list(dict.fromkeys([TENANT, *joining])))
    era = group_summaries.era(keys.partition, keys.tenant)
    query = together(records.state(keys, scope, holds=holds), joined, era)
    return query.map(
        lambda found: found[0] if found[0].head else replace(found[0], groups=found[1], era=found[2])
    )
