"""The parent of one program, which can end all that the program starts. `ProcessTree` runs it as a script.

On Linux it is a subreaper: an orphan becomes its child rather than init's, so no descendant is lost by
changing its group, its session or its parent. Elsewhere it misses an orphan that has left its session.

It imports nothing of Rescind's, and psutil only when there is something to stop, so that it starts quickly.
"""

import contextlib
import ctypes
import errno
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    import psutil

# What the worker may order. If its end of the channel closes before a release, everything is killed.
TERMINATE, RELEASE, KILL_GROUP = b"T", b"R", b"G"
# The last that the worker reads, unless this process is killed.
EXITING = b"F"

# What a front is told: the program's pid, and then each signal that suspends it.
NUMBER_BYTES = 4

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Between SIGTERM and SIGKILL, when there is no stop window to wait for.
_GRACE_SECONDS = 0.3
_LONGEST_POLL_SECONDS = 1.0
# No pipe holds more, so one read takes all that is in it.
_PIPE_BYTES = 1 << 20
# What the program may send to its parent, or a service manager to every process.
_OUTLIVED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")


class Supervisor:
    def __init__(self, channel: int) -> None:
        self._channel = channel
        self._adopts_orphans = become_subreaper()
        self._events = selectors.DefaultSelector()
        self._events.register(channel, selectors.EVENT_READ, self._read_order)
        self._events.register(_signal_pipe(), selectors.EVENT_READ, lambda pipe: os.read(pipe, 4096))
        self._program: subprocess.Popen[bytes] | None = None
        # The program's pid until it ends; and its group, unless it shares that of a front.
        self._pid = self._group = 0
        self._front: int | None = None
        # The program's output: each pipe, and the descriptor that it is copied to.
        self._streams: dict[int, int] = {}
        self._seen: set[psutil.Process] = set()
        self._terminated = self._released = False
        self._kill_at = float("inf")

    def start(self, command: list[bytes], env: dict[bytes, bytes], fds: list[int], captures: bool) -> None:
        # Pipes rather than the files themselves, which a program's `> /dev/stderr` would empty.
        pipes = {stream: os.pipe() for stream in (1, 2) if captures}
        output, errors = (pipes[stream][1] if captures else None for stream in (1, 2))
        try:
            # Apart from this process, which the program's `kill -9 0` would otherwise end.
            with _new_group() as self._group:
                self._program = subprocess.Popen(
                    list(map(os.fsdecode, command)),
                    env=env,
                    pass_fds=fds,
                    stdout=output,
                    stderr=errors,
                    process_group=self._group,
                )
            self._pid = self._program.pid
        except (OSError, ValueError) as error:
            self._report(error, left_running=False)
        for descriptor in (*fds, *(end for _, end in pipes.values())):
            os.close(descriptor)
        for stream, (pipe, _) in pipes.items():
            os.set_blocking(pipe, False)
            self._streams[pipe] = stream
            self._events.register(pipe, selectors.EVENT_READ, self._copy)

    def start_attached(
        self,
        command: list[bytes],
        env: dict[bytes, bytes],
        fds: list[int],
        front: int,
        closed: list[int],
        ignored: list[int],
        blocked: list[int],
        is_job: bool,
    ) -> None:
        """The program stays in the front's session and group, with its terminal, and this process leaves."""
        self._front = front
        os.set_inheritable(front, False)
        os.set_inheritable(self._channel, False)
        if not (pid := os.fork()):
            try:
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                signal.set_wakeup_fd(-1)
                for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                    signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
                for stream in closed:
                    os.set_inheritable(stream, False)
                # Until the front relays signals, and those who watch are out of reach of the group's.
                if os.read(front, 1):
                    os._exit(_become(command, env))
            finally:
                os._exit(126)
        self._pid = pid
        # Job control ignores a group with no parent in its session. Under a shell, a group that the program
        # founds needs this process as that parent. With no shell, nothing would undo a Ctrl-Z.
        if is_job:
            os.setpgid(0, 0)
        else:
            os.setsid()
        let_go([0, 1, 2, *fds])
        self._tell_front(pid)

    def _tell_front(self, number: int) -> None:
        if self._front is not None:
            import socket

            # A front that is suspended reads nothing, and must not hold up a stop.
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._front)) as front:
                front.send(number.to_bytes(NUMBER_BYTES), socket.MSG_DONTWAIT)

    def run(self) -> None:
        pause = 0.01
        # Once released, it stays only so that what was left running can go on writing.
        while self._reap() and not (self._released and not self._streams):
            timeout = None if self._adopts_orphans else _LONGEST_POLL_SECONDS / 4
            if timeout and self._front is not None:
                # They are not in our session, so an orphan is known only if it was seen before.
                self._descendants()
            if (grace := self._kill_at - time.monotonic()) <= 0:
                self._signal(signal.SIGKILL)
                timeout = pause = min(pause * 2, _LONGEST_POLL_SECONDS)
            elif grace <= _GRACE_SECONDS:
                timeout = grace
            for key, _ in self._events.select(timeout):
                key.data(key.fd)
        with contextlib.suppress(OSError):
            os.write(self._channel, EXITING)

    def _reap(self) -> bool:
        """Says whether any descendant is left."""
        status, left_running = None, True
        try:
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if changed[0] != self._pid:
                    continue
                if os.WIFSTOPPED(changed[1]):
                    self._tell_front(os.WSTOPSIG(changed[1]))
                    continue
                status = os.waitstatus_to_exitcode(changed[1])
                if self._program:
                    self._program.returncode = status
                for pipe in list(self._streams):
                    self._copy(pipe)
                self._program, self._pid = None, 0
        except ChildProcessError:
            left_running = not self._adopts_orphans and bool(self._descendants())
        if status is not None:
            # Unlike a list of processes, `waitpid` cannot miss one that forks and then exits.
            self._report(status, left_running=left_running)
        return left_running

    def _copy(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._events.unregister(pipe)
            del self._streams[pipe]
        # What is written after the program has ended has no reader.
        while data and self._program:
            data = data[os.write(self._streams[pipe], data) :]

    def _report(self, outcome: int | Exception, *, left_running: bool) -> None:
        with contextlib.suppress(OSError), open(self._channel, "wb", closefd=False) as channel:
            pickle.dump((outcome, left_running), channel)

    def _read_order(self, channel: int) -> None:
        order = b""
        with contextlib.suppress(ConnectionError):
            order = os.read(channel, 1)
        if order not in (TERMINATE, KILL_GROUP):
            self._events.unregister(channel)
        if order == KILL_GROUP:
            self._signal_group(signal.SIGKILL, self._descendants())
        elif order == RELEASE:
            self._released = True
        elif self._terminated:
            self._kill_at = self._kill_at if order else 0
        else:
            self._terminated = True
            # A stopped process would not see the first.
            self._signal(signal.SIGTERM, signal.SIGCONT)
            if not order:
                self._kill_at = time.monotonic() + _GRACE_SECONDS

    def _signal(self, *numbers: signal.Signals) -> None:
        import psutil

        found = self._descendants()
        for number in numbers:
            for process in sorted(found - self._signal_group(number, found), key=_age):
                with contextlib.suppress(psutil.Error, OSError):
                    # psutil first checks that the pid has not gone to another process.
                    process.send_signal(number)

    def _signal_group(self, number: signal.Signals, found: "set[psutil.Process]") -> "set[psutil.Process]":
        """One signal to the program's group also reaches a process being forked. Gives its members."""
        members = set()
        for process in found:
            with contextlib.suppress(OSError):
                if self._group and os.getpgid(process.pid) == self._group:
                    members.add(process)
        # The id of an empty group may have gone to another.
        if members:
            with contextlib.suppress(OSError):
                os.killpg(self._group, number)
        return members

    def _descendants(self) -> "set[psutil.Process]":
        import psutil

        found = set(psutil.Process().children(recursive=True))
        if self._adopts_orphans:
            return found
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = process in self._seen or os.getsid(process.pid) == os.getpid() != process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found |= {process, *process.children(recursive=True)}
        self._seen = found
        return found


@contextlib.contextmanager
def _new_group() -> Iterator[int]:
    """A group to join. A stand-in founds it, since a program that led it could not call `setsid`."""
    watched, held = os.pipe()
    if not (founder := os.fork()):
        try:
            os.close(held)
            os.read(watched, 1)
        finally:
            os._exit(0)
    try:
        os.setpgid(founder, founder)
        yield founder
    finally:
        os.kill(founder, signal.SIGKILL)
        os.waitpid(founder, 0)
        os.close(watched)
        os.close(held)


def _age(process: "psutil.Process") -> tuple[float, int]:
    """Parents are signalled first, or a shell whose child had died would go on to its next command."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return process.create_time(), process.pid
    return 0, process.pid


def _become(command: list[bytes], env: dict[bytes, bytes]) -> int:
    """Replace this process as a shell would. If that fails, say why and give a shell's status for it."""
    try:
        try:
            os.execvpe(command[0], command, env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            import shutil

            # A script with no `#!` line.
            script = shutil.which(os.fsdecode(command[0]), path=os.fsdecode(env.get(b"PATH", os.defpath)))
            os.execve("/bin/sh", [b"sh", os.fsencode(script or command[0]), *command[1:]], env)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(2, f"rescind: cannot run {os.fsdecode(command[0])!a}: {error.strerror}\n".encode())
        return 127 if error.errno == errno.ENOENT else 126


def let_go(descriptors: list[int]) -> None:
    """So that a pipe closes when the program closes it. The numbers stay taken, by the null device."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        try:
            os.dup2(null, descriptor, inheritable=descriptor <= 2)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # It is above the limit on open files, so nothing else can get its number.
            os.close(descriptor)
    os.close(null)


def become_subreaper() -> bool:
    return _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> bool:
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0)


def _signal_pipe() -> int:
    """Readable when a child has ended. Unlike an ignored signal, a handled one is reset for the program."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    for name in _OUTLIVED:
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], lambda *_: None)
    return readable


def main() -> None:
    channel, job = map(int, sys.argv[1:3])
    # Where psutil is.
    sys.path.append(sys.argv[3])
    supervisor = Supervisor(channel)
    with open(job, "rb") as file:
        attached, arguments = pickle.load(file)
    (supervisor.start_attached if attached else supervisor.start)(*arguments)
    supervisor.run()


if __name__ == "__main__":
    main()
