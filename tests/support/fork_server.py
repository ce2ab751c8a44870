"""Imports the `rescind` command once, and forks to run it for each request; see `forked.py`."""

import contextlib
import gc
import io
import json
import os
import signal
import socket
import sys

import uvloop  # noqa: F401

from rescind_controlplane import __main__, cli, replica  # noqa: F401


def fork_for_each(requests):
    """Returns only in a process that is to run a command, with the descriptors that were sent for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def become_the_command(channel, stdout, stderr):
    """Forks again. The parent reports the child's pid, and later its exit status."""
    with socket.socket(fileno=channel) as caller, caller.makefile("rb") as lines:
        arguments, env, cwd = json.loads(lines.readline())
        if pid := os.fork():
            os.close(stdout)
            os.close(stderr)
            with contextlib.suppress(OSError):
                caller.sendall(b"%d\n" % pid)
                caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[0], sys.argv[1:] = cwd, arguments


if __name__ == "__main__":
    # Typer imports more when it first parses an option.
    with contextlib.redirect_stdout(io.StringIO()):
        cli.app(["--version"], standalone_mode=False)
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        descriptors = fork_for_each(requests)
    become_the_command(*descriptors)
    __main__.main()
