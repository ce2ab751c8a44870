"""The erased intents that a conversation was in before. They keep their turns and operations until archived.

Nothing can be begun under an erased intent, so what is read from one needs no guard.
"""

from rescind_fence.transactions import IntentKeys, Query, index, queries
from rescind_fence.transactions.steps import Add, Empty, Guard, Write

_FOLLOWS = "follows\0"
_ALL = index.starting(_FOLLOWS)


def follow(keys: IntentKeys, erased: str) -> Write:
    return Add(keys.index, _FOLLOWS + erased)


def followed(keys: IntentKeys) -> Query[list[str]]:
    found = queries.members(keys.index, [_ALL], 2**31)
    return found.map(lambda entries: [entry.removeprefix(_FOLLOWS) for entry in entries])


def follows_none(keys: IntentKeys) -> Guard:
    return Empty(keys.index, _ALL)
