"""Summaries, which let a group's receipt count members that did nothing without reading them.

A member has at most one summary in each of its groups. It is an entry in the tenant's listing, where equal
summaries sort together, so one range counts them. The member's own index has a copy, by which whatever makes
a summary untrue removes it in the same transaction. A member that has none is read.

A summary holds only in the era in which it was made. A new era begins when a partition is restored, or is
written to by a release that removes no summaries; see `txn.lua`.
"""

from collections.abc import Sequence

from rescind_fence import limits
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, Txn, index, queries, together
from rescind_fence.transactions.steps import Add, Empty, Increment, Remove, Span, Write

_SUMMARY = "summary"
_OWN = index.starting(index.join(_SUMMARY, ""))
_ERAS_ENDED = "eras-ended"
# In place of a stop's name, for a summary that was made with the intent.
UNUSED = "unused"


def era(partition: PartitionKeys, tenant: str) -> Query[int]:
    parts = queries.number(partition.continuity, "era"), queries.number(partition.groups(tenant), _ERAS_ENDED)
    return together(*parts).map(lambda found: (found[0] or 0) + (found[1] or 0))


def end_era(keys: IntentKeys) -> Write:
    """Give up all of the tenant's summaries in the partition, and any that are being made."""
    return Increment(keys.groups, _ERAS_ENDED, 1)


def prefix(group: str, era: int, stop: str) -> str:
    """Begins each summary that a group has for one stop. What the summary says comes next."""
    return index.join(_SUMMARY, group, f"{era:x}", stop, "")


def group_of(summary: str) -> str:
    return summary.split("\0")[1]


def said_by(summary: str) -> str:
    return summary.rpartition("\0")[2]


def of(keys: IntentKeys) -> Query[list[str]]:
    return queries.members(keys.index, [_OWN], limits.GROUPS + 1)


def add(keys: IntentKeys, summary: str) -> list[Write]:
    return [Add(keys.index, summary), Add(_listing(keys), index.join(summary, keys.id))]


def remove(keys: IntentKeys, seen: Sequence[str], untrue: Sequence[str] | None = None) -> Txn:
    """Remove some of the summaries that were seen, or else all. It is refused if there is now another."""
    txn = Txn([Empty(keys.index, _OWN, seen)])
    for summary in seen if untrue is None else untrue:
        txn.write(Remove(keys.index, summary), Remove(_listing(keys), index.join(summary, keys.id)))
    return txn


def first_after(partition: PartitionKeys, tenant: str, start: str, before: str | None) -> Query[str | None]:
    """Of the summaries with the prefix `start`, the one that follows `before`, however many have that."""
    low, high = index.starting(start)
    span = Span(f"[{before}\1" if before else low, high)
    found = queries.members(partition.intents(tenant), [span], 1)
    return found.map(lambda entries: entries[0].rpartition("\0")[0] if entries else None)


def members_with(summary: str) -> str:
    """Begins the entry of each member that has the summary. The rest is its id."""
    return index.join(summary, "")


def _listing(keys: IntentKeys) -> str:
    return keys.partition.intents(keys.tenant)
