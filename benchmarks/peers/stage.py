"""One system's turn: a folder, a target, its processes and their marks. All of it ends with the turn."""

import asyncio
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from benchmarks.peers import target, work
from benchmarks.peers.work import Job
from rescind_controlplane.devtools.local.child import Child

ROOT = Path(__file__).parents[2]
_START_SECONDS = 60
_SERVERS = {"redis-server": "store", "postgres": "store", "nats-server": "NATS"}
# Marks stay off the disk where they can, or they would wait for the fsyncs that are being measured.
_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Broken(Exception):
    """The work was not really done, so its speed means nothing."""


class Stage(AsyncExitStack):
    worker: Child

    async def __aenter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rescind-bench-")))
        self._board = Path(self.enter_context(tempfile.TemporaryDirectory(dir=_MEMORY)))
        self._unread = self.enter_context((self._board / "marks").open("a+b", buffering=0))
        self._log = self.enter_context((self.folder / "log").open("a+"))
        self._marks: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._partial, self._processes = b"", []
        self.target = self.enter_context(target.serving())
        return self

    async def spawn(self, module: str, *arguments: str, **setup: object) -> Child:
        """Runs a module as a program, and returns once it has marked itself ready."""
        setup |= {"board": str(self._board), "target": self.target.server_address}
        child = Child(
            [sys.executable, "-m", module, *arguments],
            env=os.environ | {work.SETUP: json.dumps(setup)},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
        )
        self.callback(child.kill)
        self._processes.append(child)
        if not await self.until(lambda: len(self.times("ready")) == len(self._processes), _START_SECONDS):
            raise Broken(f"{module} did not start: {self._last_words()}")
        return child

    def cpu_meter(self) -> Callable[[], Counter[str]]:
        """Reads the CPU seconds so far of the turn's processes, summed by what each is."""
        worker = psutil.Process(self.worker.process.pid)
        working, names = {worker, *worker.children(recursive=True)}, {}
        for each in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                names[each] = "worker" if each in working else _SERVERS.get(each.name(), "server")

        def read() -> Counter[str]:
            spent: Counter[str] = Counter()
            for each, name in names.items():
                with suppress(psutil.NoSuchProcess):
                    # With its ended children's, so that a process that ends meanwhile takes nothing away.
                    spent[name] += sum(each.cpu_times()[:4])
            return spent

        return read

    def hand_over(self, jobs: Sequence[Job]) -> None:
        """To a worker that is in `work.take_jobs`."""
        lines = "".join(f"{json.dumps(dataclasses.asdict(job))}\n" for job in jobs)
        self.worker.process.stdin.write(lines.encode())
        self.worker.process.stdin.flush()

    def enough(self, job: Job) -> None:
        """Has a `tick` job, and its crowd, end after one more effect."""
        (self._board / (job.crowd or job.id)).touch()

    def times(self, what: str, who: str = "worker") -> list[float]:
        """Of the marks that `until` has read."""
        return self._marks[what, who]

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        give_up, pause = time.monotonic() + seconds, 0.001
        while True:
            self._read_marks()
            if condition():
                return True
            if not all(child.alive for child in self._processes):
                raise Broken(f"a process ended: {self._last_words()}")
            if time.monotonic() > give_up:
                return False
            await asyncio.sleep(pause)
            # A long wait must not take a core from what it waits for.
            pause = min(pause * 1.2, 0.05)

    async def all_marked(self, what: str, jobs: Sequence[Job], seconds: float) -> bool:
        return await self.until(lambda: all(self.times(what, job.id) for job in jobs), seconds)

    def _read_marks(self) -> None:
        *lines, self._partial = (self._partial + self._unread.read()).split(b"\n")
        for line in lines:
            what, who, at = line.decode().split()
            self._marks[what, who].append(float(at))

    def _last_words(self) -> str:
        return " / ".join((self.folder / "log").read_text(errors="replace").splitlines()[-5:])
