"""Reading an intent's history."""

import msgspec
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model.history import Event, ReadHistory
from rescind_fence.records import history as records
from rescind_fence.records import intents
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, together
from rescind_fence.wire import Page

# The first step is short, since an event can be 25 kB. Later ones follow the size of those read so far.
_FIRST_STEP, _LONGEST_STEP = 34, 256
_STEP_BYTES = 256 * limits.KIB


@serves(ReadHistory)
async def read(store: Store, ctx: RequestContext, request: ReadHistory) -> Page[Event]:
    keys = store.intent(ctx.tenant, request.intent)
    found: list[Event] = []
    step = _FIRST_STEP
    while True:
        wanted = min(request.limit + 1 - len(found), step)
        more = await _after(store, keys, found[-1].sequence if found else request.after, wanted)
        found += more
        events = limits.fit(found[: request.limit])
        if len(more) < wanted or len(events) < len(found):
            return Page(events, str(events[-1].sequence) if len(events) < len(found) else None)
        step = min(_STEP_BYTES * len(more) // len(msgspec.json.encode(more)) + 1, _LONGEST_STEP)


async def _after(store: Store, keys: IntentKeys, sequence: int, limit: int) -> list[Event]:
    query = together(intents.existing_head(keys), records.skips(keys), records.events(keys, sequence, limit))
    _, skips, found = await current_state.read(store, keys, query)
    if not skips.jumps:
        return found
    found = await store.read(keys.partition, records.events(keys, skips.position(sequence), limit))
    return [replace(event, sequence=skips.sequence(event.sequence)) for event in found]
