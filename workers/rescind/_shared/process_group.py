"""Process groups that cannot outlive this process, even if it is killed."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

from rescind._shared import fork

# The shell leaves a watcher in the new process group and then becomes the program. The watcher reads
# a pipe that only we can write to; the kernel closes it when we die, and the watcher kills the group.
_SCRIPT = (
    """(trap '' TERM INT HUP; read _ <"/dev/fd/$0"; kill -s KILL 0) </dev/null >/dev/null 2>&1 & exec "$@" """
)

Command = Sequence[str | os.PathLike[str]]


class ProcessGroup:
    """Started with `Popen`, since uvloop's own subprocesses leak descriptors into the watcher."""

    def __init__(self, command: Command, pass_fds: Sequence[int] = (), **popen: Any) -> None:
        popen.setdefault("stdin", subprocess.DEVNULL)
        watched, self._pipe = os.pipe()
        self._pid = os.getpid()
        fork.keep_from_children(self)
        try:
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, str(watched), *command],
                pass_fds=[watched, *pass_fds],
                start_new_session=True,
                **popen,
            )
        except BaseException:
            self._close_pipe()
            raise
        finally:
            os.close(watched)

    def descriptors(self) -> list[int]:
        return [self._pipe] if self._pipe >= 0 else []

    def signal_group(self, number: signal.Signals) -> None:
        """While the pipe is open, the watcher keeps the group's id in use, so no other group can have it."""
        if self._pipe >= 0 and self._pid == os.getpid():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)

    def kill_group(self) -> None:
        self.signal_group(signal.SIGKILL)
        self._close_pipe()

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, -1
        if pipe >= 0:
            os.close(pipe)
