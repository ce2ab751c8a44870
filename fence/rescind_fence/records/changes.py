"""Which of a partition's intents may have been stopped since a cursor, for heartbeats.

Each revocation goes into the outbox, and `txn.lua` keeps the topics of the latest events. Redis itself counts
what the outbox has had, so an event whose topic was not kept, as release 0.1 keeps none, is noticed.
"""

from typing import Any, NamedTuple

from rescind_fence.model.runs import Cursor
from rescind_fence.records import feed, groups
from rescind_fence.transactions import PartitionKeys, Query, build, one, steps


class Progress(NamedTuple):
    generation: int
    # How many events the outbox has had, if Redis can say; and how many of their topics have been noted.
    announced: int | None
    noted: int
    groups_changed_at: int


def progress(partition: PartitionKeys, tenant: str) -> Query[Progress]:
    return build(
        Progress,
        feed.generation(partition),
        one(steps.Added(partition.outbox), lambda found: found[0] if found else None),
        one(steps.Added(partition.topics), lambda found: int(found[1].partition("-")[2]) if found else 0),
        groups.changed_at(partition, tenant),
    )


def between(partition: PartitionKeys, tenant: str, old: Cursor, new: Cursor) -> Query[list[str] | None]:
    """The tenant's intents that have had events. None if some of the topics are gone."""
    ids = [f"0-{number}" for number in range(old.noted + 1, new.noted + 1)]

    def parse(entries: list[Any]) -> list[str] | None:
        if [id for id, _ in entries] != ids:
            return None
        topics = (topic.partition("\0") for _, (_, topic) in entries)
        # The topic of a group's stop names no intent.
        return list({intent for owner, _, intent in topics if owner == tenant and intent})

    return one(steps.Entries(partition.topics, len(ids), ids[0]), parse)
