"""Walks over keys and fields that no index lists. It is for erasure, which must find what it does not know.

Each step is short. A walk has a connection of its own, since a cursor is good on one node alone, and it only
reads: what it finds is changed in a guarded transaction.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis.exceptions import RedisError

from rescind_fence.errors import Unavailable
from rescind_fence.store.topology import Topology
from rescind_fence.transactions import PartitionKeys

_SECONDS = 5
# Few fields and entries, since each may be large.
_KEYS, _FIELDS, _ENTRIES = 1000, 32, 128


class Scanner:
    def __init__(self, command: Callable[..., Awaitable[Any]]) -> None:
        self._command = command

    async def keys(self, pattern: str) -> AsyncIterator[list[str]]:
        async for found in self._walk(["SCAN"], "MATCH", pattern, "COUNT", _KEYS):
            yield [key.decode(errors="replace") for key in found]

    async def fields(self, key: str) -> AsyncIterator[list[str]]:
        async for found in self._walk(["HSCAN", key], "COUNT", _FIELDS):
            yield [name.decode(errors="replace") for name in found[::2]]

    async def topics(self, outbox: str) -> AsyncIterator[list[tuple[str, str]]]:
        """The id and the topic of each entry."""
        start = "-"
        while found := await self._command("XRANGE", outbox, start, "+", "COUNT", _ENTRIES):
            yield [(id.decode(), fields[1].decode(errors="replace")) for id, fields in found]
            start = f"({found[-1][0].decode()}"

    async def _walk(self, command: Sequence[str], *options: str | int) -> AsyncIterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, found = await self._command(*command, cursor or "0", *options)
            yield found


@asynccontextmanager
async def scanner(topology: Topology, partition: PartitionKeys) -> AsyncIterator[Scanner]:
    """On the partition's primary."""
    connection = topology.connection(await _answered(topology.primary(partition.continuity)))

    async def exchange(words: Sequence[Any]) -> Any:
        await connection.send_command(*words)
        return await connection.read_response()

    try:
        yield Scanner(lambda *words: _answered(exchange(words)))
    finally:
        await connection.disconnect(nowait=True)


async def one_on_each_node(topology: Topology, partitions: Sequence[PartitionKeys]) -> list[PartitionKeys]:
    if topology.kind != "cluster":
        return list(partitions[:1])
    return list({await _answered(topology.primary(p.continuity)): p for p in partitions}.values())


async def _answered(asking: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(_SECONDS):
            return await asking
    except (RedisError, OSError) as error:
        raise Unavailable(f"Redis could not be scanned: {str(error) or 'timed out'}") from None
