"""Reads an intent after first applying any stop of its groups, and any deadline that has passed."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rescind_fence import scopes
from rescind_fence.records import groups as records
from rescind_fence.records import intents
from rescind_fence.records.groups import Membership
from rescind_fence.rules import groups as rules
from rescind_fence.rules import intents as intent_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, Query, RequestContext, together

S = TypeVar("S")
T = TypeVar("T")


async def read(store: Store, keys: IntentKeys, query: Query[T]) -> T:
    return (await read_with_groups(store, keys, query))[1]


async def transact(
    store: Store,
    keys: IntentKeys,
    query: Query[S],
    decide: Callable[[S, int], Plan[T]],
    ctx: RequestContext,
    *,
    once: Any = None,
    essential: bool = True,
) -> T:
    """`Store.transact`, deciding on the state as `read` gives it."""
    load = partial(read, store, keys, query)
    return await store.transact(keys.partition, load, decide, ctx, once=once, essential=essential)


async def read_with_groups(store: Store, keys: IntentKeys, query: Query[T]) -> tuple[list[Membership], T]:
    """One round trip, unless there is a stop to apply."""
    everything = together(records.memberships(keys), intents.deadline(keys), query)
    while True:
        joined, deadline, found = await store.read(keys.partition, everything)
        if not any(membership.pending for membership in joined) and (not deadline or store.now() < deadline):
            return joined, found
        await _apply_one(store, keys)


async def _apply_one(store: Store, keys: IntentKeys) -> None:
    state = await store.read(keys.partition, intents.state(keys, scopes.ROOT))
    stop = rules.apply_stop(keys, state, store.now())
    txn = stop[1] if stop else intent_rules.expire(keys, state, store.now())
    if txn:
        # If a guard fails, someone else has done it or changed the intent. The caller reads again.
        await store.commit(keys.partition, txn)
