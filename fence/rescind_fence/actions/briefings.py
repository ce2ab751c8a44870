"""Finding what a new turn's model should be told. It reads a few records, however long the conversation."""

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions.call_outcomes import read_accounts
from rescind_fence.actions.registry import serves
from rescind_fence.model.briefings import Briefing, ReadBriefing
from rescind_fence.model.inbox import Approval
from rescind_fence.model.tokens import Principal
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.records import inbox, operations, runs, turns, unfenced, unfenced_placeholders
from rescind_fence.rules import briefings as rules
from rescind_fence.rules import inbox as inbox_rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules import turns as turn_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    Plan,
    Query,
    RequestContext,
    Stored,
    each,
    index,
    queries,
    together,
)

_OPERATIONS = 24
_APPROVALS = _OPERATIONS
# Whichever turn they are from: those that hold new work back, and those whose outcome no model has had.
_OUTSTANDING = [index.beneath(operations.PREDECESSOR, scopes.ROOT), operations.UNANSWERED]


def signs(keys: IntentKeys) -> Query[tuple[int, list[str]]]:
    """How many operations are outstanding, and the id of the latest request in the inbox."""
    return together(queries.count(keys.index, *_OUTSTANDING, operations.UNFLAGGED), inbox.newest(keys, 1))


async def any_news(
    store: Store, keys: IntentKeys, conversation: turns.Conversation, signs: tuple[int, list[str]]
) -> bool:
    """Whether there may be something to tell. An old approval must not cost every turn a request."""
    outstanding, latest = signs
    if outstanding or conversation.cut_short_from:
        return True
    found = await store.read(keys.partition, inbox.item(keys, latest[0])) if latest else None
    if found is None:
        return False
    # One for a clean-up has an old version, whatever was asked just before it.
    item = found.record
    return item.version >= conversation.previous[1] or (isinstance(item, Approval) and item.aftermath)


@serves(ReadBriefing)
async def read(store: Store, ctx: RequestContext, request: ReadBriefing) -> Briefing:
    held = request.authority
    keys = store.intent(ctx.tenant, held.intent)
    own, stored = await store.read(
        keys.partition, together(runs.run(keys, held.run), turns.conversation(keys))
    )
    run_rules.require_issued(ctx.actor, held, own)
    conversation = stored.record if stored else turns.Conversation()
    (previous, version), since = conversation.previous, conversation.cut_short_from
    cut_short = operations.listed(scopes.ROOT, since, held.epoch + 1) if since else []
    spans = [operations.UNFLAGGED, *_OUTSTANDING], cut_short
    query = together(
        each([operations.indexed(keys, some, 2 * _OPERATIONS) for some in spans if some]),
        runs.run(keys, previous),
        unfenced.names(keys, scopes.ROOT, held.epoch + 1, since),
    )
    found, before, outside = await store.read(keys.partition, query)
    known = {stored.record.key: stored.record for rows in found for _, stored in rows}
    ledger = [r for r in known.values() if r.deciding.run != held.run and not unfenced_placeholders.is_one(r)]
    # One that has outlasted a whole turn must not delay every later message.
    recent = (record for record in ledger if record.deciding.version >= version)
    settling = request.await_operations and any(map(rules.about_to_settle, recent))
    stopping = request.await_run and before is not None and before.record.live
    if settling or stopping:
        return Briefing(settling=settling, stopping=stopping)
    ledger.sort(
        key=lambda record: (
            not (record.unresolved() or record.unacknowledged()),
            -record.deciding.admitted_at,
        )
    )
    shown = sorted(ledger[:_OPERATIONS], key=lambda record: record.deciding.admitted_at)
    more = len(ledger) > len(shown) or any(len(rows) == 2 * _OPERATIONS for rows in found)
    accounts = await read_accounts(store, keys, ctx, shown)
    approvals = await _unused_approvals(store, keys, ctx.principal, version) if version else []

    def hand_over(found: Stored[turns.Conversation] | None, now: int) -> Plan[None]:
        txn = turn_rules.hand_over(keys, found, held.run)
        return Plan(None, txn if txn.writes else None)

    guess = hand_over(stored, store.now())
    await store.transact(keys.partition, turns.conversation(keys), hand_over, ctx, guess=guess)
    abilities = [name for name in outside if name != OBSERVE_ONLY] if since else []
    return rules.briefing(accounts, more, approvals, abilities)


async def _unused_approvals(
    store: Store, keys: IntentKeys, reader: Principal, version: int
) -> list[Approval]:
    """The latest requests from this version on, oldest first, whose calls have not been made since."""
    query = together(inbox.newest(keys, _APPROVALS), inbox.snapshot(keys, scopes.ROOT))
    ids, snapshot = await store.read(keys.partition, query)
    if not ids:
        return []
    found = await store.read(keys.partition, each([inbox.item(keys, id) for id in ids]))
    items = [stored.record for stored in found if stored]
    asked = [
        a for a in reversed(items) if isinstance(a, Approval) and a.version >= version and not a.aftermath
    ]
    latest = list({approval.key: approval for approval in asked}.values())
    ledger = await store.read(keys.partition, each([operations.operation(keys, a.key) for a in latest]))
    unused = (
        inbox_rules.as_it_stands(approval, snapshot, store.now())
        for approval, stored in zip(latest, ledger, strict=True)
        if not (stored and any(attempt.version >= approval.version for attempt in stored.record.attempts))
    )
    return [a if reader.may_use(a.effect, a.target) else replace(a, arguments={}) for a in unused]
