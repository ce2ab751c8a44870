"""A run's reports that an outage has kept from the ledger, which meanwhile has their calls as under way."""

from collections.abc import Coroutine
from typing import Any
from weakref import WeakKeyDictionary

from rescind._run.state import RunState
from rescind._shared.background import Tasks
from rescind_fence.errors import Unavailable

_late = WeakKeyDictionary[RunState, Tasks]()


def send(state: RunState, delivery: Coroutine[Any, Any, None]) -> None:
    _late.setdefault(state, Tasks()).adopt(state.session.reports.spawn(delivery))


async def delivered(state: RunState) -> None:
    """A tool call that overtook one could be taken for a retry, or be told that its outcome is unknown."""
    if reports := _late.get(state):
        await reports.wait(state.session.caller.timeout)
        if reports:
            raise Unavailable("the gate did not answer, so the tool was not called")
