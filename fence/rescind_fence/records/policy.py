"""Policies are kept in the home partition and never change. Each partition knows which is in force."""

from typing import NamedTuple

from rescind_fence.model.intents import Version
from rescind_fence.model.policy import Policy
from rescind_fence.records import inbox_waits
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, Txn, codec, queries
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.jobs import Job
from rescind_fence.transactions.steps import AtMost, Get, Guard, Put

_LATEST = "latest"
_IN_FORCE = "policy"
_FLOOR = "policy-floor"


class InForce(NamedTuple):
    latest: int = 0
    floor: int = 0

    def governing(self, version: Version) -> int:
        return max(version.policy, self.floor)


def policy(tenant: str, version: int | None = None) -> Query[Policy | None]:
    return queries.record(key_names.policies(tenant), str(version or _LATEST), Policy)


def save(home: PartitionKeys, tenant: str, before: int, made: Policy, copy_by: int) -> Txn:
    key, stored = key_names.policies(tenant), codec.dump(made)
    return Txn(
        [AtMost(key, _IN_FORCE, before)],
        [
            Put(key, _IN_FORCE, str(made.version)),
            Put(key, str(made.version), stored),
            Put(key, _LATEST, stored),
            Job("policy", tenant, "", "").schedule(home.jobs, copy_by),
        ],
    )


def copy(partition: PartitionKeys, tenant: str, made: Policy, now: int) -> Txn:
    """Refused only where this version, or a later one, has already arrived."""
    copies = partition.groups(tenant)
    return Txn(
        [AtMost(copies, _IN_FORCE, made.version - 1)],
        [
            Put(copies, _IN_FORCE, str(made.version)),
            Put(copies, _FLOOR, str(made.floor)),
            inbox_waits.review(partition, tenant, now),
        ],
    )


def in_force(partition: PartitionKeys, tenant: str) -> Query[InForce]:
    reads = [Get(partition.groups(tenant), field) for field in (_IN_FORCE, _FLOOR)]
    return Query(reads, lambda found: InForce(*map(int, found)))


def still(keys: IntentKeys, seen: InForce) -> Guard:
    return AtMost(keys.groups, _IN_FORCE, seen.latest)
