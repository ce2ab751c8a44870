"""Process groups that cannot outlive this process, even if it is killed."""

import contextlib
import os
import signal
from collections.abc import Sequence

# The shell leaves a watcher in the new process group and then becomes the program. The watcher reads
# a pipe that only we can write to; the kernel closes it when we die, and the watcher kills the group.
_SCRIPT = (
    """(trap '' TERM INT HUP; read _ <"/dev/fd/$0"; kill -s KILL 0) </dev/null >/dev/null 2>&1 & exec "$@" """
)

Command = Sequence[str | os.PathLike[str]]


class Tether:
    """Start `command` in a new session, passing it the descriptor `watched`."""

    def __init__(self, command: Command) -> None:
        self._open = list(os.pipe())
        self.watched = self._open[0]
        self.command = ["/bin/sh", "-c", _SCRIPT, str(self.watched), *(os.fsdecode(part) for part in command)]

    def signal(self, leader: int, number: signal.Signals) -> None:
        """Until the tether is cut the watcher keeps the group's id in use, so no other group can have it."""
        if self._open:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader, number)

    def cut(self) -> None:
        while self._open:
            os.close(self._open.pop())
