"""Durable queues of work for the reconciler, written in the same transaction as whatever calls for it."""

from enum import IntEnum
from typing import Literal, NamedTuple

from rescind_fence.transactions import index
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys
from rescind_fence.transactions.steps import Add, BringForward, Lower, Remove, Write

# A score is `rank * BAND + due time`, so one sorted set orders by consequence and then by time.
BAND = 2**44

# The due time of a job that sleeps until something brings it forward.
NEVER = BAND - 1

Kind = Literal[
    "operation", "cleanup",  # These wait in a lane. The rest share one queue.
    "revocation", "quiet", "lease", "run", "copy", "triage", "walk",
    "timer", "wake", "restart", "aftermath", "collect",
    "policy", "review", "undone", "remove", "idle", "erase",
]  # fmt: skip


class Rank(IntEnum):
    """The order of the jobs that no target limits. Bulk comes last, so no single stop queues behind it."""

    PROMPT = 0
    FOLLOW_UP = 1
    # The sweep of one member of a group that was stopped.
    MEMBER = 2
    # Behind the sweeps that each of its steps gives rise to.
    WALK = 3
    COLLECT = 4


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

    def bring_forward(self, queue: str, due: int) -> BringForward:
        return BringForward(queue, self.member, due)

    def finish(self, queue: str) -> Remove:
        return Remove(queue, self.member)


class Lane(NamedTuple):
    """Checks queue apart for each of these, so that a slow or failing one holds up no other."""

    tenant: str
    target: str
    effect: str

    @classmethod
    def parse(cls, member: str) -> "Lane":
        return cls._make(member.split("\0"))

    @property
    def member(self) -> str:
        return index.join(*self)

    @property
    def owner(self) -> tuple[str, str]:
        """What limits apply to."""
        return self.tenant, self.target

    def queue(self, partition: PartitionKeys) -> str:
        return partition.checks(*self)

    def schedule(self, partition: PartitionKeys, job: Job, due: int, rank: int) -> list[Write]:
        return [job.schedule(self.queue(partition), due, rank), Lower(partition.lanes, self.member, due)]
