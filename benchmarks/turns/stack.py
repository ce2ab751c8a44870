"""Servers with the gate and the reconciler in separate processes, so that Redis can tell their work apart."""

import asyncio
import secrets
import subprocess
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self

import psutil
import redis

import rescind
from benchmarks.scale.site import PATIENCE, require, start_nats
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import Redis
from rescind_fence.model.tokens import new_token
from rescind_fence.transactions import PartitionKeys
from rescind_fence.transactions.jobs import Job

_KEYS = PartitionKeys(0)
_LAST = "the count is over"


class Stack(AsyncExitStack):
    async def __aenter__(self) -> Self:
        folder, root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rescind-"))), new_token()
        store = self.enter_context(Redis(folder / "redis", secrets.token_hex(8)))
        self._nats, self._env = start_nats(self, folder, store.url, root)
        self.db: Any = self.enter_context(redis.Redis.from_url(store.url, decode_responses=True))
        self._gate = self.serve("--role", "gate")
        self.serve("--role", "reconciler")
        admin = await self._connect("people", root)
        token, _ = await admin.create_token("person", "admin", tenant="chats")
        self.person = await self._connect("people", token)
        grants = [rescind.Grant()]
        token, _ = await admin.create_token("backend", "worker", grants=grants, tenant="chats", turns=True)
        self.backend = await self._connect("workers", token)
        return self

    async def _connect(self, user: str, token: str) -> rescind.Client:
        return await self.enter_async_context(rescind.connect(self._nats.url(user), token, timeout=PATIENCE))

    def serve(self, *flags: str) -> Child:
        command = [*RESCIND, "serve", "--partitions", "1", "--http", "127.0.0.1:0", *flags]
        plane = self.enter_context(Child(command, env=self._env, stdout=subprocess.PIPE))
        require(plane.process.stdout and plane.process.stdout.readline(), "a replica did not start")
        return plane

    def jobs(self, chat: str) -> list[str]:
        """The kinds of job that the reconciler has waiting for a conversation."""
        return [job.kind for job in map(Job.parse, self.db.zrange(_KEYS.jobs, 0, -1)) if job.owner == chat]

    async def settled(self, chat: str) -> None:
        """Returns once all that is left to do for it is to end it when it is idle."""
        async with asyncio.timeout(PATIENCE):
            while set(self.jobs(chat)) - {"idle"} or self.db.xlen(_KEYS.outbox) or self.db.xlen(_KEYS.log):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    @asynccontextmanager
    async def counting(self) -> AsyncIterator[Counter[tuple[str, str, str]]]:
        """Counts commands on intents' keys, and their bytes, by intent, by sender and by measure.

        The replicas' polling names no intent, so the counts do not depend on how long the work took.
        """
        counts = Counter[tuple[str, str, str]]()
        gate = {str(link.laddr.port) for link in psutil.Process(self._gate.process.pid).net_connections()}

        def watch(monitor: Any) -> None:
            sender = ""
            while _LAST not in (seen := monitor.next_command())["command"]:
                # What a script does is listed straight after the call of that script.
                if seen["client_type"] != "lua":
                    sender = "gate" if seen["client_port"] in gate else "reconciler"
                elif len(key := [*seen["command"].split(maxsplit=2), ""][1].split(":")) == 6:
                    counts[key[4], sender, "commands"] += 1
                    counts[key[4], sender, "bytes"] += len(seen["command"])

        with self.db.monitor() as monitor, ThreadPoolExecutor(1) as thread:
            watching = asyncio.wrap_future(thread.submit(watch, monitor))
            try:
                yield counts
            finally:
                self.db.echo(_LAST)
                await watching

    def bytes_out(self) -> int:
        return int(self.db.info("stats")["total_net_output_bytes"])
