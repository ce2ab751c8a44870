"""How far a partition has got and whether it is verified; and which intents a loss has put in doubt.

`txn.lua` writes `position`, `left_at`, `era`, `witness` and `verified_on`, and reads `primary`, `closed` and
`accounted:`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from rescind_fence.transactions import IntentKeys, PartitionKeys, positions, queries, steps
from rescind_fence.transactions.txn import Query, one, together

# Closes a partition for the moments in which waiting cancels are made and workers declare their operations.
RECOVERING = "it is being recovered"
GAP = (
    "Redis is behind, and the journal does not reach back to it. Restore a newer backup, "
    "or go on without what is missing: rescind recover --accept-loss"
)
DIVERGED = (
    "Redis has lost writes and has taken others in their place, so the journal cannot be applied to it. "
    "Empty Redis or restore a backup, and the journal will bring it up to date"
)
# Of the reasons for closing, this one does not prove a loss.
SHORT = (
    "the journal has lost data, so it cannot show whether Redis has too. "
    "Say which: rescind recover --nothing-lost, or --accept-loss"
)
# Nor does this one.
UNHEARD = (
    "Redis may have gone back, and a replica of the control plane is not there to say whether it had "
    "answered a stop as unjournalled. Make any such stops again, and then: rescind recover --nothing-lost"
)

_LOST = (
    "These stops were acknowledged without the journal, and have been lost. "
    "Make them again, and then run `rescind recover --accept-loss`: "
)
_LOST_CHARACTERS = 800

_DOUBT = "doubt"


class Continuity(Struct, frozen=True):
    """A partition's continuity hash. Each attribute from `primary` on is named for its field in Redis."""

    # Redis's replication id and identity, as in `Replication`: now, and when the partition was last verified.
    actual: str
    identity: str
    primary: str
    verified_on: str
    position: int
    # The last position that the journal was known to have, and its page's place in the stream.
    journalled: int
    page: int
    # The highest position that a replica had seen and this Redis lacks.
    witness: int
    closed: str
    incarnation: int
    # What the comparison under way has found: that Redis was "behind", or the journal "short".
    finding: str
    # "some" or "all" while those intents have yet to be marked with a loss.
    loss: str
    # An admin's, until recovery has acted on it.
    ruling: str

    @property
    def verified(self) -> bool:
        return self.primary == self.actual

    @property
    def needs_admin(self) -> bool:
        return self.closed not in ("", RECOVERING) and not self.ruling


def continuity(partition: PartitionKeys) -> Query[Continuity]:
    types, names = Continuity.__annotations__, Continuity.__struct_fields__[2:]

    def parse(found: Sequence[Any]) -> Continuity:
        primary, values = found
        fields: list[Any] = [
            types[name](value) if value else types[name]() for name, value in zip(names, values, strict=True)
        ]
        return Continuity(*primary, *fields)

    return Query([steps.Primary(partition.continuity), steps.Values(partition.continuity, names)], parse)


def lost_stops(stops: list[str], closed: str) -> str:
    """Why a partition is closed, with any that were named already."""
    named = closed.removeprefix(_LOST).split("; ") if closed.startswith(_LOST) else []
    why = _LOST + "; ".join(dict.fromkeys([*named, *stops]))
    more = "... The replicas' logs name them all."
    return why if len(why) <= _LOST_CHARACTERS else why[:_LOST_CHARACTERS] + more


def note(partition: PartitionKeys, **fields: str | int) -> list[steps.Write]:
    """An empty value removes its field."""
    key = partition.continuity
    return [
        steps.Put(key, name, str(value)) if value else steps.Drop(key, name) for name, value in fields.items()
    ]


def still(partition: PartitionKeys, **fields: str | int) -> list[steps.Guard]:
    return [
        steps.Equals(partition.continuity, name, str(value) if value else None)
        for name, value in fields.items()
    ]


def ending(partition: PartitionKeys, generation: int, which: str) -> Query[int | None]:
    """For a generation that is over: how far it was `kept`, or how far its losses are `accounted` for."""
    return queries.number(partition.continuity, f"{which}:{generation}")


def end(partition: PartitionKeys, kept: int, *, lossy: bool) -> list[steps.Write]:
    generation = positions.generation(kept)
    accounted = positions.start(generation + 1) if lossy else kept
    return note(partition, **{f"kept:{generation}": str(kept), f"accounted:{generation}": str(accounted)})


def floor(partition: PartitionKeys) -> Query[int]:
    """Every epoch that a loss may have taken is below this."""
    return one(steps.Get(partition.continuity, "incarnation"), lambda found: int(found) * positions.STRIDE)


def at_floor(partition: PartitionKeys, seen: int) -> steps.Guard:
    return steps.AtMost(partition.continuity, "incarnation", seen // positions.STRIDE)


def in_generation(partition: PartitionKeys, position: int) -> steps.Guard:
    return steps.AtMost(
        partition.continuity, "position", positions.start(positions.generation(position) + 1) - 1
    )


def waiting_cancels(partition: PartitionKeys) -> str:
    return partition.key("waiting-cancels")


def cancels_made(partition: PartitionKeys) -> Query[str | None]:
    """The journal's cursor for the last of its waiting cancels that has been made."""
    return queries.text(partition.continuity, "cancels_made")


class LastStamp(NamedTuple):
    at: int
    # It has been in Redis's memory, append-only file or replication stream ever since.
    unbroken: bool
    # The addresses of replicas that Redis has had lately. Any of them could have been promoted.
    replicas: list[str]


def last_stamp(partition: PartitionKeys) -> Query[LastStamp]:
    found = together(
        one(steps.Stamped(partition.key("stamp")), list),
        one(steps.Ranked(_followers(partition), 0, 100), list),
    )
    return found.map(lambda both: LastStamp(int(both[0][0] or 0), both[0][1], both[1]))


def stamp(
    partition: PartitionKeys, replicas: Iterable[str], until: int, *, forgetting: bool
) -> list[steps.Write]:
    """`forgetting` drops the replicas whose time has passed."""
    kept = (steps.Add(_followers(partition), address, until) for address in replicas)
    return [steps.Stamp(partition.key("stamp")), *kept, *[steps.Prune(_followers(partition))] * forgetting]


def forget_replicas(partition: PartitionKeys) -> steps.Write:
    return steps.Delete(_followers(partition))


def _followers(partition: PartitionKeys) -> str:
    return partition.key("followers")


def doubt(keys: IntentKeys) -> Query[int | None]:
    """Admissions may be missing from the account of any revocation after this epoch."""
    return queries.number(keys.state, _DOUBT)


def set_doubt(keys: IntentKeys, epoch: int) -> steps.Write:
    return steps.Put(keys.state, _DOUBT, str(epoch))
