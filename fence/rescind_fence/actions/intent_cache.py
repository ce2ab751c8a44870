"""Caches the state that was read when a run opened, so that a cancel can go to Redis without a read."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.errors import Conflict
from rescind_fence.records import groups
from rescind_fence.records import intents as records
from rescind_fence.records import policy as policy_records
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, codec

T = TypeVar("T")

# In characters, as stored. Thousands are kept, so a larger intent is read again instead.
_SMALL = 4096


def keep(store: Store, keys: IntentKeys, state: records.State) -> records.State:
    """Passes on a state that has just been read, as seen from any scope."""
    behind = any(membership.pending for membership in state.groups)
    if state.head and not behind and len(codec.dump(state.head)) <= _SMALL:
        whole = [fence for fence in state.fences if fence.scope == scopes.ROOT]
        # The run that is opening removes its summaries.
        store.cache(_name(keys), replace(state, fences=whole, scope_unused=False, summaries=()))
    return state


def guess(store: Store, keys: IntentKeys, decide: Callable[[records.State, int], Plan[T]]) -> Plan[T] | None:
    """A change to the whole intent. Whatever would change nothing is left to be judged on a real read."""
    state: records.State | None = store.take_cached(_name(keys))
    if state is None:
        return None
    try:
        plan = decide(state, store.now())
    except Conflict:
        return None
    if plan.txn is None or not plan.txn.writes:
        return None
    # The change itself is guarded by the intent's revision. These are what can move without that.
    plan.txn.require(
        records.in_time(keys), policy_records.still(keys, state.policy), *groups.as_seen(keys, state.groups)
    )
    return plan


def _name(keys: IntentKeys) -> Hashable:
    return "intent cache", keys.state
