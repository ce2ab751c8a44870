"""Commands started as a caller would start them, bare or under `rescind exec`."""

import asyncio
import contextlib
import os
import signal
import subprocess

import psutil

from tests.support import forked
from tests.support.harness import PATIENCE, RESCIND


class Job:
    """Leads a session of its own, whose group is killed when the test ends."""

    def __init__(self, world, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes | options)
        self.pid = self.process.pid
        world.enter_context(self.process)
        world.callback(self.signal_group, signal.SIGKILL)

    def signal_group(self, number):
        if self.process.returncode is None:
            os.killpg(self.pid, number)

    async def line(self):
        line = await asyncio.wait_for(asyncio.to_thread(self.process.stdout.readline), PATIENCE)
        assert line, self.process.stderr.read()
        return line.decode().strip()

    async def processes(self, count):
        """Those whose pids it prints next."""
        return [psutil.Process(int(await self.line())) for _ in range(count)]

    async def ended(self, given=None):
        output, errors = await asyncio.to_thread(self.process.communicate, given, PATIENCE)
        return self.process.returncode, output, os.fsdecode(errors)


class Wrapper:
    def __init__(self, world, folder, env):
        self._world, self._folder, self.env = world, folder, env

    def bare(self, *command, **options):
        return Job(self._world, command, **{"cwd": self._folder, "env": self.env} | options)

    def start(self, *arguments, **options):
        return self.bare(*RESCIND, "exec", *arguments, **options)

    async def run(self, *arguments):
        """As `start` and `ended`, and much cheaper."""
        ended = await asyncio.to_thread(forked.run, ["exec", *arguments], self.env, cwd=self._folder)
        return ended.returncode, ended.stdout.encode(), ended.stderr


async def wrapper(world, folder, role="worker", **options):
    profile = await world.profile(role, **options)
    return Wrapper(world, folder, os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token})


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
