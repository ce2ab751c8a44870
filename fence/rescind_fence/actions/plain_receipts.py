"""Reading a plain receipt. The counts and every operation's state come from one read."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions import current_state, receipts
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Archived, Invalid, NotFound
from rescind_fence.model.inbox import Approval
from rescind_fence.model.intents import Revocation
from rescind_fence.model.plain_lines import Verdict
from rescind_fence.model.plain_receipts import GetPlainReceipt, PlainReceipt
from rescind_fence.model.plain_words import Action, Listing, plain
from rescind_fence.model.tokens import Principal
from rescind_fence.records import cleanups, inbox, intents, operations, retention, turns
from rescind_fence.records import plain_receipts as records
from rescind_fence.records import receipts as receipt_records
from rescind_fence.records.ledger import UNSETTLED, Attempt, Bucket, Record
from rescind_fence.rules import plain_receipts as rules
from rescind_fence.rules import receipts as receipt_rules
from rescind_fence.rules import undo
from rescind_fence.rules.retention import last_receipt
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    Query,
    RequestContext,
    build,
    constant,
    each,
    queries,
    together,
    tombstones,
)
from rescind_fence.wire import Page

# Each list has a limit of its own, so what was done never crowds out what is not known.
_LISTS = (
    ((*UNSETTLED, Bucket.NOT_FOUND), 50),
    ((Bucket.COMMITTED, Bucket.COMMITTED_REVERSIBLE, Bucket.COMPENSATED, Bucket.COMPENSATED_REVERSIBLE), 30),
    ((Bucket.NOT_COMMITTED,), 10),
)
_NEVER_BEGUN = 10


@serves(GetPlainReceipt)
async def get(store: Store, ctx: RequestContext, request: GetPlainReceipt) -> PlainReceipt:
    keys = store.intent(ctx.tenant, request.intent)
    try:
        return await _of(store, ctx.principal, keys, await _cause(store, keys, request))
    except Archived:
        with tombstones.checking(None):
            gone = await store.read(keys.partition, retention.tombstone(keys))
        # A tombstone has the counts of its ending, and of no other stop.
        if not gone or request.turn or request.epoch not in (None, gone.cause.epoch):
            raise
        return plain(last_receipt(keys, gone))


async def _cause(store: Store, keys: IntentKeys, request: GetPlainReceipt) -> Revocation:
    cause = None
    if request.epoch or not request.turn:
        cause = await receipts.cause_at(store, keys, request.epoch)
        if not request.turn or (cause.turn and cause.turn.id == request.turn):
            return cause
    query = together(intents.existing_head(keys), turns.turn(keys, request.turn or ""))
    _, turn = await current_state.read(store, keys, query)
    if turn is None or not turn.epoch:
        raise NotFound(f"intent {keys.id!r} has no turn {request.turn!r} that has begun")
    if cause is None and turn.closed_by:
        cause = await receipts.cause_at(store, keys, turn.closed_by)
    elif cause is None:
        # Nothing but a stop of the whole conversation can have ended or paused it.
        head = await store.read(keys.partition, intents.existing_head(keys))
        cause = head.last_revocation
        if cause is None or cause.epoch <= turn.epoch or cause.scope != scopes.ROOT:
            raise NotFound(f"turn {turn.id!r} has not been stopped or followed, so it has no receipt")
    if cause.epoch <= turn.epoch or (cause.turn and cause.turn.id != turn.id):
        raise Invalid(f"the stop at epoch {cause.epoch} is not that of turn {turn.id!r}")
    return replace(cause, turn=cause.turn or turn.ref)


async def _of(store: Store, reader: Principal, keys: IntentKeys, cause: Revocation) -> PlainReceipt:
    query = together(
        receipt_records.tally(keys, cause),
        each([records.listed(keys, cause, buckets, limit) for buckets, limit in _LISTS]),
        intents.state(keys, cause.scope, holds=False),
        together(records.stopped(keys, cause, _NEVER_BEGUN), inbox.newest(keys, _NEVER_BEGUN)),
    )
    tally, (unknown, done, not_done), state, (stopped, asked) = await store.read(keys.partition, query)
    listed = sorted([*unknown.items, *done.items, *not_done.items], key=lambda it: it[1].admitted_at)
    wording = each([_action(reader, keys, *it) for it in listed])
    actions, requests = await store.read(
        keys.partition, together(wording, each(records.requests(keys, asked)))
    )
    approvals = [it for it in reversed(requests) if isinstance(it, Approval) and rules.covers(cause, it)]
    calls = {key: constant(Action(Verdict.STOPPED, effect)) for effect, key in stopped}
    for it in approvals:
        fingerprint = records.asked_fingerprint(it.effect, it.target, it.arguments)
        words = _sentence(reader, keys, it.key, fingerprint, it.effect, it.target)
        calls[it.key] = words.map(partial(Action, rules.unapproved(cause, it, state), it.effect))
    listing = Listing(
        [*actions, *await _never_begun(store, keys, list(calls.items()))],
        all_done=unknown.whole and done.whole,
        all_not_done=not_done.whole,
        more_never_begun=_NEVER_BEGUN in (len(stopped), len(asked)),
        overtaken=rules.overtaken(cause, state),
        stopped_again=rules.stopped_again(cause, state),
        erased=bool(state.head and state.head.erased_at),
    )
    return plain(receipt_rules.receipt(keys.id, cause, tally, Page([])), listing)


def _action(reader: Principal, keys: IntentKeys, record: Record, attempt: Attempt) -> Query[Action]:
    effect, by = attempt.effect, undo.key_for(record.key)
    undoing = together(cleanups.cleanup(keys, by), operations.operation(keys, by))
    arguments = queries.text(keys.values, operations.arguments_field(record.key, attempt)).map(bool)
    return build(
        partial(rules.action, record, attempt),
        _sentence(reader, keys, record.key, attempt.fingerprint, effect.name, effect.target),
        undoing if record.undoing else constant(None),
        arguments if rules.may_undo(record, attempt) else constant(False),
    )


def _sentence(
    reader: Principal, keys: IntentKeys, key: str, fingerprint: str, effect: str, target: str
) -> Query[str]:
    return records.sentence(keys, key, fingerprint) if reader.may_read(effect, target) else constant("")


async def _never_begun(
    store: Store, keys: IntentKeys, calls: Sequence[tuple[str, Query[Action]]]
) -> list[Action]:
    """A key that the ledger lacks now, it lacked when the receipt was counted."""
    if not calls:
        return []
    found = each([together(queries.text(keys.operations, key), action) for key, action in calls])
    return [action for admitted, action in await store.read(keys.partition, found) if not admitted]
