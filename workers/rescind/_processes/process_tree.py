"""A program and all its descendants, which cannot outlive this process unless they are released."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import psutil

from rescind._cancellation.stop_window import StopWindow
from rescind._processes import supervisor
from rescind._shared import fork
from rescind._shared.process_group import Command

Folder = str | os.PathLike[str] | None


class Attachment(NamedTuple):
    """What a program needs to stand in for a front process: see `front.py`."""

    # The supervisor's socket to the front.
    link: int
    # As the front was started: the standard streams that it lacked, and its signals.
    closed: list[int]
    ignored: list[int]
    blocked: list[int]
    # The front leads a process group but not a session, as a shell's job does.
    is_job: bool


class ProcessTree:
    """The worker's side of `supervisor.py`, which leads a session of its own and starts the program in it."""

    def __init__(
        self,
        command: Command,
        *,
        cwd: Folder = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        streams: tuple[IO[bytes], IO[bytes], IO[bytes]] | None = None,
        attachment: Attachment | None = None,
    ) -> None:
        """`streams` are files for its input, output and errors. Without them it writes where we do.

        With `attachment` it also has our input, session and group, and we must be a subreaper.
        """
        self._attached = attachment is not None
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        # The program's exit status, or why it could not be started.
        self.exited: asyncio.Future[int | Exception] = self._loop.create_future()
        # Done once no descendant is left.
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._left_running = False
        self._closing = threading.Lock()
        stdin, stdout, stderr = streams or (None if attachment else subprocess.DEVNULL, None, None)
        # Sent apart from the supervisor's own, which Python both heeds and changes.
        variables = {os.fsencode(k): os.fsencode(v) for k, v in (os.environ if env is None else env).items()}
        with TemporaryFile() as job, contextlib.ExitStack() as on_failure:
            program = list(map(os.fsencode, command)), variables, list(pass_fds)
            pickle.dump((self._attached, (*program, *(attachment or [bool(streams)]))), job)
            job.seek(0)
            self._channel, theirs = socket.socketpair()
            self._channel.setblocking(True)
            on_failure.callback(self._channel.close)
            fork.keep_from_children(self)
            with theirs:
                theirs.setblocking(True)
                fds, libraries = [theirs.fileno(), job.fileno()], Path(psutil.__file__).parents[1]
                # With `Popen`, since uvloop's own subprocesses leak descriptors.
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-I", "-S", supervisor.__file__, *map(str, fds), libraries],
                    pass_fds=[*fds, *pass_fds, *([attachment.link] if attachment else [])],
                    start_new_session=not attachment,
                    cwd=cwd,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                )
            threading.Thread(target=self._follow, name="rescind-process", daemon=True).start()
            on_failure.pop_all()

    def descriptors(self) -> list[int]:
        return [descriptor] if (descriptor := self._channel.fileno()) >= 0 else []

    def has_survivors(self) -> bool:
        """Once the program has exited: whether it left anything running."""
        return self._left_running and not self.ended.done()

    async def stop(self, window: StopWindow) -> None:
        """SIGTERM for all, and SIGKILL for those that outlast the window. Returns once they are gone."""
        if self._pid != os.getpid():
            return
        try:
            if window.left or not window.is_open:
                self._order(supervisor.TERMINATE)
                overdue = asyncio.ensure_future(window.passed())
                try:
                    await asyncio.wait([self.ended, overdue], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    overdue.cancel()
        finally:
            self.kill()
        await asyncio.wait([self.ended])

    def kill(self) -> None:
        """As if this process had died. If they have had no SIGTERM, that comes a moment before."""
        self._order(b"")

    def kill_group(self) -> None:
        """Only what is in the program's own process group."""
        self._order(supervisor.KILL_GROUP)

    def release(self) -> None:
        """Let what is still running go on."""
        self._order(supervisor.RELEASE)

    def _order(self, order: bytes) -> None:
        if self._pid != os.getpid() or self._supervisor.returncode is not None:
            return
        with self._closing, contextlib.suppress(OSError):
            if order:
                self._channel.send(order)
            else:
                self._channel.shutdown(socket.SHUT_WR)
            # The program may have stopped its parent.
            os.kill(self._supervisor.pid, signal.SIGCONT)

    def _follow(self) -> None:
        outcome: int | Exception | None = None
        exiting = b""
        with (
            contextlib.suppress(EOFError, OSError, pickle.UnpicklingError),
            open(self._channel.fileno(), "rb", closefd=False) as reports,
        ):
            outcome, self._left_running = pickle.load(reports)
            self._soon(self.exited.set_result, outcome)
            exiting = reports.read(1)
        if not exiting:
            # The supervisor was killed. Until it is reaped, no other session can have its id.
            _kill_all(_adopted if self._attached else partial(_in_session, self._supervisor.pid))
        status = self._supervisor.wait()
        if outcome is None:
            self._soon(self.exited.set_result, status)
        # Here, since the loop may close before it runs anything more.
        with self._closing:
            self._channel.close()
        self._soon(self.ended.set_result, None)

    def _soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _in_session(session: int) -> set[psutil.Process]:
    """With whatever still descends from its members. That is all that can be found without a supervisor."""
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) == session:
                member = psutil.Process(pid)
                found |= {member, *member.children(recursive=True)}
    return found


def _adopted() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _kill_all(find: Callable[[], set[psutil.Process]]) -> None:
    killed: set[psutil.Process] = set()
    while fresh := find() - killed:
        for process in fresh:
            with contextlib.suppress(psutil.Error, OSError):
                process.kill()
        killed |= fresh
