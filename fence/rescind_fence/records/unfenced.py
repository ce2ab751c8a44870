"""How abilities outside the gate are stored: once in a scope, under the earliest epoch that had each."""

from rescind_fence import limits, scopes
from rescind_fence.model.unfenced import ARCHIVED_TURNS, OBSERVE_ONLY
from rescind_fence.transactions import IntentKeys, Query, Txn, build, each, index, queries
from rescind_fence.transactions.steps import Add, Equals, Put

_FAMILY, _AGAIN = "unfenced", "unfenced.again"
_OBSERVED, _ARCHIVED = "observed", "archived-turns"
_MARKS = {_OBSERVED: OBSERVE_ONLY, _ARCHIVED: ARCHIVED_TURNS}
# What `names` may find in an intent that has no placeholder among its operations.
MARKED = [index.at(mark, scopes.ROOT) for mark in _MARKS]


def since(keys: IntentKeys, scope: str, name: str) -> Query[int | None]:
    return queries.number(keys.state, index.join(_FAMILY, scope, name))


def save(keys: IntentKeys, scope: str, name: str, before: int | None, epoch: int) -> Txn:
    field = index.join(_FAMILY, scope, name)
    txn = Txn([Equals(keys.state, field, None if before is None else str(before))])
    txn.write(Put(keys.state, field, str(epoch)), Add(keys.index, index.member(_FAMILY, scope, epoch, name)))
    return txn


def save_again(keys: IntentKeys, name: str, epoch: int) -> Add:
    """It was declared under an earlier epoch too. A turn's receipt has just those of its own."""
    return Add(keys.index, index.member(_AGAIN, scopes.ROOT, epoch, name))


def mark_observed(keys: IntentKeys, epoch: int) -> Add:
    """The intent is observe-only in this epoch. A conversation may be fenced again from a later turn."""
    return Add(keys.index, index.member(_OBSERVED, scopes.ROOT, epoch))


def mark_archived_turns(keys: IntentKeys) -> Add:
    """Before every epoch, so that no receipt of one turn has it."""
    return Add(keys.index, index.member(_ARCHIVED, scopes.ROOT, 0))


def names(keys: IntentKeys, scope: str, epoch: int, since: int = 0) -> Query[tuple[str, ...]]:
    """The first few that work in a scope had before an epoch, led by observe-only mode if that applied."""

    families = [_FAMILY, _AGAIN] if since else [_FAMILY]

    def parse(marks: list[int], members: list[str]) -> tuple[str, ...]:
        found = [name for name, marked in zip(_MARKS.values(), marks, strict=True) if marked]
        found += [index.split(member)[3] for member in members]
        return tuple(dict.fromkeys(found))[: limits.LISTED]

    return build(
        parse,
        each(
            [
                queries.count(keys.index, index.at(mark, scopes.ROOT, since=since, before=epoch))
                for mark in _MARKS
            ]
        ),
        queries.members(
            keys.index,
            [index.at(family, scope, since=since, before=epoch) for family in families],
            limits.LISTED,
        ),
    )
