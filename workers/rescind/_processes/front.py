"""Running a program in the place of this process, as `rescind exec` does.

    front       the process that the caller started. It relays signals, and stops and exits as the program.
      holder    a fork of it that holds the run. It moves to a session of its own.
        supervisor    see `supervisor.py`. It moves to a group or a session of its own.
          program     in the front's session and process group, with its descriptors.

The holder is apart so that it renews the lease and hears a stop while the job is suspended, and so that it
can outlast the front: to end the program if the front is killed, or to watch what the program left running.
"""

import asyncio
import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NoReturn

import psutil

from rescind._processes import supervisor
from rescind._processes.process_tree import Attachment, ProcessTree
from rescind._processes.signal_relay import NO_SIGPIPE, SignalRelay, exit_as, is_suspended
from rescind._processes.terminal import Terminal
from rescind._shared.process_group import Command

# As `env` and `timeout` use it: the wrapper failed, not the command.
FAILED = 125
_STARTED, _FINISHED, _HEARD = b"S", b"F", b"H"
_WAKE_EVERY_SECONDS = 0.05


class Front:
    """The holder's side of the front process."""

    def __init__(
        self, process: psutil.Process, channel: socket.socket, fds: list[int], how: Attachment
    ) -> None:
        self._process, self._channel, self._fds, self._attachment = process, channel, fds, how
        self.started = self._finished = False
        self._work: asyncio.Task[None] | None = None
        # The program's exit status, unless a stop of the run ended it.
        self.status: int | None = None

    def start(self, command: Command, env: Mapping[str, str]) -> ProcessTree:
        # To find the program's processes if the supervisor is killed.
        supervisor.become_subreaper()
        tree = ProcessTree(command, env=env, pass_fds=self._fds, attachment=self._attachment)
        self.started = True
        os.setsid()
        supervisor.let_go([0, 1, *self._fds, self._attachment.link])
        with contextlib.suppress(OSError):
            self._channel.send(_STARTED)
        return tree

    def finish(self, status: int, message: str = "") -> None:
        """Have the front print `message` on standard error and exit. Only the first call counts.

        If the front turns out to have died, the work is cancelled. A SIGKILL for the whole job ends the
        program too, and we may hear of that first.
        """
        if self._finished:
            return
        self._finished = True
        asyncio.get_running_loop().remove_reader(self._channel)
        supervisor.let_go([2])
        with self._channel, contextlib.suppress(OSError, psutil.Error):
            self._wake()
            self._channel.sendall(_FINISHED + pickle.dumps((status, message)))
            # Until it answers, since it may have been about to suspend itself.
            while not select.select([self._channel], [], [], _WAKE_EVERY_SECONDS)[0]:
                self._wake()
            if self._channel.recv(1) == _HEARD:
                return
        self._abandon()

    def _wake(self) -> None:
        if is_suspended(self._process):
            self._process.resume()

    def _abandon(self) -> None:
        if not self._finished:
            asyncio.get_running_loop().remove_reader(self._channel)
        if self._work and not self._work.cancelling():
            self._work.cancel()

    async def _hold(self, work: Callable[["Front"], Coroutine[Any, Any, None]]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work(self))
        self._work = task
        # The front writes only to answer `finish`, so this is its death.
        loop.add_reader(self._channel, self._abandon)
        loop.add_signal_handler(signal.SIGTERM, self._abandon)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        self.finish(-signal.SIGTERM if self.status is None else self.status)


def split(work: Callable[[Front], Coroutine[Any, Any, None]]) -> NoReturn:
    """Become the front, and run `work` in the holder. Call it before any thread or event loop is started.

    `work` is cancelled if the front dies, or if the holder is sent SIGTERM.
    """
    fds = [fd for fd in map(int, os.listdir("/dev/fd")) if _is_inherited(fd)]
    closed = [stream for stream in (0, 1, 2) if stream not in fds]
    for _ in closed:
        # Or one of our sockets would get its number.
        if (null := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(null, True)
    fds = [fd for fd in fds if fd > 2]
    # Python ignores these two as it starts, so how they were is not known.
    known = signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}
    ignored = [int(number) for number in known if signal.getsignal(number) == signal.SIG_IGN]
    blocked = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    for number in {signal.SIGINT} - set(ignored) | {signal.SIGCHLD}:
        signal.signal(number, signal.SIG_DFL)
    (channel, holders), (link, supervisors), front = (
        socket.socketpair(),
        socket.socketpair(),
        psutil.Process(),
    )
    if holder := os.fork():
        holders.close()
        supervisors.close()
        terminal = Terminal()
        supervisor.let_go([0, 1, *fds])
        exit_as(_stand_in(holder, channel, link, terminal))
    try:
        channel.close()
        link.close()
        is_job = os.getpgrp() == front.pid != os.getsid(0)
        attachment = Attachment(supervisors.detach(), closed, ignored, blocked, is_job)
        asyncio.run(Front(front, holders, fds, attachment)._hold(work))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(FAILED)


def _is_inherited(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.get_inheritable(descriptor)
    return False


def _stand_in(holder: int, channel: socket.socket, link: socket.socket, terminal: Terminal) -> int:
    if started := channel.recv(1) == _STARTED:
        terminal.save()
        _follow(channel, link, terminal)
        channel.recv(1)
    try:
        with channel.makefile("rb") as rest:
            status, message = pickle.load(rest)
        with contextlib.suppress(ConnectionError):
            channel.send(_HEARD, NO_SIGPIPE)
    except (EOFError, pickle.UnpicklingError):
        os.waitpid(holder, 0)
        # The supervisor ends everything when the holder dies, and then closes its end.
        with contextlib.suppress(OSError):
            while started and link.recv(4096):
                pass
        status, message = (
            FAILED,
            "rescind: the process that held the run died, so the command is not running\n",
        )
    terminal.take_back()
    if message:
        terminal.restore()
        with contextlib.suppress(OSError):
            os.write(2, message.encode(getattr(sys.stderr, "encoding", "utf-8"), "backslashreplace"))
    return int(status)


def _follow(channel: socket.socket, link: socket.socket, terminal: Terminal) -> None:
    """Let the program start, and act for it until the holder has more to say."""

    def hear() -> int:
        with contextlib.suppress(ConnectionError):
            return int.from_bytes(link.recv(supervisor.NUMBER_BYTES, socket.MSG_WAITALL))
        return 0

    if not (pid := hear()):
        return
    with contextlib.suppress(psutil.NoSuchProcess), contextlib.closing(SignalRelay(pid)) as relay:
        with contextlib.suppress(ConnectionError):
            link.send(_STARTED, NO_SIGPIPE)
        sources = [channel, link]
        while channel not in (ready := select.select(sources, [], [], terminal.look_every)[0]):
            terminal.follow(pid)
            if not ready:
                continue
            if number := hear():
                relay.suspend(number)
            else:
                sources.remove(link)
