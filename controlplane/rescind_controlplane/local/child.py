"""Child processes that cannot outlive this one, even if it is killed."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, Self

from rescind._tether import Tether


class Child:
    def __init__(self, command: Sequence[str | os.PathLike[str]], **popen: Any) -> None:
        popen.setdefault("stdin", subprocess.DEVNULL)
        tether = self._tether = Tether(command)
        try:
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                tether.command, pass_fds=[tether.watched], start_new_session=True, **popen
            )
        except BaseException:
            tether.cut()
            raise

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
        self._tether.cut()
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            if stream:
                with contextlib.suppress(OSError):
                    stream.close()
