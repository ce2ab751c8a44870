"""Makes one process answer to signals and job control for another, which is in the same process group."""

import contextlib
import os
import resource
import signal
import socket
import threading
from typing import NoReturn

import psutil

# The faults are about the process that gets them. Its death by one ends the program too.
_OWN = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_RELAYED = signal.valid_signals() - {signal.Signals[name] for name in _OWN}
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# A SIGPIPE of our own would be relayed.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)


class SignalRelay:
    """Passes on a signal that was sent to this process, but not one that was sent to the whole group.

    Nothing in a signal says which it was. So a witness, an idle child in the same group, is asked whether it
    got the signal too. Linux signals a group's newest member first, so the witness is never behind.
    """

    def __init__(self, pid: int) -> None:
        """Call before any thread is started."""
        self._program = psutil.Process(pid)
        signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        for number in _RELAYED:
            # Some systems discard a blocked signal that has no handler.
            signal.signal(number, lambda *_: None)
        self._questions, theirs = socket.socketpair()
        if not (witness := os.fork()):
            _witness(theirs)
        theirs.close()
        self._witness = psutil.Process(witness)
        threading.Thread(target=self._relay, name="rescind-signals", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            self._witness.kill()
            os.waitpid(self._witness.pid, 0)

    def suspend(self, number: int) -> None:
        """Stop as the program did, so that a shell sees it, unless it has been continued since."""
        if number == signal.SIGSTOP:
            if is_suspended(self._program):
                signal.raise_signal(number)
            return
        handler = signal.signal(number, signal.SIG_DFL)
        # Raised while it is blocked, so that a SIGCONT that comes after the check still cancels it.
        signal.raise_signal(number)
        if not is_suspended(self._program):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        signal.signal(number, handler)

    def _relay(self) -> None:
        while True:
            number = signal.sigwait(_RELAYED)
            with contextlib.suppress(psutil.Error, OSError):
                for_group = self._was_for_group(number)
                if _is_overtaken(number):
                    continue
                if not for_group:
                    self._program.send_signal(number)
                elif os.getpgrp() == os.getpid() and os.getpgid(self._program.pid) == self._program.pid:
                    # It has founded a group. In our place it would have led this one, and stayed in it.
                    os.killpg(self._program.pid, number)

    def _was_for_group(self, number: int) -> bool:
        # The group was sent SIGSTOP, and then this process alone was continued.
        if woken := is_suspended(self._witness):
            self._witness.resume()
        seen = self._ask(number)
        # Repeats may have merged at the witness, and must not then be taken for ours alone.
        while seen and _take(number):
            self._ask(number)
        return seen and not (woken and number == signal.SIGCONT)

    def _ask(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            self._questions.send(bytes([number]), NO_SIGPIPE)
            return self._questions.recv(1) == b"\1"
        return False


def is_suspended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


def exit_as(status: int) -> NoReturn:
    """Exit with this code, or die by the signal of which it is the negative."""
    if status < 0:
        # A core file of this process would replace the program's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    # The first process of a container outlives its own signals.
    os._exit(status if status >= 0 else 128 - status)


def _is_overtaken(number: int) -> bool:
    """A signal that suspends and one that continues discard each other, at the witness too."""
    pending = signal.sigpending()
    if number == signal.SIGCONT:
        return bool(pending & _SUSPENDING)
    # The SIGCONT may have been discarded in its turn, as when a job reads the terminal after `bg`.
    return number in _SUSPENDING and bool(pending & {signal.SIGCONT, *_SUSPENDING})


def _take(number: int) -> bool:
    if pending := number in signal.sigpending():
        signal.sigwait([number])
    return pending


def _witness(questions: socket.socket) -> NoReturn:
    try:
        os.closerange(0, questions.fileno())
        os.closerange(questions.fileno() + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
        while asked := questions.recv(1):
            questions.send(bytes([_take(asked[0])]))
    finally:
        os._exit(0)
