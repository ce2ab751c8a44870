"""Which operations a model's tool call has asked for, by what a message history keeps of the call."""

from msgspec import Struct

from rescind_fence.transactions import IntentKeys, Query, Stored, codec, index, queries
from rescind_fence.transactions.steps import Equals, Put
from rescind_fence.transactions.txn import Txn


class Link(Struct, frozen=True, array_like=True):
    key: str
    fingerprint: str
    run: str
    version: int
    # How many attempts the operation had before the call asked for admission.
    earlier: int


class Links(Struct, frozen=True, omit_defaults=True):
    """A call has several if its checkpoint was resumed, or if others in its response share its id."""

    links: tuple[Link, ...] = ()
    response: str = ""
    # Older ones have been dropped.
    more: bool = False


def links(keys: IntentKeys, call: str) -> Query[Stored[Links] | None]:
    return queries.stored(keys.values, _field(call), Links)


def save(keys: IntentKeys, call: str, before: Stored[Links] | None, after: Links) -> Txn:
    unchanged = Equals(keys.values, _field(call), before.text if before else None)
    return Txn([unchanged], [Put(keys.values, _field(call), codec.dump(after))])


def _field(call: str) -> str:
    return index.join("call", "links", call)
