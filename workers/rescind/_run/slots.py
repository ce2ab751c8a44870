"""A task that is only waiting gives up its worker slot, so that another task can run meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rescind._run.state import RunState


@contextmanager
def yielding_slot(state: RunState) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives what to call before each wait. A stop ends the wait, even that of a thread."""
    wakers: set[Callable[[], None]] = set()

    def before_wait(wake: Callable[[], None]) -> None:
        state.require()
        if not wakers:
            wakers.add(wake)
            state.on_stop.add(wake)
            state.waits += 1
            if state.waits == 1 and state.on_idle:
                state.on_idle(True)

    try:
        yield before_wait
    finally:
        if wakers:
            state.on_stop -= wakers
            state.waits -= 1
            if not state.waits and state.on_idle:
                state.on_idle(False)
