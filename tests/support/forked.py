"""Runs the `rescind` command in a process of its own, without the half second that its imports take.

The process is forked from `fork_server.py`. Outside `enabled`, or with an environment that imports might
have read differently, it is started in the ordinary way.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import connection

import psutil

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from tests.support.paths import ROOT

_server = None


@contextmanager
def enabled():
    global _server
    with _Server() as _server:
        try:
            yield
        finally:
            _server = None


def start(arguments, env, *, stderr=None, fresh=False):
    """A `Child` whose output is a pipe. `stderr` is a file. `fresh` asks for a new interpreter."""
    if fresh or not (_server and _server.suits(env)):
        return Child([*RESCIND, *arguments], env=env, stdout=subprocess.PIPE, stderr=stderr)
    ours, theirs = os.pipe()
    try:
        process = _server.fork(arguments, env, None, theirs, stderr.fileno() if stderr else 2)
    finally:
        os.close(theirs)
    process.stdout = open(ours, "rb")  # noqa: SIM115
    return _ForkedChild(process)


def run(arguments, env, *, cwd=None):
    """Like `subprocess.run`, with the output captured as text."""
    if not (_server and _server.suits(env)):
        return subprocess.run([*RESCIND, *arguments], env=env, cwd=cwd, capture_output=True, text=True)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with _ForkedChild(_server.fork(arguments, env, cwd, stdout.fileno(), stderr.fileno())) as child:
            status = child.process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class _Server(ExitStack):
    def __init__(self):
        super().__init__()
        self._env, self._lock, self._requests = dict(os.environ), threading.Lock(), None

    def suits(self, env):
        # Rescind reads its own variables when a command runs.
        differing = {name for name, _ in env.items() ^ self._env.items()}
        return all(name.startswith(("RESCIND_", "PYTEST_")) for name in differing)

    def fork(self, arguments, env, cwd, stdout, stderr):
        job = [[os.fsdecode(each) for each in arguments], dict(env), os.path.abspath(cwd or ".")]
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            self._requests = self._requests or self._start()
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), stdout, stderr])
        ours.sendall(json.dumps(job, default=os.fsdecode).encode() + b"\n")
        return _Process(ours)

    def _start(self):
        """What it forks stays in its process group, and so cannot outlive this process either."""
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", "tests.support.fork_server"]
        with theirs:
            self.enter_context(Child(command, env=self._env, cwd=ROOT, stdin=theirs, stdout=subprocess.PIPE))
        return self.enter_context(ours)


class _Process:
    """As much of `subprocess.Popen` as `Child` and the tests use."""

    stdin = stdout = stderr = returncode = None

    def __init__(self, channel):
        with channel:
            self._reports = channel.makefile("rb", buffering=0)
        self._lock = threading.Lock()
        self.pid = int(self._reports.readline())

    def poll(self):
        with self._lock:
            if self.returncode is None and connection.wait([self._reports], 0):
                with self._reports:
                    self.returncode = int(self._reports.readline())
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("rescind", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _ForkedChild(Child):
    def __init__(self, process):
        self.process = process

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)

    def kill_group(self):
        self.process.kill()
