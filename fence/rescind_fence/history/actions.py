"""Reading an intent's history."""

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.groups import current
from rescind_fence.history import records
from rescind_fence.history.model import Event, ReadHistory
from rescind_fence.intents import records as intents
from rescind_fence.store.origin import Origin
from rescind_fence.store.store import Store
from rescind_fence.store.txn import together
from rescind_fence.wire import Page


async def read(store: Store, origin: Origin, request: ReadHistory) -> Page[Event]:
    keys = store.intent(origin.principal.tenant, request.intent)
    query = together(
        intents.existing_head(keys),
        records.skips(keys),
        records.events(keys, request.after, request.limit + 1),
    )
    _, skips, found = await current.read(store, keys, query)
    if skips.jumps:
        found = await store.read(
            keys.partition, records.events(keys, skips.position(request.after), request.limit + 1)
        )
        found = [replace(event, sequence=skips.sequence(event.sequence)) for event in found]
    events = limits.fit(found[: request.limit])
    return Page(events, str(events[-1].sequence) if len(events) < len(found) else None)
