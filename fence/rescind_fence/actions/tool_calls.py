"""Finding the key of a tool call. It reads a few records, however long the intent's history is."""

from functools import partial
from typing import NamedTuple

from rescind_fence.actions import current_state, tool_call_migration
from rescind_fence.actions.registry import serves
from rescind_fence.model.tool_calls import Identified, IdentifyCall
from rescind_fence.records import intent_marks, operations, runs
from rescind_fence.records import tool_calls as records
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules import tool_calls as rules
from rescind_fence.rules.tool_calls import Earlier
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext
from rescind_fence.transactions.txn import Plan, Query, Txn, constant, each, together

# Beyond those that the caller awaits.
_UNANSWERED = 16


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
    stems = dict.fromkeys((request.stem, *request.spellings))
    spans = [span for stem in stems for span in operations.unanswered(stem, held.mandate.task, request.scope)]
    from_id = records.keys_from_id(request) if request.call_id else []
    used: Query[records.Use | None] = records.use(keys, request) if request.call_id else constant(None)
    query = together(
        together(runs.authorization(keys, actor, held, request.scope), intent_marks.calls_marked(keys)),
        together(used, records.count(keys, request)),
        operations.indexed(keys, spans, room),
        each([together(records.retry_of(keys, request, key), records.claimed(keys, key)) for key in from_id]),
    )
    (authorization, unmarked), (use, count), waiting, aliases = await current_state.read(store, keys, query)
    authorized = run_rules.judge(actor, held, authorization) is None
    if authorized and unmarked is not None:
        await tool_call_migration.migrate(store, keys)
        return await _load(store, keys, actor, request)

    claimable = {met: key for key, (met, taken) in zip(from_id, aliases, strict=True) if not taken}
    known = {stored.record.key: stored.record for _, stored in waiting}
    wanted, candidates = [*claimable, *([use.key] if use else [])], list[str]()
    while not (free := [key for key in candidates if key not in known and key not in request.awaited]):
        numbers = range(count + len(candidates), count + 2 * len(candidates) + len(request.awaited) + 2)
        more = [records.numbered(request, number) for number in numbers]
        found = await store.read(keys.partition, each([operations.operation(keys, k) for k in wanted + more]))
        known |= {stored.record.key: stored.record for stored in found if stored}
        wanted, candidates = [], candidates + more
    count += next(at for at, key in enumerate(candidates) if key not in known)
    oldest_first = sorted((stored.record for _, stored in waiting), key=lambda r: r.attempts[0].admitted_at)
    earlier = Earlier(use, [key for key in claimable if key in known], [r.key for r in oldest_first], known)
    return _Found(authorized, earlier, claimable, count, free[0])
