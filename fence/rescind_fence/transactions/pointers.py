"""Each event that a transaction adds to a history also gets a pointer in its tenant's feed.

Pointers are worked out from the writes, and are no write themselves. So the journal holds none, and a
restore makes the same ones again. Each has its origin, which is its write's place in the journal.
"""

from collections.abc import Sequence

from rescind_fence.transactions.keys import feed_over
from rescind_fence.transactions.steps import Append, Write

# Begins the kind of a change to a group, the tenant or a hold. The rest is the change's action.
GROUP = "group_"


# A transaction's position, and the number of a write in it, which counts from 1 as Lua does.
Origin = tuple[int, int]


def of(writes: Sequence[Write], origins: Sequence[Origin] = ()) -> dict[int, tuple[str | int, ...]] | None:
    """By the number of the write: the feed, the pointer's text and, for a replayed write, its origin."""
    found: dict[int, tuple[str | int, ...]] = {}
    for number, write in enumerate(writes, 1):
        if type(write) is Append and (place := feed_over(write.key)):
            feed, subject, of_group = place
            # The records begin `[1,{"action":"pause"` and `[1,["paused"`.
            words = write.record[:64].split('"', 4)
            text = f"{GROUP}{words[3]} {subject}" if of_group else f"{words[1]} {subject}"
            found[number] = (feed, text, *origins[number - 1]) if number <= len(origins) else (feed, text)
    return found or None
