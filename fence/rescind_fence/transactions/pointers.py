"""Each event that a transaction adds to a history also gets a pointer in its tenant's feed.

Pointers are worked out from the writes, and are no write themselves. So the journal holds none, and a
restore makes the same ones again.
"""

from collections.abc import Sequence

from rescind_fence.transactions.keys import feed_over
from rescind_fence.transactions.steps import Append, Write

# Begins the kind of a change to a group, the tenant or a hold. The rest is the change's action.
GROUP = "group_"


def of(writes: Sequence[Write]) -> dict[int, tuple[str, str]] | None:
    """The feed and the pointer's text, by the number of the write, which counts from 1 as Lua does."""
    found = {}
    for number, write in enumerate(writes, 1):
        if type(write) is Append and (place := feed_over(write.key)):
            feed, subject, of_group = place
            # The records begin `[1,{"action":"pause"` and `[1,["paused"`.
            words = write.record[:64].split('"', 4)
            found[number] = feed, f"{GROUP}{words[3]} {subject}" if of_group else f"{words[1]} {subject}"
    return found or None
