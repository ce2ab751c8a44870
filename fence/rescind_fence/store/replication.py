"""Which primary a connection reaches, and its replicas. Some services refuse `INFO` within a script."""

import re
from typing import NamedTuple

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

from rescind_fence.store import script
from rescind_fence.store.topology import Address

_REPLICATION, _SERVER = script.pack("INFO", "replication"), script.pack("INFO", "server")
_IDS = re.compile(rb"master_replid:(\w+)\s+master_replid2:(\w+)")
_RUN = re.compile(rb"run_id:(\w+)")
_ONLINE = re.compile(rb"ip=([^,]*),port=(\d+),state=online(?:,offset=(\d+),lag=(\d+))?")
# A replica reports once a second.
_SILENT_SECONDS = 3
# On request, Sentinel promotes one replica while the primary is still at work, and takes a second or so
# to move the others. Until then they would confirm writes that the new primary never gets.
_MISSED_SECONDS = 3.0


class Quorum:
    """How many replicas a primary must hear from, judged by those that it has been seen to have."""

    def __init__(self, *, under_sentinel: bool) -> None:
        self._under_sentinel = under_sentinel
        self._primary: Address | None = None
        # Replicas that are online, and the most that have been.
        self._online = self._most = 0
        # How many there were before one left, and until when that still counts.
        self._before, self._missed_until = 0, 0.0

    def follow(self, primary: Address | None) -> None:
        if primary != self._primary:
            self._primary, self._online, self._missed_until = primary, 0, 0.0

    def see(self, online: int, now: float) -> None:
        if online < self._online and self._under_sentinel:
            self._before, self._missed_until = self._expected(now), now + _MISSED_SECONDS
        self._online, self._most = online, max(self._most, online)

    def size(self, now: float) -> int:
        """Of three replicas or more, half: a split must not leave two primaries enough of them each."""
        half = (self._most + 1) // 2 if self._most > 2 else 0
        return max(self._expected(now), half)

    def _expected(self, now: float) -> int:
        return max(self._online, self._before if now < self._missed_until else 0)


class Replication(NamedTuple):
    # A restart or a promotion changes both. A backup from a primary with no replicas changes just the second.
    identity: str
    replication_id: str
    # The addresses of its replicas, and how many of them are neither loading a snapshot nor silent.
    online: tuple[str, ...]
    answering: int


class ReplicationMonitor:
    """Asks after each round of one connection."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._connection, self._run, self._replication_id = connection, "", ""

    @property
    def question(self) -> bytes:
        return _REPLICATION if self._replication_id else _REPLICATION + _SERVER

    async def ask(self) -> Replication:
        await self._connection.send_packed_command(self.question)
        return await self.answer()

    async def answer(self) -> Replication:
        text = await self._connection.read_response()
        own, earlier = (id.decode() for id in ids.groups()) if (ids := _IDS.search(text)) else ("", "")
        if own != self._replication_id or not own:
            if self._replication_id:
                await self._connection.send_packed_command(_SERVER)
            if not (run := _RUN.search(await self._connection.read_response())):
                raise RedisError("its INFO has no run_id, so a failover could not be noticed")
            self._run, self._replication_id = run[1].decode(), own
        replicas = _ONLINE.findall(text)
        answering = sum(offset != b"0" and int(lag or 0) <= _SILENT_SECONDS for *_, offset, lag in replicas)
        online = tuple(f"{host.decode()}:{port.decode()}" for host, port, *_ in replicas)
        # Only a node that has followed another has an earlier id.
        return Replication(own if earlier.strip("0") else self._run, own or self._run, online, answering)
