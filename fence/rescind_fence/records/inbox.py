"""How inbox requests are stored. They hold users' values, so they are beside the ledger and not in it."""

from typing import Any, NamedTuple

from rescind_fence import subjects, timestamps
from rescind_fence.model.inbox import Approval, InboxRequest, RequestState
from rescind_fence.records import effect_holds, fences, inbox_waits, intents
from rescind_fence.records import policy as policy_records
from rescind_fence.transactions import IntentKeys, Query, Stored, Txn, build, codec, index, queries
from rescind_fence.transactions.steps import Add, Before, Clear, Empty, Equals, Guard, Join, Put, Span

_ITEM = "matter:"
_SECRETS = "approval-secrets:"
_EXPIRY = "approved-until\0"
# In an intent's index; the open ones also in its partition's listing. Each goes on with an age and an id.
OPEN = index.starting("inbox\0")
EVERY = index.starting("matter\0")
_ANY: Any = InboxRequest


class InboxSnapshot(NamedTuple):
    """What decides whether an inbox request is still valid."""

    head: intents.Head
    path: list[fences.Fence]
    policy: policy_records.InForce


def snapshot(keys: IntentKeys, scope: str) -> Query[InboxSnapshot]:
    policy = policy_records.in_force(keys.partition, keys.tenant)
    return build(InboxSnapshot, intents.existing_head(keys), fences.along(keys, scope), policy)


def as_seen(keys: IntentKeys, seen: InboxSnapshot) -> list[Guard]:
    return [
        intents.unchanged(keys, seen.head),
        intents.in_time(keys),
        policy_records.still(keys, seen.policy),
    ]


def item(keys: IntentKeys, id: str) -> Query[Stored[InboxRequest] | None]:
    return queries.stored(keys.values, _ITEM + id, _ANY)


def newest(keys: IntentKeys, limit: int) -> Query[list[str]]:
    """The ids of an intent's latest requests, whatever their state."""
    return queries.members(keys.index, [EVERY], limit).map(lambda found: [e.split("\0")[2] for e in found])


def unchanged(keys: IntentKeys, id: str, seen: Stored[Any] | None) -> Guard:
    return Equals(keys.values, _ITEM + id, seen.text if seen else None)


def approval_for(keys: IntentKeys, digest: str) -> Query[Stored[Approval] | None]:
    """The latest request about one exact call."""
    read = Join(keys.index, [_about(digest)], 1, keys.values, _ITEM)
    return queries.first(read, codec.stored_parser(Approval))


def secrets_for(keys: IntentKeys, digest: str) -> Query[str]:
    """A digest of the secrets of that request's call. It is kept apart, since answers have the request."""
    return queries.text(keys.values, _SECRETS + digest).map(lambda found: found or "")


def save_secrets(keys: IntentKeys, digest: str, secrets: str) -> Put:
    return Put(keys.values, _SECRETS + digest, secrets)


def make_latest(keys: IntentKeys, made: Approval, before: Approval | None) -> Txn:
    span, stem = _about(made.digest), index.join("approval", made.digest, "")
    guard = Empty(keys.index, span, [stem + before.id] if before else [])
    return Txn([guard], [Clear(keys.index, span), Add(keys.index, stem + made.id)])


def in_date(keys: IntentKeys, approval: Stored[Approval]) -> list[Guard]:
    """On the store's own clock."""
    return [unchanged(keys, approval.record.id, approval), Before(keys.state, _EXPIRY + approval.record.id)]


def save(keys: IntentKeys, stored: Stored[Any] | None, after: InboxRequest, now: int) -> Txn:
    id, before = after.id, stored.record if stored else None
    txn = Txn([unchanged(keys, id, stored)], [Put(keys.values, _ITEM + id, codec.dump(after))])
    txn.write(*index.changes(keys.index, _entries(before), _entries(after)))
    txn.write(
        *index.changes(keys.partition.intents(keys.tenant), _listed(keys, before), _listed(keys, after))
    )
    expires = timestamps.from_date(after.expires) if after.expires else None
    if after.state is RequestState.APPROVED:
        txn.write(Put(keys.state, _EXPIRY + id, str(expires)))
    if due := now if before else expires:
        txn.write(inbox_waits.review(keys.partition, keys.tenant, due, keys.id, id))
    txn.wakeups.add(subjects.request_news(keys.tenant, keys.id, id))
    return txn


def _about(digest: str) -> Span:
    return index.starting(index.join("approval", digest, ""))


def _place(seen: InboxRequest) -> str:
    return index.join(index.age(timestamps.from_date(seen.at)), seen.id, seen.intent)


def _entries(seen: InboxRequest | None) -> set[str]:
    if seen is None:
        return set()
    entries = {index.join("matter", _place(seen))}
    if seen.state is RequestState.OPEN:
        entries.add(index.join("inbox", _place(seen)))
    if isinstance(seen, Approval) and seen.hold is not None and seen.state is RequestState.OPEN:
        entries.add(effect_holds.entry(seen.hold, _ITEM + seen.id))
    return entries


def _listed(keys: IntentKeys, seen: InboxRequest | None) -> set[str]:
    if seen is None or seen.state is not RequestState.OPEN:
        return set()
    return {index.join("inbox", _place(seen)), inbox_waits.entry(keys, seen.id)}
