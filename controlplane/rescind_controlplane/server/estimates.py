"""Estimates how much memory a request may take to serve, before it is decoded."""

import functools
from typing import NamedTuple

from rescind_controlplane.server.load_shedding import LARGE
from rescind_controlplane.server.routes import ROUTES
from rescind_fence import limits
from rescind_fence.model.gateways import Delegate
from rescind_fence.model.groups import ChangeGroup
from rescind_fence.model.intents import Defer, Pause
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.runs import Heartbeat, TellRuns
from rescind_fence.requests import Priority

MIB = limits.KIB * limits.KIB
# A body up to this size is too small to matter, whatever it holds.
SMALL = 8 * limits.KIB
# JSON such as [{},{},...] is this much larger once it is decoded.
_DECODED = 24

# Leases depend on the first two, which carry no user data. The last lasts as long as its effect.
_NEVER_WAIT = frozenset({Heartbeat.method, TellRuns.method, Delegate.method})
# Stops that carry no user data either.
_PLAIN_STOPS = frozenset({Cancel.method, Pause.method, Defer.method, ChangeGroup.method})


class Estimate(NamedTuple):
    # Requests wait only for those of the same pool.
    pool: str
    bytes: int
    # For one that keeps the event loop busy for long: about how many bytes it goes through at its start.
    bulk: int = 0
    stop: bool = False


def of(method: str, size: int) -> Estimate | None:
    """Estimate a request's memory from its method and size. None means that it never waits for memory."""
    return _of(method, size) if method in ROUTES and method not in _NEVER_WAIT else None


@functools.lru_cache(maxsize=1024)
def _of(method: str, size: int) -> Estimate | None:
    request = ROUTES[method].request
    priority, reads = min(request.priority, Priority.WORK), request.reads
    if priority < Priority.WORK and size <= (LARGE if method in _PLAIN_STOPS else SMALL):
        return None
    if reads > MIB:
        return Estimate("listings", reads + _DECODED * size, max(size, LARGE))
    if size > LARGE:
        return Estimate(f"large {priority.name}", reads + _DECODED * size, size, priority is Priority.STOP)
    return Estimate(priority.name, reads + _DECODED * size)
