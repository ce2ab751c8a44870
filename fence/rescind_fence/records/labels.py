"""The labels that workers have lately opened runs with, kept so that a hold's spelling can be checked."""

from collections.abc import Sequence

from rescind_fence.transactions import PartitionKeys, Query, one
from rescind_fence.transactions.steps import Add, Prune, Score, Unexpired, Write

_KEPT = 24 * 3_600_000


def note(partition: PartitionKeys, tenant: str, labels: Sequence[str], now: int) -> list[Write]:
    if not labels:
        return []
    key = _key(partition, tenant)
    return [Prune(key), *(Add(key, label, now + _KEPT) for label in labels)]


def latest(partition: PartitionKeys, tenant: str, limit: int) -> Query[list[str]]:
    return one(Unexpired(_key(partition, tenant), limit), list)


def seen(partition: PartitionKeys, tenant: str, label: str, now: int) -> Query[bool]:
    return one(Score(_key(partition, tenant), label), lambda until: float(until) > now)


def _key(partition: PartitionKeys, tenant: str) -> str:
    return partition.key("labels", tenant)
