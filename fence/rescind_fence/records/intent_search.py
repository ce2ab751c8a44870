"""Reading the parts of many intents' heads that a search looks at."""

from collections.abc import Sequence

from msgspec import Struct

from rescind_fence.transactions import PartitionKeys, Query, codec, one
from rescind_fence.transactions.steps import GetEach


class Searched(Struct, frozen=True, gc=False):
    """Of a `Version`. The decoder checks that the rest is JSON, and builds none of it."""

    objective: str
    groups: tuple[str, ...]


class _Head(Struct, frozen=True, gc=False):
    current: Searched


def searched(
    partition: PartitionKeys, tenant: str, ids: Sequence[str], most_bytes: int
) -> Query[list[Searched | None]]:
    """For as many of the leading intents as fit in so many bytes. None for one that has gone."""
    parse, tables = codec.parser(_Head), partition.states(tenant, ids)
    read = GetEach(tables[0], tables, "head", most_bytes)
    return one(read, lambda found: [parse(text).current if text else None for text in found])
