"""What a conversation takes from its erased intents into the next: their stops, message ids and keys."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions import current_state
from rescind_fence.errors import Archived
from rescind_fence.model import call_keys
from rescind_fence.model.operations import State
from rescind_fence.model.turns import is_successor, successor
from rescind_fence.records import erasure, intents, operations, turns
from rescind_fence.records import successors as records
from rescind_fence.records.ledger import Record
from rescind_fence.records.retention import Tombstone
from rescind_fence.rules.turns import TurnSnapshot
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Query, together, tombstones

T = TypeVar("T")


async def goes_on(store: Store, keys: IntentKeys, gone: Tombstone) -> bool:
    """Whether the conversation is in the next intent, or will be with its next message."""
    if gone.cause.idle or not gone.erased:
        return gone.cause.idle
    # It may have gone on before its group's cancel, which is then the ending that it was archived with.
    later = store.intent(keys.tenant, successor(keys.id))
    with tombstones.checking(None):
        return any(
            await store.read(later.partition, together(erasure.tombstone(later), intents.epoch(later)))
        )


async def inherit(
    store: Store, keys: IntentKeys, erased: Sequence[str], id: str, found: TurnSnapshot
) -> TurnSnapshot:
    """Add what the erased intents know to the snapshot on which a turn is started."""
    if not erased:
        return found
    found = found._replace(erased=erased)
    for turn, stop in await _each(
        store, keys, erased, lambda k: together(turns.turn(k, id), turns.early_stop(k, id))
    ):
        found = found._replace(
            began_before=turn if turn and turn.version else found.began_before,
            early_stop=found.early_stop or stop or (turn.dropped_by if turn else None),
        )
    if found.state.head or successor(erased[-1]) != keys.id:
        return found
    last = store.intent(keys.tenant, erased[-1])
    query = together(intents.state(last, scopes.ROOT), erasure.tombstone(last))
    state, gone = await current_state.read(store, last, query)
    if state.head is None:
        if gone and not gone.record.cause.idle:
            raise Archived(gone.record.describe(last.id))
        return found
    # It joins where the erased intent stood, so a stop that has yet to reach that one is pending for this.
    stood = {membership.group: membership.generation for membership in state.groups}
    joined = [
        m._replace(generation=min(m.generation, stood.get(m.group, m.generation))) for m in found.state.groups
    ]
    return found._replace(state=replace(found.state, groups=joined), predecessor=state)


async def used_before(store: Store, keys: IntentKeys, key: str) -> Record | None:
    """The operation that has this key in an erased intent of the conversation, unless it never happened."""
    # Tool calls are numbered afresh in each intent, so an equal key would be another call.
    if not is_successor(keys.id) or call_keys.stem_of(key):
        return None
    erased = await store.read(keys.partition, records.followed(keys))
    found = await _each(store, keys, erased, lambda k: operations.operation(k, key))
    return next((s.record for s in found if s and s.record.deciding.state is not State.NOT_COMMITTED), None)


async def _each(
    store: Store, keys: IntentKeys, ids: Sequence[str], query: Callable[[IntentKeys], Query[T]]
) -> list[T]:
    earlier = (store.intent(keys.tenant, id) for id in ids)
    return await asyncio.gather(*(store.read(one.partition, query(one)) for one in earlier))
