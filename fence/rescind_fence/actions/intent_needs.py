"""Which intents need a person, and what each needs. It reads only the listings of what may be waiting."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from rescind_fence import limits, timestamps
from rescind_fence.actions import current_state
from rescind_fence.actions import failed_undos as failed_undo_actions
from rescind_fence.model.inbox import Approval, InboxRequest, Question, RequestState
from rescind_fence.model.intent_reads import Need, NeedKind
from rescind_fence.model.intents import Intent, Status, StopKind
from rescind_fence.records import failed_undos, inbox, inbox_waits, intent_marks, operations
from rescind_fence.records.ledger import Record
from rescind_fence.rules import inbox as inbox_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, each, index, queries
from rescind_fence.transactions.steps import Span

# How many failed undos, operations in doubt and requests are given for one intent, of each.
_SHOWN = 10
_BATCH = 1000
_REQUESTS = frozenset({NeedKind.APPROVAL, NeedKind.QUESTION, NeedKind.PROPOSAL})
# The listings that are in order of intent.
_BY_INTENT = (
    (intent_marks.STUCK, {NeedKind.BLOCKED}),
    (inbox_waits.span(), _REQUESTS),
    (failed_undos.EVERY, {NeedKind.FAILED_UNDO}),
)


class Candidates(NamedTuple):
    """Intents that may need a person, by id. Each has the keys of some of its operations in doubt."""

    doubts: dict[str, list[str]]
    # Past this id, there are more than were read.
    horizon: str | None


async def candidates(store: Store, tenant: str, kinds: set[NeedKind], after: str, reach: int) -> Candidates:
    found = await asyncio.gather(*(_of(store, p, tenant, kinds, after, reach) for p in store.partitions))
    horizon = min((part.horizon for part in found if part.horizon is not None), default=None)
    merged = {id: keys for part in found for id, keys in part.doubts.items()}
    return Candidates({id: merged[id] for id in sorted(merged) if horizon is None or id <= horizon}, horizon)


async def _of(
    store: Store, partition: PartitionKeys, tenant: str, kinds: set[NeedKind], after: str, reach: int
) -> Candidates:
    if NeedKind.FAILED_UNDO in kinds and not await failed_undo_actions.catch_up(store, partition, tenant):
        return Candidates({}, after)
    # No id has the character \1, so this is past every entry of the intent `after`.
    spans = [Span(f"{span.low}{after}\1", span.high) for span, has in _BY_INTENT if has & kinds]
    reads = [queries.members(partition.intents(tenant), [span], reach) for span in spans]
    listed = await store.read(partition, each(reads)) if reads else []
    lists = [[entry.split("\0")[1] for entry in entries] for entries in listed]
    doubts = await _doubts(store, partition, tenant, after, reach) if NeedKind.DOUBT in kinds else {}
    lists.append(list(doubts))
    horizon = min((ids[-1] for ids in lists if len(ids) == reach), default=None)
    return Candidates({id: doubts.get(id, []) for ids in lists for id in ids}, horizon)


async def _doubts(
    store: Store, partition: PartitionKeys, tenant: str, after: str, reach: int
) -> dict[str, list[str]]:
    """The first intents by id. This listing is in order of time, so all of its entries have to be read."""
    span, found = index.starting(operations.FOR_A_PERSON), defaultdict[str, list[str]](list)
    while True:
        entries = await store.read(partition, queries.members(partition.intents(tenant), [span], _BATCH))
        for entry in entries:
            *_, key, id = entry.split("\0")
            if id > after and len(found[id]) < _SHOWN:
                found[id].append(key)
        found = defaultdict(list, sorted(found.items())[:reach])
        if len(entries) < _BATCH:
            return found
        span = Span(f"({entries[-1]}", span.high)


async def needs(
    store: Store, keys: IntentKeys, intent: Intent, kinds: set[NeedKind], doubts: list[str]
) -> tuple[Need, ...]:
    """As things stand, most serious first."""
    found: list[Need] = []
    if NeedKind.FAILED_UNDO in kinds:
        found += await undos_that_failed(store, keys)
    if doubts:
        stored = await store.read(keys.partition, each([operations.operation(keys, key) for key in doubts]))
        found += [_doubt(op.record) for op in stored if op and op.record.deciding.for_a_person]
    if kinds & _REQUESTS:
        found += await _requests(store, keys, kinds)
    if NeedKind.BLOCKED in kinds and intent.status in (Status.BLOCKED, Status.BLOCKED_BY_POLICY):
        block = next((h for h in intent.holds if h.kind is StopKind.BLOCKED and not h.scope), None)
        about = intent.waiting_for or (block.reason if block else "")
        found.append(Need(NeedKind.BLOCKED, limits.clip(about), block.at if block else None))
    return tuple(found)


async def undos_that_failed(store: Store, keys: IntentKeys) -> list[Need]:
    span, found = failed_undos.span(keys.id), list[Need]()
    listing = keys.partition.intents(keys.tenant)
    while len(found) < _SHOWN:
        if not (entries := await store.read(keys.partition, queries.members(listing, [span], _SHOWN))):
            break
        reads = [failed_undo_actions.failure(keys, index.name_in(entry)) for entry in entries]
        for original, compensation in filter(None, await store.read(keys.partition, each(reads))):
            at = timestamps.to_date(compensation.deciding.admitted_at) if compensation else None
            found.append(Need(NeedKind.FAILED_UNDO, _named(original), at, key=original.key))
        span = Span(f"({entries[-1]}", span.high)
    return found[:_SHOWN]


async def _requests(store: Store, keys: IntentKeys, kinds: set[NeedKind]) -> list[Need]:
    """One that is void or has expired stays listed until the reconciler comes to it, and is passed over."""
    span, found = inbox.OPEN, list[Need]()
    while len(found) < _SHOWN:
        # Few at a time, since an approval has its arguments.
        if not (entries := await store.read(keys.partition, queries.members(keys.index, [span], 2))):
            break
        stored = await store.read(keys.partition, each([inbox.item(keys, e.split("\0")[2]) for e in entries]))
        for item in (one.record for one in stored if one):
            snapshot = await current_state.read(store, keys, inbox.snapshot(keys, item.scope))
            if inbox_rules.as_it_stands(item, snapshot, store.now()).state is RequestState.OPEN:
                found += [need for need in [_request(item)] if need.kind in kinds]
        span = Span(f"({entries[-1]}", span.high)
    return found[:_SHOWN]


def _request(item: InboxRequest) -> Need:
    if isinstance(item, Approval):
        return Need(NeedKind.APPROVAL, f"{item.effect} on {item.target}", item.at, item.id, item.key)
    kind = NeedKind.QUESTION if isinstance(item, Question) else NeedKind.PROPOSAL
    return Need(kind, limits.clip(item.text), item.at, item.id)


def _doubt(record: Record) -> Need:
    return Need(
        NeedKind.DOUBT, _named(record), timestamps.to_date(record.deciding.admitted_at), key=record.key
    )


def _named(record: Record) -> str:
    effect = record.deciding.effect
    return f"{effect.name} on {effect.target}"
