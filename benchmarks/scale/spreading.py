"""One load of effects, on more and more control-plane replicas, with one Redis and with a Cluster."""

import asyncio
import itertools
import secrets
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
import redis

import rescind
from benchmarks.scale import site
from benchmarks.scale.site import PATIENCE, Cpu, require
from benchmarks.scale.working import AT_ONCE, charge
from rescind_controlplane.devtools.local import topologies
from rescind_controlplane.devtools.local.servers import HOST, Redis
from rescind_fence.model.tokens import new_token

# Each with `AT_ONCE` runs, whatever the number of replicas.
CONNECTIONS = 3
_SHARDS = 3


class Shape(NamedTuple):
    replicas: int
    shards: int


class Round(NamedTuple):
    effects_a_second: float
    # For each effect, added up over the processes of each kind.
    cpu: Cpu


class _Deployment(AsyncExitStack):
    async def start(self, shards: int) -> None:
        folder, root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rescind-"))), new_token()
        password = secrets.token_hex(8)
        store = self.enter_context((topologies.Cluster if shards > 1 else Redis)(folder / "redis", password))
        self._nodes = store.nodes if shards > 1 else [store]
        for node in self._nodes:
            # A rewrite of the log would fall on whichever row came at that size.
            topologies.command(node, "CONFIG", "SET", "auto-aof-rewrite-percentage", 0)
        client = redis.RedisCluster if shards > 1 else redis.Redis
        self._db = self.enter_context(client(HOST, self._nodes[0].port, password=password))
        self._nats, self._env = site.start_nats(self, folder, store.url, root)
        self._replicas: list[site.Replica] = []
        self.add_replica()
        self._admin = await self._connect("people", root)
        token, _ = await self._admin.create_token("worker", "worker", grants=[rescind.Grant()])
        self._workers = [await self._connect("workers", token) for _ in range(CONNECTIONS)]

    def add_replica(self) -> None:
        # No shard has a replica to confirm its writes, as the single Redis has none.
        self._replicas.append(self.enter_context(site.replica(self._env, "--replicas", "0")))

    async def _connect(self, user: str, token: str) -> rescind.Client:
        return await self.enter_async_context(rescind.connect(self._nats.url(user), token, timeout=PATIENCE))

    async def measure(self, seconds: float) -> Round:
        """The CPU includes the journal's and the relay's, until they have caught up."""
        intents = await asyncio.gather(*(self._admin.create("Pay") for _ in range(CONNECTIONS * AT_ONCE)))
        ids, keys = [intent.id for intent in intents], itertools.count()
        async with AsyncExitStack() as open_runs:
            runs = [
                await open_runs.enter_async_context(worker.run(id, version=1))
                for worker, id in zip(itertools.cycle(self._workers), ids)
            ]

            async def load(seconds: float) -> tuple[int, float]:
                async def perform(run: rescind.Run) -> int:
                    done = 0
                    while not done or time.monotonic() < began + seconds:
                        await run.perform(charge("order", 500), key=f"pay-{next(keys)}")
                        done += 1
                    return done

                began = time.monotonic()
                count = sum(await asyncio.gather(*map(perform, runs)))
                took = time.monotonic() - began
                await site.caught_up(self._db)
                return count, took

            await load(seconds / 4)
            used, _ = await site.cpu_during(loading := asyncio.create_task(load(seconds)), self._processes())
        await site.require_committed(self._admin, ids, next(keys))
        for replica in self._replicas:
            require(site.served(replica.http, r"operation\..*?"), "a replica served no effect")
        require(all(topologies.command(node, "DBSIZE") for node in self._nodes), "a shard has no keys")
        count, took = loading.result()
        return Round(count / took, used.times(1 / count))

    def _processes(self) -> list[list[psutil.Process]]:
        servers = (
            [psutil.Process(s.child.process.pid) for s in kind] for kind in (self._nodes, [self._nats])
        )
        return [[psutil.Process()], [replica.process for replica in self._replicas], *servers]


async def compare(replicas: int, rounds: int, seconds: float) -> dict[Shape, list[Round]]:
    """Each round has new servers, and the shapes take turns, so that a drift does not pass for a change."""
    found = defaultdict[Shape, list[Round]](list)
    for _, shards in itertools.product(range(rounds), (1, _SHARDS)):
        async with _Deployment() as deployment:
            await deployment.start(shards)
            for count in range(1, replicas + 1):
                if count > 1:
                    await asyncio.to_thread(deployment.add_replica)
                found[Shape(count, shards)].append(await deployment.measure(seconds))
    return found
