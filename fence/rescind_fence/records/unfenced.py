"""How abilities outside the gate are stored: once in a scope, under the earliest epoch that had each."""

from rescind_fence import limits
from rescind_fence.transactions import IntentKeys, Query, Txn, index, one, queries
from rescind_fence.transactions.steps import Add, Equals, Members, Put

_FAMILY = "unfenced"


def since(keys: IntentKeys, scope: str, name: str) -> Query[int | None]:
    return queries.number(keys.state, index.join(_FAMILY, scope, name))


def save(keys: IntentKeys, scope: str, name: str, before: int | None, epoch: int) -> Txn:
    field = index.join(_FAMILY, scope, name)
    txn = Txn([Equals(keys.state, field, None if before is None else str(before))])
    txn.write(Put(keys.state, field, str(epoch)), Add(keys.index, index.member(_FAMILY, scope, epoch, name)))
    return txn


def names(keys: IntentKeys, scope: str, epoch: int) -> Query[tuple[str, ...]]:
    """The first few that work in a scope had before an epoch."""
    read = Members(keys.index, [index.at(_FAMILY, scope, before=epoch)], limits.LISTED)
    return one(read, lambda members: tuple(dict.fromkeys(index.split(member)[3] for member in members)))
