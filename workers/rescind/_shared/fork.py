"""What a forked child must leave alone: a connection, and all that hangs on it, belong to one process."""

import os
import signal
import socket
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from rescind_fence.errors import Invalid


class Owner(Protocol):
    def descriptors(self) -> Iterable[int]:
        """Those that it has open now."""


_owners = weakref.WeakSet[Owner]()


def require_process(pid: int) -> None:
    if pid != os.getpid():
        raise Invalid(
            f"this client or run belongs to process {pid}, and cannot be used after a fork; "
            "connect again in the child"
        )


def keep_from_children(owner: Owner) -> None:
    """A copy in a child would hide this process's death from the other end, and take what was sent to it."""
    _owners.add(owner)


def reset_signals_in_children(*numbers: signal.Signals) -> None:
    """For signals that the event loop handles.

    A child would ignore them, and pass them on to its parent's loop. So a process pool could not end its
    workers, and trying to would drain this process.
    """
    masks = threading.local()

    def hold_back() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def reset() -> None:
        # Not in a grandchild, whose parent may have handlers of its own.
        if os.getppid() == pid:
            signal.set_wakeup_fd(-1)
            for number in numbers:
                default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, default)
        let_through()

    pid = os.getpid()
    os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=reset)


def _disown() -> None:
    descriptors = [descriptor for owner in _owners for descriptor in owner.descriptors()]
    _owners.clear()
    if descriptors:
        # Replaced rather than closed, since inherited objects still use the numbers. The far end stays
        # open, or an inherited connection would see it close and connect again.
        near, far = socket.socketpair()
        far.detach()
        with near:
            near.setblocking(False)
            for descriptor in descriptors:
                os.dup2(near.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_disown)
