"""The task queue. Tasks that share an intent, scope, version, name and rank form one subqueue.

A partition lists subqueues, not tasks. After a cancel, a worker skips a whole subqueue with one check, and a
pause parks it with one write.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rescind_fence import limits, subjects
from rescind_fence.transactions import IntentKeys, PartitionKeys, Txn, index
from rescind_fence.transactions.jobs import BAND, Job
from rescind_fence.transactions.steps import Add, Lower, Remove, Retime, Span, Write

_PARKED = "parked"
_NEEDS = "needs"
# No name may contain it.
_AND = "\1"
_PRIORITIES = 2 * limits.PRIORITY + 1


def rank(priority: int, speculative: bool) -> int:
    """Lowest first. Any speculative task comes after every other."""
    return speculative * _PRIORITIES + limits.PRIORITY - priority


def queue(name: str, needs: Sequence[str]) -> str:
    """Tasks that need labels queue apart, so that they are in the way of no worker that lacks those."""
    return _AND.join([name, *sorted(set(needs))])


def placements(labels: Sequence[str]) -> list[Span]:
    """In a partition's listing of a tenant: each set of needs that begins with one of these labels."""
    return [index.starting(index.join(_NEEDS, label, "")) for label in labels]


def needs_of(placement: str) -> list[str]:
    return placement.split("\0")[1:-1]


class Subqueue(NamedTuple):
    intent: str
    scope: str
    version: int
    rank: int
    # As `queue` gives it.
    name: str

    @classmethod
    def parse(cls, member: str, name: str) -> "Subqueue":
        intent, scope, version, rank = member.split("\0")
        return cls(intent, scope, int(version), int(rank), name)

    @classmethod
    def parse_parked(cls, entry: str) -> "Subqueue":
        member, _, name = entry.removeprefix(f"{_PARKED}\0").rpartition("\0")
        return cls.parse(member, name)

    @property
    def member(self) -> str:
        return index.join(self.intent, self.scope, str(self.version), str(self.rank))

    @property
    def speculative(self) -> bool:
        return self.rank >= _PRIORITIES

    def key(self, keys: IntentKeys) -> str:
        return keys.subqueue(index.join(self.member, self.name))

    def join(self, keys: IntentKeys, task: str, due: int) -> Txn:
        txn = Txn(
            writes=[Add(self.key(keys), task, due), Lower(self._ready(keys), self.member, self._floor + due)]
        )
        if needs := self.name.split(_AND)[1:]:
            txn.write(Add(keys.partition.intents(keys.tenant), index.join(_NEEDS, *needs, "")))
        txn.wakeups.add(self.wakeup_subject(keys.tenant))
        return txn

    def wakeup_subject(self, tenant: str) -> str:
        return subjects.work(tenant, self.name.partition(_AND)[0])

    def retime(self, keys: IntentKeys, no_sooner: int = 0) -> Write:
        """List it by its earliest task. With `no_sooner`, behind the subqueues that are waiting now."""
        return Retime(self._ready(keys), self.member, self.key(keys), BAND, self._floor, no_sooner)

    def park(self, keys: IntentKeys) -> list[Write]:
        return [Remove(self._ready(keys), self.member), Add(*self._parked(keys))]

    def unpark(self, keys: IntentKeys) -> Txn:
        txn = Txn(writes=[self.retime(keys), Remove(*self._parked(keys))])
        txn.wakeups.add(self.wakeup_subject(keys.tenant))
        return txn

    def drop(self, keys: IntentKeys) -> list[Write]:
        return [Remove(self._ready(keys), self.member), Remove(*self._parked(keys))]

    @property
    def _floor(self) -> int:
        return self.rank * BAND

    def _ready(self, keys: IntentKeys) -> str:
        return keys.partition.ready(keys.tenant, self.name)

    def _parked(self, keys: IntentKeys) -> tuple[str, str]:
        return keys.partition.intents(keys.tenant), index.join(_PARKED, self.member, self.name)


def parked(intent: str) -> Span:
    """In a partition's listing of a tenant: one intent's, or with "" all of them."""
    return index.starting(index.join(_PARKED, intent, "") if intent else index.join(_PARKED, ""))


def wake(partition: PartitionKeys, tenant: str, intent: str, now: int, cursor: str = "") -> Write:
    """Have parked subqueues put back. Those that are still held will be parked again."""
    return Job("wake", tenant, intent, cursor).schedule(partition.jobs, now)
