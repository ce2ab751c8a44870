"""Child processes that cannot outlive this one, even if it is killed."""

import contextlib
import os
import signal
import subprocess
from typing import Self

from rescind._shared.process_group import ProcessGroup


class Child(ProcessGroup):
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
        self.kill_group()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            if stream:
                with contextlib.suppress(OSError):
                    stream.close()
