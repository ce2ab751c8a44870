"""The queue. Tasks that share an intent, scope, version, name and rank stand in one line.

A partition lists lines, not tasks. A line has one authority, so a stop is judged once for all of it:
100,000 dead tasks cost a worker one look, and a pause parks them with one write.
"""

from typing import NamedTuple

from rescind_fence import limits, subjects
from rescind_fence.store import index
from rescind_fence.store.agenda import BAND, Job
from rescind_fence.store.keys import IntentKeys, PartitionKeys
from rescind_fence.store.txn import Add, Lower, Remove, Retime, Span, Txn, Write

_PARKED = "parked"
_PRIORITIES = 2 * limits.PRIORITY + 1


def rank(priority: int, speculative: bool) -> int:
    """Lowest first. Any speculative task comes after every other."""
    return speculative * _PRIORITIES + limits.PRIORITY - priority


class Line(NamedTuple):
    intent: str
    scope: str
    version: int
    rank: int
    name: str

    @classmethod
    def parse(cls, member: str, name: str) -> "Line":
        intent, scope, version, rank = member.split("\0")
        return cls(intent, scope, int(version), int(rank), name)

    @classmethod
    def parse_parked(cls, entry: str) -> "Line":
        member, _, name = entry.removeprefix(f"{_PARKED}\0").rpartition("\0")
        return cls.parse(member, name)

    @property
    def member(self) -> str:
        return index.join(self.intent, self.scope, str(self.version), str(self.rank))

    @property
    def speculative(self) -> bool:
        return self.rank >= _PRIORITIES

    def key(self, keys: IntentKeys) -> str:
        return keys.line(index.join(self.member, self.name))

    def join(self, keys: IntentKeys, task: str, due: int) -> Txn:
        txn = Txn(
            writes=[Add(self.key(keys), task, due), Lower(self._ready(keys), self.member, self._floor + due)]
        )
        txn.nudges.add(subjects.work(keys.tenant, self.name))
        return txn

    def retime(self, keys: IntentKeys, no_sooner: int = 0) -> Write:
        """List it by its earliest task. With `no_sooner`, behind the lines that are waiting now."""
        return Retime(self._ready(keys), self.member, self.key(keys), BAND, self._floor, no_sooner)

    def park(self, keys: IntentKeys) -> list[Write]:
        return [Remove(self._ready(keys), self.member), Add(*self._parked(keys))]

    def unpark(self, keys: IntentKeys) -> Txn:
        txn = Txn(writes=[self.retime(keys), Remove(*self._parked(keys))])
        txn.nudges.add(subjects.work(keys.tenant, self.name))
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
    """Have parked lines put back. Those that are still held will be parked again."""
    return Job("wake", tenant, intent, cursor).schedule(partition.chores, now)
