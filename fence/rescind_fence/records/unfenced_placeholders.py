"""Placeholder operations that keep release 0.1 from being certain of work with unfenced abilities.

It sees an operation that is `not_found`, which holds nothing back. This release leaves those out.
"""

from rescind_fence import limits
from rescind_fence.model.operations import EffectSpec, State
from rescind_fence.model.runs import Authority
from rescind_fence.records.ledger import Attempt, Bucket, Record
from rescind_fence.transactions import IntentKeys, Query, codec, index, queries
from rescind_fence.transactions.steps import Add, Put, Write

# No request can name a key with an unprintable character, so no release can rewrite the record.
_PREFIX = "\x1funfenced "
_FAMILY = "stand-in"


def save(keys: IntentKeys, held: Authority, actor: str, scope: str, name: str, now: int) -> list[Write]:
    key = _PREFIX + limits.digest(scope, held.epoch)[:16]
    attempt = Attempt(
        number=1,
        ticket="",
        run=held.run,
        actor=actor,
        version=held.version,
        epoch=held.epoch,
        scope=scope,
        effect=EffectSpec(name, trust_probe=True),
        fingerprint="",
        admitted_at=now,
        state=State.NOT_FOUND,
        detail="an ability outside the gate; what was done with it is not known",
    )
    members = (
        m for family in (Bucket.NOT_FOUND, _FAMILY) for m in index.along(family, scope, held.epoch, key)
    )
    record = Put(keys.operations, key, codec.dump(Record(key, (attempt,))))
    return [record, *(Add(keys.index, member) for member in members)]


def count(keys: IntentKeys, scope: str, epoch: int, since: int) -> Query[int]:
    return queries.count(keys.index, index.at(_FAMILY, scope, since=since, before=epoch))


def is_one(record: Record) -> bool:
    return record.key.startswith(_PREFIX)
