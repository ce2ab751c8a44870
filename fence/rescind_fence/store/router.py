"""Routes commands to Redis. In a Cluster each partition has a connection, so a lost node delays no other."""

import asyncio
import contextvars
import time

from rescind_fence.store.connection import QueuedCommand, RedisConnection, SharedState
from rescind_fence.store.script import Command, Result
from rescind_fence.store.topology import Topology
from rescind_fence.transactions import PartitionKeys


class RedisRouter:
    def __init__(self, url: str, *, watched: bool, replicas: int | None) -> None:
        self.topology = Topology(url)
        # Where replicas can be promoted, a primary that has none for now cannot make a write durable.
        self.known = SharedState(watched, replicas, fewest=int(self.topology.kind != "alone"))
        self._connections: dict[int, RedisConnection] = {}
        self._running: list[asyncio.Task[None]] = []

    def now(self) -> int:
        """Redis's clock in milliseconds, carried forward from its last reply. Never ahead of it."""
        return int(self.known.clock_offset + time.monotonic() * 1000)

    def send(
        self, partition: PartitionKeys, command: Command, *, essential: bool, confirmations: int = 0
    ) -> asyncio.Future[Result]:
        """Cancelling the future withdraws a command that has not left yet. One that has may still apply."""
        number = partition.number if self.topology.kind == "cluster" else 0
        if (connection := self._connections.get(number)) is None:
            connection = self._connections[number] = RedisConnection(
                self.topology, partition.continuity, self.known
            )
            # In a context of its own, or it would keep that of whichever request came first.
            self._running.append(asyncio.create_task(connection.run(), context=contextvars.Context()))
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        connection.enqueue(QueuedCommand(partition, essential, command, result, confirmations))
        return result

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
