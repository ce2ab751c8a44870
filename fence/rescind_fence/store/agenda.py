"""Durable queues of work for the reconciler, written in the same transaction as whatever calls for it."""

from typing import Literal, NamedTuple

from rescind_fence.store import index
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.txn import Add, Hasten, Remove

# A score is `rank * BAND + due time`, so one sorted set orders by consequence and then by time.
BAND = 2**44

Kind = Literal["revocation", "lease", "run", "operation", "copy", "walk"]


class Job(NamedTuple):
    kind: Kind
    tenant: str
    # An intent and something within it; for a lease, an actor and `session.lease`; or a group.
    owner: str
    name: str

    @classmethod
    def of(cls, kind: Kind, keys: IntentKeys, name: str) -> "Job":
        return cls(kind, keys.tenant, keys.id, name)

    @classmethod
    def parse(cls, member: str) -> "Job":
        return cls._make(member.split("\0"))

    @property
    def member(self) -> str:
        return index.join(*self)

    def schedule(self, queue: str, due: int, rank: int = 0) -> Add:
        return Add(queue, self.member, rank * BAND + due)

    def hasten(self, queue: str, due: int) -> Hasten:
        return Hasten(queue, self.member, due)

    def finish(self, queue: str) -> Remove:
        return Remove(queue, self.member)
