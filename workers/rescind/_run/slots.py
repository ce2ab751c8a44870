"""A run that does nothing but wait gives up its slot meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rescind._run.state import RunState


@contextmanager
def yielding_slot(run_state: RunState) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives what to call before each wait. A stop ends the wait, even that of a thread."""
    wakers: set[Callable[[], None]] = set()

    def before_wait(wake: Callable[[], None]) -> None:
        run_state.require()
        if not wakers:
            wakers.add(wake)
            run_state.on_stop.add(wake)
            run_state.waits += 1
            if run_state.waits == 1 and run_state.on_idle:
                run_state.on_idle(True)

    try:
        yield before_wait
    finally:
        if wakers:
            run_state.on_stop -= wakers
            run_state.waits -= 1
            if not run_state.waits and run_state.on_idle:
                run_state.on_idle(False)
