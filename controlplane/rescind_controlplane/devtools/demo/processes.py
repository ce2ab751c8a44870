"""The demo's worker and bank processes, which a scenario starts and steps through."""

import asyncio
import contextlib
import os
import sqlite3
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.demo import bank
from rescind_controlplane.devtools.local.child import Child
from rescind_fence.errors import RescindError

_WAIT_SECONDS = 40


class Payment(msgspec.Struct, frozen=True):
    id: int
    key: str
    cents: int


class DemoProcess(Child):
    """A Python process that reports its progress line by line, and may wait to be told to go on."""

    def __init__(self, arguments: Sequence[str], profile: Profile | None = None) -> None:
        env = os.environ | ({"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token} if profile else {})
        pipe = subprocess.PIPE
        super().__init__([sys.executable, *arguments], env=env, stdin=pipe, stdout=pipe, text=True)

    async def reaches(self, point: str) -> str:
        """Wait for a line that starts with `point`, and return the rest of it."""
        async with asyncio.timeout(_WAIT_SECONDS):
            while not (line := await asyncio.to_thread(self._line)).startswith(point):
                pass
        return line.removeprefix(point).strip()

    def go_on(self) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write("\n")
            self.process.stdin.flush()

    def _line(self) -> str:
        assert self.process.stdout is not None
        if not (line := self.process.stdout.readline()):
            raise RescindError(f"a process ended early, with {self.process.wait()}")
        return str(line)


class Bank(DemoProcess):
    def __init__(self, database: Path) -> None:
        # By its path and isolated, so that it loads nothing of Rescind's.
        super().__init__(["-I", bank.__file__, str(database)])
        self._database = database
        self.port = int(self._line())

    def payments(self, order: str) -> list[Payment]:
        """Read from the bank's database, which is the judge of what happened."""
        with contextlib.closing(sqlite3.connect(self._database, timeout=30)) as database:
            rows = database.execute(
                'SELECT id, key, cents FROM payments WHERE "order" = ? ORDER BY id', [order]
            )
            return [Payment(*row) for row in rows]
