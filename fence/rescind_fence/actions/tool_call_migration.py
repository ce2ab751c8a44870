"""Marks the unanswered tool calls of an intent that was stored without such marks.

Its history is read once, a page at a time, by whichever tool call comes first.
"""

from msgspec.structs import replace

from rescind_fence.model import call_keys
from rescind_fence.model.history import Event, EventKind
from rescind_fence.model.operations import Evidence
from rescind_fence.records import history, intent_marks, operations
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys
from rescind_fence.transactions.steps import Add
from rescind_fence.transactions.txn import Txn, each

_PAGE = 256
_NEWS = (EventKind.REPORTED, EventKind.EXAMINED, EventKind.RESOLVED)


async def migrate(store: Store, keys: IntentKeys) -> None:
    while (after := await store.read(keys.partition, intent_marks.calls_marked(keys))) is not None:
        events = await store.read(keys.partition, history.events(keys, after, _PAGE))
        unheard = {event.details["key"]: told for event in events if (told := _unheard(event)) is not None}
        found = await store.read(keys.partition, each([operations.operation(keys, key) for key in unheard]))
        txn = Txn([intent_marks.calls_still_marked(keys, after)])
        for stored in filter(None, found):
            record = replace(stored.record, unheard=unheard[stored.record.key])
            txn.include(operations.save(keys, stored, record))
            txn.write(*(Add(keys.index, member) for member in operations.unanswered_entries(record)))
        txn.write(intent_marks.set_calls_marked(keys, after + _PAGE if len(events) == _PAGE else None))
        await store.commit(keys.partition, txn, essential=False)


def _unheard(event: Event) -> bool | None:
    """None for an event that changes nothing about that."""
    key = event.details.get("key")
    if not (isinstance(key, str) and call_keys.stem_of(key)):
        return None
    if event.kind in (EventKind.ADMITTED, EventKind.REPLAYED):
        return False
    # Only an attempt's own report goes back to its caller.
    return True if event.kind in _NEWS and event.details.get("evidence") != Evidence.REPORTED else None
