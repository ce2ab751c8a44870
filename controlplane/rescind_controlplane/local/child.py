"""Child processes that cannot outlive this one, even if it is killed."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, Self

# The shell leaves a watcher in the new process group and then becomes the program. The watcher reads
# a pipe that only we can write to; the kernel closes it when we die, and the watcher kills the group.
_TETHER = (
    """(trap '' TERM INT HUP; read _ <"/dev/fd/$0"; kill -s KILL 0) </dev/null >/dev/null 2>&1 & exec "$@" """
)


class Child:
    def __init__(self, command: Sequence[str | os.PathLike[str]], **popen: Any) -> None:
        popen.setdefault("stdin", subprocess.DEVNULL)
        watched, self._tether = os.pipe()
        try:
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, str(watched), *command],
                pass_fds=[watched],
                start_new_session=True,
                **popen,
            )
        except BaseException:
            os.close(self._tether)
            raise
        finally:
            os.close(watched)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        # Delivery is not instant, and the caller means "it runs no further".
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def stop(self, timeout: float = 10) -> None:
        """Ask it to end, and kill it if it has not in time."""
        self.process.terminate()
        self.thaw()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self._tether >= 0:
            os.close(self._tether)
            self._tether = -1
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            if stream:
                with contextlib.suppress(OSError):
                    stream.close()
