"""Which of a lease's intents a heartbeat must list. A cursor stands in for the others."""

from itertools import islice

from rescind._cancellation.token import Lease
from rescind._connection.renewal import Watched
from rescind_fence import limits
from rescind_fence.model.runs import NO_REVOCATIONS, Cursor, Heartbeat, HeartbeatReply, Since, Watch

# To list so few costs no more than a cursor does.
_FEW_INTENTS, _FEW_RUNS = 4, 64


class LeaseWatch:
    """The runs of an intent that is not due have heard of every stop that came before the cursor."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.runs: dict[str, set[Watched]] = {}
        self._due: set[str] = set()
        # The cursor did not help last time, so the next heartbeat lists everything from the start.
        self.listing = True
        self._cursor: Cursor | None = None
        # Its partition has answered this heartbeat.
        self.heard = False

    def add(self, run: Watched) -> None:
        """The cursor may have passed a stop since the run opened, so it is listed once."""
        self.runs.setdefault(run.intent, set()).add(run)
        self._due.add(run.intent)

    def remove(self, run: Watched) -> None:
        others = self.runs.get(run.intent, set())
        others.discard(run)
        if not others:
            self.runs.pop(run.intent, None)
            self._due.discard(run.intent)

    def add_to(self, request: Heartbeat, room: int) -> None:
        """Add this lease's part to the first request of a heartbeat. It takes a watch to renew a lease."""
        self.heard = False
        few = len(self.runs) <= _FEW_INTENTS and sum(map(len, self.runs.values())) <= _FEW_RUNS
        if few or self.listing:
            self._due.update(self.runs)
        if not few:
            request.since[self.lease.id] = Since(self._cursor, min(len(self.runs), limits.WATCHES))
        renewal = Watch(next(iter(self.runs)), self.lease.id, NO_REVOCATIONS)
        request.watches.extend(self.watches(room) or [renewal])

    def watches(self, most: int | None = None) -> list[Watch]:
        """Of the intents that are due."""
        return [
            Watch(intent, self.lease.id, min(run.heard_through for run in self.runs[intent]))
            for intent in islice(self._due, most)
        ]

    def answered(self, request: Heartbeat, reply: HeartbeatReply) -> None:
        """Call once the runs have been told of what the reply says that they missed."""
        id, self.heard = self.lease.id, True
        self.listing |= reply.changes is None
        if id in request.since:
            self._cursor, changed = (reply.changes or {}).get(id, (None, None))
            self.listing = changed is None
            self._due.update(self.runs if changed is None else filter(self.runs.__contains__, changed))
        if not reply.more:
            listed = (w.intent for w in request.watches if w.lease == id and w.epoch < NO_REVOCATIONS)
            self._due.difference_update(listed)
            if not self._due:
                # A set keeps the size that it once had, and to go through it takes as long.
                self._due = set()
