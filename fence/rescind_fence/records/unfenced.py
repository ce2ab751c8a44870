"""How abilities outside the gate are stored: once in a scope, under the earliest epoch that had each."""

from rescind_fence import limits, scopes
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.transactions import IntentKeys, Query, Txn, build, index, queries
from rescind_fence.transactions.steps import Add, Equals, Put

_FAMILY = "unfenced"
_OBSERVED = "observed"


def since(keys: IntentKeys, scope: str, name: str) -> Query[int | None]:
    return queries.number(keys.state, index.join(_FAMILY, scope, name))


def save(keys: IntentKeys, scope: str, name: str, before: int | None, epoch: int) -> Txn:
    field = index.join(_FAMILY, scope, name)
    txn = Txn([Equals(keys.state, field, None if before is None else str(before))])
    txn.write(Put(keys.state, field, str(epoch)), Add(keys.index, index.member(_FAMILY, scope, epoch, name)))
    return txn


def mark_observed(keys: IntentKeys, epoch: int) -> Add:
    """The intent is observe-only in this epoch. A conversation may be fenced again from a later turn."""
    return Add(keys.index, index.member(_OBSERVED, scopes.ROOT, epoch))


def names(keys: IntentKeys, scope: str, epoch: int, since: int = 0) -> Query[tuple[str, ...]]:
    """The first few that work in a scope had before an epoch, led by observe-only mode if that applied."""

    def parse(observed: int, members: list[str]) -> tuple[str, ...]:
        found = [OBSERVE_ONLY] * bool(observed) + [index.split(member)[3] for member in members]
        return tuple(dict.fromkeys(found))[: limits.LISTED]

    return build(
        parse,
        queries.count(keys.index, index.at(_OBSERVED, scopes.ROOT, since=since, before=epoch)),
        queries.members(keys.index, [index.at(_FAMILY, scope, before=epoch)], limits.LISTED),
    )
