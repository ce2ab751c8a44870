"""Finding the key of a tool call. It reads a few records, however long the intent's history is."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model import call_keys
from rescind_fence.model.history import Event, EventKind
from rescind_fence.model.operations import Evidence
from rescind_fence.model.tool_calls import Identified, IdentifyCall, numbered
from rescind_fence.records import history, intent_marks, operations, runs
from rescind_fence.records import tool_calls as records
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules import tool_calls as rules
from rescind_fence.rules.tool_calls import Earlier
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, Query, RequestContext, Txn, constant, each, together
from rescind_fence.transactions.steps import Add

# Beyond those that the caller awaits.
_UNANSWERED = 16
_PAGE = 256
_NEWS = (EventKind.REPORTED, EventKind.EXAMINED, EventKind.RESOLVED)


class _Found(NamedTuple):
    authorized: bool
    earlier: Earlier
    # By the key that each stands for, the unclaimed keys that were made from the call's id.
    claimable: dict[str, str]
    # The lowest number that has no operation, and the first key from there that is not awaited either.
    number: int
    free: str


@serves(IdentifyCall)
async def identify(store: Store, ctx: RequestContext, request: IdentifyCall) -> Identified:
    actor, held = ctx.actor, request.authority
    keys = store.intent(ctx.tenant, held.intent)

    def decide(found: _Found, now: int) -> Plan[Identified]:
        key = rules.same_as(request, found.earlier) or found.free
        use = found.earlier.use
        answer = Identified(key, key not in found.earlier.records, not use or use.written != request.written)
        if not found.authorized:
            # The gate will say why not, and put that in the history.
            return Plan(answer)
        txn = Txn([runs.bound(keys, actor, held)], [records.save_count(keys, request, found.number)])
        if request.call_id:
            txn.write(*records.save_use(keys, request, key))
        if key in found.claimable:
            txn.write(records.claim(keys, found.claimable[key]))
        return Plan(answer, txn)

    load = partial(_load, store, keys, actor, request)
    return await store.transact(keys.partition, load, decide, ctx, essential=False)


async def _load(store: Store, keys: IntentKeys, actor: str, request: IdentifyCall) -> _Found:
    held, room = request.authority, len(request.awaited) + _UNANSWERED
    from_id = records.keys_from_id(request) if request.call_id else []
    used: Query[records.Use | None] = records.use(keys, request) if request.call_id else constant(None)
    query = together(
        together(runs.authorization(keys, actor, held, request.scope), intent_marks.calls_marked(keys)),
        together(used, records.count(keys, request)),
        operations.indexed(keys, records.unanswered(request), room),
        each([together(records.retry_of(keys, request, key), records.claimed(keys, key)) for key in from_id]),
    )
    (authorization, unmarked), (use, count), waiting, aliases = await current_state.read(store, keys, query)
    authorized = run_rules.judge(actor, held, authorization) is None
    if authorized and unmarked is not None:
        await _migrate(store, keys)
        return await _load(store, keys, actor, request)

    claimable = {met: key for key, (met, taken) in zip(from_id, aliases, strict=True) if not taken}
    known = {stored.record.key: stored.record for _, stored in waiting}
    wanted, candidates = [*claimable, *([use.key] if use else [])], list[str]()
    while not (free := [key for key in candidates if key not in known and key not in request.awaited]):
        numbers = range(count + len(candidates), count + 2 * len(candidates) + len(request.awaited) + 2)
        more = [numbered(request.stem, held, request.scope, number) for number in numbers]
        found = await store.read(keys.partition, each([operations.operation(keys, k) for k in wanted + more]))
        known |= {stored.record.key: stored.record for stored in found if stored}
        wanted, candidates = [], candidates + more
    count += next(at for at, key in enumerate(candidates) if key not in known)
    oldest_first = sorted((stored.record for _, stored in waiting), key=lambda r: r.attempts[0].admitted_at)
    earlier = Earlier(use, [key for key in claimable if key in known], [r.key for r in oldest_first], known)
    return _Found(authorized, earlier, claimable, count, free[0])


async def _migrate(store: Store, keys: IntentKeys) -> None:
    """Mark the unanswered calls of an intent that was stored without such marks, by reading its history."""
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
    """None for an event that does not change whether its call is unanswered."""
    key = event.details.get("key")
    if not (isinstance(key, str) and call_keys.stem_of(key)):
        return None
    if event.kind in (EventKind.ADMITTED, EventKind.REPLAYED):
        return False
    # Only an attempt's own report goes back to its caller.
    return True if event.kind in _NEWS and event.details.get("evidence") != Evidence.REPORTED else None
