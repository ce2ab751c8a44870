"""How fences are stored. Each scope keeps the lowest version and epoch that are still valid.

A run is checked against each scope on its path, so a revocation is a fixed number of writes, however much
work lies beneath it.
"""

from collections.abc import Sequence

from msgspec import Struct

from rescind_fence import scopes
from rescind_fence.model.intents import ENDINGS, Revocation, StopKind
from rescind_fence.transactions import IntentKeys, Query, codec, each, index, one, queries
from rescind_fence.transactions.steps import Add, AtMost, Drop, Equals, Get, Guard, Join, Put, Remove, Write

# Fields of the intent's state, each followed by a scope. The first three stand alone because the
# store's guards cannot see inside the fourth.
_MIN_VERSION = "min-version\0"
_MIN_EPOCH = "min-epoch\0"
_HELD = "held\0"
_FENCE = "fence\0"
_USED = "used\0"
_HOLDS = "hold"
HOLDS_SHOWN = 100


class Fence(Struct, frozen=True, omit_defaults=True):
    scope: str
    # Neither ever falls: that is what makes a stop final for the work it stopped.
    min_version: int = 0
    min_epoch: int = 0
    # The revocation that made versions below `min_version` stale, kept to explain refusals.
    replaced_by: Revocation | None = None
    # The cancel, pause or completion that keeps even new work out, until it is lifted.
    hold: Revocation | None = None
    # The latest version whose work was cancelled or completed, which no later supersede brings back.
    ended_through: int = 0


def along(keys: IntentKeys, scope: str) -> Query[list[Fence]]:
    """The fences that exist on the path to a scope, from the root down."""
    found = each([queries.record(keys.state, _FENCE + s, Fence) for s in scopes.path(scope)])
    return found.map(lambda fences: [fence for fence in fences if fence])


def holds(keys: IntentKeys) -> Query[list[Revocation]]:
    parse = codec.parser(Fence)
    read = Join(keys.index, [index.starting(index.join(_HOLDS, ""))], HOLDS_SHOWN, keys.state, _FENCE)
    return one(read, lambda rows: [hold for _, stored in rows if (hold := parse(stored).hold)])


def passable(keys: IntentKeys, scope: str, version: int, epoch: int) -> list[Guard]:
    """Guards that hold exactly when nothing on the path fences this version and epoch."""
    guards: list[Guard] = []
    for above in scopes.path(scope):
        guards += (
            AtMost(keys.state, _MIN_EPOCH + above, epoch),
            AtMost(keys.state, _MIN_VERSION + above, version),
            Equals(keys.state, _HELD + above, None),
        )
    return guards


def exactly(keys: IntentKeys, scope: str, path: Sequence[Fence]) -> list[Guard]:
    """Guards that hold only if `along` would find these."""
    stored = {fence.scope: codec.dump(fence) for fence in path}
    return [Equals(keys.state, _FENCE + above, stored.get(above)) for above in scopes.path(scope)]


def unmoved(keys: IntentKeys, scope: str, epoch: int) -> list[Guard]:
    """Guards that hold while no revocation on the path is newer than this epoch."""
    return [AtMost(keys.state, _MIN_EPOCH + above, epoch) for above in scopes.path(scope)]


def min_epoch(fences: Sequence[Fence]) -> int:
    return max((fence.min_epoch for fence in fences), default=0)


def min_version(fences: Sequence[Fence]) -> int:
    return max((fence.min_version for fence in fences), default=0)


def ended_through(fences: Sequence[Fence]) -> int:
    return max((fence.ended_through for fence in fences), default=0)


def ended(fences: Sequence[Fence]) -> bool:
    return any(fence.hold and fence.hold.kind in ENDINGS for fence in fences)


def stale(fences: Sequence[Fence], version: int) -> bool:
    """What a version made is no longer what is wanted. Completing the intent leaves it good."""
    return version < min_version(fences)


def fate(fences: Sequence[Fence], version: int) -> StopKind | None:
    """Whether work of a version was ended (`cancelled`), replaced (`superseded`), or is still wanted."""
    if any(version <= fence.ended_through for fence in fences):
        return StopKind.CANCELLED
    return StopKind.SUPERSEDED if stale(fences, version) else None


def save(keys: IntentKeys, fence: Fence) -> list[Write]:
    scope, listed = fence.scope, index.join(_HOLDS, fence.scope)
    return [
        Put(keys.state, _FENCE + scope, codec.dump(fence)),
        Put(keys.state, _MIN_VERSION + scope, str(fence.min_version)),
        Put(keys.state, _MIN_EPOCH + scope, str(fence.min_epoch)),
        Put(keys.state, _HELD + scope, "1") if fence.hold else Drop(keys.state, _HELD + scope),
        Add(keys.index, listed) if fence.hold else Remove(keys.index, listed),
    ]


def use(keys: IntentKeys, scope: str) -> list[Write]:
    return [Put(keys.state, _USED + above, "1") for above in scopes.path(scope)[1:]]


def unused(keys: IntentKeys, scope: str) -> Query[bool]:
    return one(Get(keys.state, _USED + scope), lambda found: scope != scopes.ROOT and not found)


def still_unused(keys: IntentKeys, scope: str) -> Guard:
    return Equals(keys.state, _USED + scope, None)
