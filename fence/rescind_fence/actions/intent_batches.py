"""Lets changes that read an intent in one round trip commit in one round trip too.

Each is decided on the state that the one before will leave; otherwise all but the first would lose the race.
The guards prove that assumption, as they do any guess.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.errors import RescindError
from rescind_fence.records import fences
from rescind_fence.records import intents as records
from rescind_fence.records.fences import Fence
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.fair_queue import current_priority
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan

T = TypeVar("T")


class _Chain(NamedTuple):
    # The revision that its changes read, and what they will have made of it.
    base: int
    head: records.Head
    fences: dict[str, Fence]
    # Fences of the latest changes, if those left no mark on the head that tells them from a rival's.
    unmarked: tuple[Fence, ...] = ()

    def then(self, edit: Edit) -> "_Chain":
        fence = edit.fence
        unmarked = (*self.unmarked, fence) if edit.head == edit.state.head else ()
        return _Chain(self.base, edit.saved, self.fences | {fence.scope: fence}, unmarked)


def decide(store: Store, edit: Edit, rule: Callable[[Edit], Plan[T]]) -> Plan[T]:
    """`edit` is on the state as it was read. The plan must be sent before the event loop goes on."""
    if edit.state.head is None:
        return rule(edit)
    # Commands keep their sequence only within a priority.
    name, base = ("chain", edit.keys.state, current_priority()), edit.state.head.revision
    chain: _Chain | None = store.cached(name)
    if chain and chain.base == base:
        assumed = _after(chain, edit.state, edit.change.scope)
        later = Edit(edit.keys, edit.ctx, edit.change, assumed, edit.now)
        # An error, or an answer that changes nothing, has no guards and so must come from the real state.
        with suppress(RescindError):
            if (plan := rule(later)).txn:
                # The revision alone could have been reached by another replica's changes.
                plan.txn.require(
                    records.head_is(edit.keys, chain.head),
                    *fences.exactly(edit.keys, edit.change.scope, assumed.fences),
                    # A path's last guard is that of its own fence.
                    *(fences.exactly(edit.keys, fence.scope, [fence])[-1] for fence in chain.unmarked),
                )
                store.cache(name, chain.then(later))
                return plan
        return rule(edit)
    if (plan := rule(edit)).txn:
        store.cache(name, _Chain(base, edit.saved, {}).then(edit))
        # It may fail, and must then mislead nobody who reads later.
        asyncio.get_running_loop().call_soon(store.take_cached, name)
    return plan


def _after(chain: _Chain, state: records.State, scope: str) -> records.State:
    known = {fence.scope: fence for fence in state.fences} | chain.fences
    holds = [hold for hold in state.own_holds if hold.scope not in chain.fences]
    holds += [fence.hold for fence in chain.fences.values() if fence.hold]
    path = [known[above] for above in scopes.path(scope) if above in known]
    return replace(state, head=chain.head, fences=path, own_holds=holds)
