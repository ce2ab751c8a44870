"""While nobody stops it, a command under `rescind exec` does what it does alone."""

import asyncio
import contextlib
import fcntl
import os
import re
import shlex
import signal
import struct
import sys
import termios

import psutil
import pytest

from tests.support.commands import alive, wrapper
from tests.support.harness import RESCIND, until

PYTHON = sys.executable, "-I", "-S", "-c"
# Real-time signals queue, so a second delivery cannot merge with the first. The last is read last.
COUNTER = """
import os, signal
heard = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGWINCH, signal.SIGRTMIN, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", flush=True)
while (number := signal.sigwait(heard)) != signal.SIGRTMAX:
    print(int(number), flush=True)
os.kill(os.getpid(), signal.SIGUSR2)
"""
# With `sigwait`, since Python would put off a handler whose signal came just before a read.
INTERACTIVE = """
import os, signal, threading, tty
heard = {signal.SIGINT, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
def listen():
    while True:
        interrupted = signal.sigwait(heard) == signal.SIGINT
        os.write(1, b"<interrupted>" if interrupted else b"<%d wide>" % os.get_terminal_size().columns)
threading.Thread(target=listen, daemon=True).start()
print(f"<pid {os.getpid()}>")
for line in open("/dev/tty"):
    if line == "raw\\n":
        tty.setraw(0)
        os.write(1, b"<raw>")
        os.write(1, b"<key %d>" % os.read(0, 1)[0])
    else:
        print(f"<read {line.strip()}>")
"""


@pytest.fixture
async def wrapped(world, tmp_path):
    found = await wrapper(world, tmp_path)
    found.intent = await world.intent()
    found.prefix = *RESCIND, "exec", "--intent", found.intent, "--"
    return found


async def test_streams_descriptors_arguments_and_the_environment_are_the_same(wrapped, tmp_path):
    (script := tmp_path / "no-first-line").write_text(
        "cat; cat <&7; cat /dev/fd/200; printf '%s|' \"$@\" >&2; env | grep -v ^RESCIND_ | sort\n"
        "ls /proc/self/fd; umask; grep -E '^Sig(Ign|Blk)' /proc/self/status; exit 42"
    )
    script.chmod(0o755)
    (tmp_path / "seven").write_text("from descriptor 7")
    data = bytes(range(256)) * 4096
    env = {name: value for name, value in wrapped.env.items() if not name.startswith(("LC_", "LANG"))}

    async def outcome(*prefix):
        # One descriptor is above the limit on open files.
        setup = 'trap "" HUP; umask 027; exec 7<seven 200<seven; ulimit -n 100; exec env "$@"'
        caller = "bash", "-c", setup, "bash"
        arguments = "--help", "", "--", b"\xff"
        return await wrapped.bare(*caller, *prefix, script, *arguments, env=env).ended(data)

    bare, under = await asyncio.gather(outcome(), outcome(*wrapped.prefix))
    assert (bare[0], bare[1].startswith(data + b"from descriptor 7" * 2)) == (42, True)
    assert under == bare


async def test_closed_pipes_and_commands_that_cannot_run_end_the_same(wrapped, tmp_path):
    (tmp_path / "plain").touch()

    async def outcomes(*prefix):
        flood = wrapped.bare(*prefix, "yes")
        await flood.line()
        flood.process.stdout.close()
        # With no input at all. Its reader sees the end of its output while it is still running.
        quiet = wrapped.bare(
            "sh", "-c", 'exec "$@" <&-', "sh", *prefix, "sh", "-c", "cat 2>&-; echo $?; exec sleep 600 >&-"
        )
        said = await asyncio.to_thread(quiet.process.stdout.read)
        quiet.process.terminate()
        jobs = flood, quiet, wrapped.bare(*prefix, "./missing"), wrapped.bare(*prefix, "./plain")
        return said, [await asyncio.to_thread(job.process.wait) for job in jobs]

    expected = b"1\n", [-signal.SIGPIPE, -signal.SIGTERM, 127, 126]
    assert await outcomes("env") == await outcomes(*wrapped.prefix) == expected


@pytest.mark.parametrize("under", [False, True], ids=["bare", "wrapped"])
async def test_a_signal_to_the_process_or_to_its_group_arrives_once(under, wrapped):
    job = wrapped.bare(*wrapped.prefix * under, *PYTHON, COUNTER)
    assert await job.line() == "ready"
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGWINCH, signal.SIGRTMIN):
        for send in (job.process.send_signal, job.signal_group):
            send(number)
            assert await job.line() == str(int(number))
    job.process.send_signal(signal.SIGRTMAX)
    assert await job.ended() == (-signal.SIGUSR2, b"", "")


class Shell:
    """An interactive bash on a terminal of its own."""

    def __init__(self, world, wrapped):
        self.master, slave = os.openpty()
        world.callback(os.close, self.master)
        os.set_blocking(self.master, False)
        take = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execvp('bash', sys.argv[1:])"
        env = wrapped.env | {"PS1": "<prompt>", "HISTFILE": "", "TERM": "dumb", "PROGRAM": INTERACTIVE}
        bash = "bash", "--norc", "--noediting", "-i"
        wrapped.bare(*PYTHON, take, *bash, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self._unread = ""

    async def type(self, keys, expected):
        os.write(self.master, keys.encode())

        def shown():
            with contextlib.suppress(BlockingIOError):
                self._unread += os.read(self.master, 65536).decode()
            return re.search(expected, self._unread, re.DOTALL)

        try:
            found = await until(shown)
        except TimeoutError:
            pytest.fail(f"{expected!r} is not in {self._unread!r}")
        self._unread = self._unread[found.end() :]
        return found

    async def start(self, *prefix):
        found = await self.type(f'{shlex.join([*prefix, *PYTHON])} "$PROGRAM"\n', r"<pid (\d+)>")
        return psutil.Process(int(found[1]))

    async def suspend(self, program):
        await self.type("\x1a", "Stopped.*<prompt>")
        # The shell waits only for its own child. Until the program stops too, it could read the next line.
        await until(lambda: program.status() == psutil.STATUS_STOPPED)

    async def suspend_and_resume(self, program):
        await self.type("one\n", "<read one>")
        await self.suspend(program)
        await self.type("echo status $?\n", f"status {128 + signal.SIGTSTP}")
        await self.type("fg\ntwo\n", "<read two>")


@pytest.mark.parametrize("under", [False, True], ids=["bare", "wrapped"])
async def test_job_control_works_on_a_terminal(under, world, wrapped):
    shell = Shell(world, wrapped)
    program = await shell.start(*wrapped.prefix * under)
    await shell.type("\x03", "<interrupted>")
    fcntl.ioctl(shell.master, termios.TIOCSWINSZ, struct.pack("4H", 30, 91, 0, 0))
    assert "<interrupted>" not in (await shell.type("", ".*<91 wide>"))[0]
    await shell.suspend_and_resume(program)
    await shell.suspend(program)
    # In the background, reading the terminal suspends it again.
    await shell.type("bg; wait %1; echo status $?\n", f"status {128 + signal.SIGTTIN}")
    await shell.type("fg\nthree\n", "<read three>")
    await shell.type("\x04", "<prompt>")
    await shell.type("echo status $?\n", "status 0")

    # `timeout` founds a process group.
    program = await shell.start(*wrapped.prefix * under, "timeout", "600")
    await shell.suspend_and_resume(program)
    await shell.type("raw\n", "<raw>")
    await shell.type("\x03", "<key 3>")


async def test_a_stop_reaches_a_suspended_job_and_leaves_the_terminal_usable(world, wrapped):
    shell = Shell(world, wrapped)
    await shell.start(*wrapped.prefix)
    await shell.type("raw\n", "<raw>")
    await world.owner.pause(wrapped.intent)
    # In raw mode, no carriage return would be added.
    await shell.type("", "the command was stopped[^\n]*\r\n.*<prompt>")

    await world.owner.resume(wrapped.intent)
    program = await shell.start(*wrapped.prefix)
    await shell.suspend(program)
    await world.owner.cancel(wrapped.intent)
    await shell.type("", "the command was stopped.*no_effect_found")
    assert not alive([program])
