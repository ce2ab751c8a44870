"""A run that does nothing but wait gives up its slot meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rescind._run.state import Holder


@contextmanager
def resting(holder: Holder) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives what to call before each wait. A stop ends the wait, even that of a thread."""
    wakers: set[Callable[[], None]] = set()

    def on_doze(wake: Callable[[], None]) -> None:
        holder.require()
        if not wakers:
            wakers.add(wake)
            holder.on_stop.add(wake)
            holder.resting += 1
            if holder.resting == 1 and holder.on_rest:
                holder.on_rest(True)

    try:
        yield on_doze
    finally:
        if wakers:
            holder.on_stop -= wakers
            holder.resting -= 1
            if not holder.resting and holder.on_rest:
                holder.on_rest(False)
