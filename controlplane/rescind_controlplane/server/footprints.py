"""How much memory serving a request may take, judged before it is decoded."""

from typing import NamedTuple

from rescind_controlplane.server.load_shedding import LARGE
from rescind_controlplane.server.routes import ROUTES
from rescind_fence import limits
from rescind_fence.model.artifacts import GetArtifact, ListArtifacts
from rescind_fence.model.checkpoints import ListKept, Recall, Receive
from rescind_fence.model.gateways import Delegate
from rescind_fence.model.groups import ChangeGroup, ListPaused
from rescind_fence.model.history import ReadHistory
from rescind_fence.model.inbox import ListInbox
from rescind_fence.model.intents import Defer, GetIntent, ListIntents, Pause
from rescind_fence.model.notes import ReadNotes
from rescind_fence.model.operations import GetOperation, ListOperations, SearchOperations
from rescind_fence.model.packets import GetPacket, GetProgress
from rescind_fence.model.policy import GetPolicy, RehearsePolicy
from rescind_fence.model.receipts import Cancel, PreviewGroup, ReadGroupReceipt
from rescind_fence.model.runs import Heartbeat, TellRuns
from rescind_fence.model.tasks import GetTask, ListTasks
from rescind_fence.store.fair_queue import Urgency

MIB = limits.KIB * limits.KIB
# A body up to this size is of no account, whatever it holds.
BRIEF = 8 * limits.KIB
# JSON such as [{},{},...] is this much larger once it is decoded.
_DECODED = 24
_USUAL = 512 * limits.KIB

_VALUES = (GetIntent, Recall, Receive, GetTask, GetOperation, GetArtifact, GetPolicy, ReadHistory)
_PAGES = (ListIntents, ListTasks, ListInbox, ListOperations, SearchOperations, ListArtifacts, ListPaused)
_SURVEYS = (ListKept, GetPacket, PreviewGroup, ReadGroupReceipt, RehearsePolicy)
# What each reads from Redis, if the records are as large as the limits allow.
_READS = {
    **{request.method: MIB for request in _VALUES},
    **{request.method: 8 * MIB for request in (*_PAGES, ReadNotes, GetProgress)},
    **{request.method: 16 * MIB for request in _SURVEYS},
}
# Leases hang on the first two, which hold no document. The last waits for as long as its effect takes.
_NEVER_WAIT = frozenset({Heartbeat.method, TellRuns.method, Delegate.method})
# Stops that hold no document either.
_HALTS = frozenset({Cancel.method, Pause.method, Defer.method, ChangeGroup.method})


class Footprint(NamedTuple):
    # Requests wait only for those of the same pool.
    pool: str
    bytes: int
    # For one that keeps the event loop busy for long: about how many bytes it goes through at its start.
    bulk: int = 0
    stop: bool = False


def of(method: str, size: int) -> Footprint | None:
    """None for what is served at once."""
    if (route := ROUTES.get(method)) is None or method in _NEVER_WAIT:
        return None
    urgency, reads = min(route.urgency, Urgency.WORK), _READS.get(method, _USUAL)
    if urgency < Urgency.WORK and size <= (LARGE if method in _HALTS else BRIEF):
        return None
    if reads > MIB:
        return Footprint("listings", reads + _DECODED * size, max(size, LARGE))
    if size > LARGE:
        return Footprint(f"large {urgency.name}", reads + _DECODED * size, size, urgency is Urgency.STOP)
    return Footprint(urgency.name, reads + _DECODED * size)
