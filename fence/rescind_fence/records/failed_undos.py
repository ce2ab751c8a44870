"""Operations whose undo has failed, and that nobody has dealt with. A reader checks that each still is so."""

from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, index, one, queries
from rescind_fence.transactions.steps import Add, Lower, Put, Remove, Score, Span, Write

# In a partition's listing of a tenant. Each entry goes on with the intent's id and the operation's key.
_PREFIX = "undo-failed\0"
EVERY = index.starting(_PREFIX)
# Release 0.1 did not list them, so its operations are looked through once. These say when this release
# first made an intent for a tenant, and how far the look through what is older has got.
_SINCE = "failed-undos-since"
_CAUGHT_UP = "failed-undos-listed"
ALL = "all"


def mark(keys: IntentKeys, key: str, *, failed: bool) -> Write:
    entry = _PREFIX + index.join(keys.id, key)
    return (Add if failed else Remove)(keys.partition.intents(keys.tenant), entry)


def span(intent: str) -> Span:
    return index.starting(_PREFIX + index.join(intent, ""))


def listed_from(keys: IntentKeys, now: int) -> Write:
    return Lower(keys.partition.key(_SINCE), keys.tenant, now)


def listed_since(partition: PartitionKeys, tenant: str) -> Query[int]:
    return one(Score(partition.key(_SINCE), tenant), lambda at: int(float(at)) if at else index.EVER)


def caught_up(partition: PartitionKeys, tenant: str) -> Query[str | None]:
    """The last entry of the listing of operations that has been looked at, or `ALL`."""
    return queries.text(partition.groups(tenant), _CAUGHT_UP)


def set_caught_up(partition: PartitionKeys, tenant: str, through: str) -> Write:
    return Put(partition.groups(tenant), _CAUGHT_UP, through)
