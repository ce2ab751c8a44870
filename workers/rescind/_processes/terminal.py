"""The controlling terminal of a front process, if it has one."""

import contextlib
import os
import signal
import stat
import termios
from typing import Any

_LOOK_EVERY_SECONDS = 0.1


class Terminal:
    def __init__(self) -> None:
        self._device = -1
        self._settings: list[Any] | None = None
        # How often to call `follow`, since nothing announces that a process has changed its group.
        self.look_every: float | None = None
        with contextlib.suppress(OSError):
            self._device = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
            # In a pipeline, the rest of our group may need the terminal too.
            if os.getpgrp() == os.getpid() and not stat.S_ISFIFO(os.fstat(1).st_mode):
                self.look_every = _LOOK_EVERY_SECONDS

    def save(self) -> None:
        """Note the settings, which a program that is ended by force has no chance to put back."""
        with contextlib.suppress(OSError, termios.error):
            if self._is_ours():
                self._settings = termios.tcgetattr(self._device)

    def restore(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._settings and self._is_ours():
                termios.tcsetattr(self._device, termios.TCSANOW, self._settings)

    def follow(self, program: int) -> None:
        """A program that founds a group, as `timeout` does, would have kept the terminal in our place."""
        with contextlib.suppress(OSError):
            if self.look_every and os.getpgid(program) == program and self._is_ours():
                os.tcsetpgrp(self._device, program)
                # Those that reached for the terminal meanwhile were suspended.
                os.killpg(program, signal.SIGCONT)

    def take_back(self) -> None:
        """If it was left with a group that has since died."""
        with contextlib.suppress(OSError):
            try:
                os.killpg(os.tcgetpgrp(self._device), 0)
            except ProcessLookupError:
                os.tcsetpgrp(self._device, os.getpgrp())

    def _is_ours(self) -> bool:
        return os.tcgetpgrp(self._device) == os.getpgrp()
