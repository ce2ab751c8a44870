"""One connection to a Redis primary. Commands that wait together share a round trip and an fsync."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from rescind_fence.errors import Unavailable
from rescind_fence.store import script
from rescind_fence.store.fair_queue import FairQueue
from rescind_fence.store.replication import Quorum, Replication, ReplicationMonitor
from rescind_fence.store.topology import Topology
from rescind_fence.transactions import PartitionKeys
from rescind_fence.waits import until_set

_ROUND_TRIP_SECONDS = 3.0
_CONFIRM_MILLISECONDS = 1200
_GIVE_WAY_SECONDS = 0.002
_LOOK_UP_SECONDS = 1.0

_FULL = "Redis is at its memory limit, so it takes stops and reports but no new work; raise maxmemory"
REPLACED = "another Redis has replaced the one that this replica of the control plane reaches"


class QueuedCommand(Struct):
    partition: PartitionKeys
    essential: bool
    command: script.Command
    result: asyncio.Future[script.Result]
    # This many replicas must confirm it, even if fewer are enough for the rest of its round.
    confirmations: int = 0


# What goes into one call of the script.
_Call = dict[PartitionKeys, list[QueuedCommand]]


@dataclass
class SharedState:
    """The settings that a process's connections share, and what they have seen of each partition."""

    # Whether changes of primary are noticed and transactions logged, which takes a journal.
    watched: bool
    # How many replicas must confirm: exactly `replicas`, or else all that answer and at least `fewest`.
    replicas: int | None
    fewest: int = 0
    # The highest position of each partition that was seen to be durable. Redis must never be behind it.
    seen: dict[int, int] = field(default_factory=dict)
    # By partition: the identity of the primary that last answered, and of any that were replaced.
    primary: dict[int, str] = field(default_factory=dict)
    replaced: dict[int, tuple[str, ...]] = field(default_factory=dict)
    # By partition, the primary's replicas. `moves` counts the changes of primary that were seen.
    online: dict[int, tuple[str, ...]] = field(default_factory=dict)
    moves: int = 0
    clock_offset: float = 0
    refused_credentials: bool = False

    def wanted(self, online: int) -> int:
        return max(online, self.fewest) if self.replicas is None else self.replicas


class RedisConnection:
    def __init__(self, topology: Topology, key: str, shared: SharedState) -> None:
        """It follows whichever node is the primary for `key`."""
        self._topology, self._key, self._known = topology, key, shared
        self._connection: AbstractConnection | None = None
        self._quorum = Quorum(under_sentinel=topology.kind == "sentinel")
        self._silent, self._connected_at = False, 0.0
        self._waiting = FairQueue[QueuedCommand]()
        self._wake = asyncio.Event()

    def enqueue(self, waiting: QueuedCommand) -> None:
        if self._silent:
            _fail([waiting], "Redis did not answer: its node has fallen silent", result_unknown=False)
            return
        self._waiting.add(waiting, waiting.command.steps)
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._waiting:
                    if batch := self._waiting.next_round(time.monotonic()):
                        await self._flush(batch)
                        if self._waiting.has_stops:
                            # Or a stop's next command would just miss the next round, and wait for two.
                            await asyncio.sleep(0)
                    else:
                        await self._give_way()
        finally:
            await self._disconnect()

    async def _give_way(self) -> None:
        self._wake.clear()
        await until_set(self._wake, _GIVE_WAY_SECONDS)

    async def _flush(self, batch: list[QueuedCommand]) -> None:
        # Essential work has a call of its own, which Redis runs even when it is full.
        calls: dict[bool, _Call] = defaultdict(lambda: defaultdict(list))
        for waiting in batch:
            if not waiting.result.done():
                calls[waiting.essential][waiting.partition].append(waiting)
        if not calls:
            return
        try:
            async with asyncio.timeout(_ROUND_TRIP_SECONDS):
                await self._exchange(self._connection or await self._connect(), calls)
        except Exception as error:
            # Whatever it was, ending this loop would leave every later command waiting for ever.
            self._known.refused_credentials = isinstance(error, exceptions.AuthenticationError)
            await self._disconnect()
            # Those still queued would each wait out the same fault in turn.
            _fail([*batch, *self._waiting.take_all()], f"Redis did not answer: {str(error) or 'timed out'}")
            if isinstance(error, TimeoutError) and self._topology.kind == "cluster":
                await self._wait_for_node()

    async def _wait_for_node(self) -> None:
        """Commands fail at once meanwhile, or a read of all partitions would wait for this node."""
        self._silent = True
        while self._silent:
            try:
                async with asyncio.timeout(_ROUND_TRIP_SECONDS):
                    await self._connect()
                self._silent = False
            except Exception as error:
                await self._disconnect()
                self._silent = isinstance(error, TimeoutError)

    async def _connect(self) -> AbstractConnection:
        self._quorum.follow(primary := await self._topology.primary(self._key))
        connection = self._connection = self._topology.connection(primary)
        self._connected_at = time.monotonic()
        for source in script.SOURCES.values():
            await connection.send_command("SCRIPT", "LOAD", source)
            await connection.read_response()
        self._monitor = ReplicationMonitor(connection)
        self._see(await self._monitor.ask())
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _exchange(self, connection: AbstractConnection, calls: dict[bool, _Call]) -> None:
        known, before, wanted = self._known, self._primary, self._wanted()
        options = (wanted > 0, before.identity, before.replication_id)
        packed = [
            script.call(script.CallOptions(known.watched, essential, *options), _commands(call), known.seen)
            for essential, call in calls.items()
        ]
        packed += [script.pack("WAIT", wanted, _CONFIRM_MILLISECONDS)] if wanted else []
        await connection.send_packed_command(b"".join([*packed, self._monitor.question]))
        answered, reconnect = await self._read_replies(connection, calls)
        confirmed = await connection.read_response() if wanted else 0
        self._see(await self._monitor.answer())
        if self._primary.identity != before.identity:
            raise exceptions.RedisError("its primary changed meanwhile")
        confirmed = await self._confirm(connection, confirmed, wanted)
        for call, reply in answered:
            if confirmed < (most := max([waiting.confirmations for waiting in _everything(call)])):
                if most <= len(self._primary.online):
                    confirmed = await self._wait_for(connection, most)
                short = [waiting for waiting in _everything(call) if waiting.confirmations > confirmed]
                _fail(short, f"{confirmed} of Redis's {most} replicas confirmed")
            # Its name may lead to the new primary by now.
            reconnect |= (
                self._deliver(call, reply) and time.monotonic() > self._connected_at + _LOOK_UP_SECONDS
            )
        if reconnect:
            await self._disconnect()

    async def _read_replies(
        self, connection: AbstractConnection, calls: dict[bool, _Call]
    ) -> tuple[list[tuple[_Call, script.Reply]], bool]:
        """Also says whether to connect again."""
        answered, reconnect = [], False
        for call in calls.values():
            try:
                reply = script.decode(await connection.read_response(), _commands(call))
                answered.append((call, reply))
            except exceptions.NoScriptError:
                # The script did not run, so sending it again cannot apply anything twice.
                reconnect = True
                for waiting in _everything(call):
                    self.enqueue(waiting)
            except (exceptions.MovedError, exceptions.ReadOnlyError):
                raise exceptions.RedisError("it is no longer the primary") from None
            except exceptions.OutOfMemoryError:
                _fail(_everything(call), _FULL, result_unknown=False)
            except exceptions.ResponseError as error:
                # A node that is cut off from its Cluster refuses for ever, so the primary is looked up again.
                reconnect = True
                _fail(_everything(call), f"Redis refused: {error}")
            else:
                self._known.clock_offset = reply.now - time.monotonic() * 1000
        return answered, reconnect

    def _see(self, primary: Replication) -> None:
        self._primary = primary
        self._quorum.see(primary.answering, time.monotonic())

    def _deliver(self, call: _Call, reply: script.Reply) -> bool:
        """Says whether it came from a primary that has been replaced."""
        known, replaced, identity = self._known, False, self._primary.identity
        for (partition, batch), (position, results) in zip(call.items(), reply.batches, strict=True):
            number = partition.number
            known.moves += known.primary.get(number, identity) != identity
            known.primary[number], known.online[number] = identity, self._primary.online
            if identity in known.replaced.get(number, ()):
                replaced = True
                _fail(
                    [waiting for waiting in batch if position and waiting.command.when == "verified"],
                    REPLACED,
                )
            elif position >= known.seen.get(number, 0):
                known.seen[number] = position
            for waiting, result in zip(batch, results, strict=True):
                if not waiting.result.done():
                    waiting.result.set_result(result)
        return replaced

    def _wanted(self) -> int:
        return self._known.wanted(self._quorum.size(time.monotonic()))

    async def _confirm(self, connection: AbstractConnection, confirmed: int, asked: int) -> int:
        """Reads wait too, so that nobody is shown what a promotion could take back."""
        wanted = self._wanted()
        if confirmed < wanted and asked < wanted:
            confirmed = await self._wait_for(connection, wanted)
        if confirmed < wanted:
            # Perhaps it is the primary that has been cut off, so it is looked up again.
            raise exceptions.RedisError(
                f"{confirmed} of the {wanted} replicas that must confirm a change did so; "
                "bring one back, or lower --replicas"
            )
        return confirmed

    async def _wait_for(self, connection: AbstractConnection, replicas: int) -> int:
        await connection.send_command("WAIT", replicas, _CONFIRM_MILLISECONDS)
        return int(await connection.read_response())


def _commands(call: _Call) -> dict[PartitionKeys, list[script.Command]]:
    return {partition: [waiting.command for waiting in batch] for partition, batch in call.items()}


def _everything(call: _Call) -> list[QueuedCommand]:
    return [waiting for batch in call.values() for waiting in batch]


def _fail(batch: list[QueuedCommand], why: str, *, result_unknown: bool = True) -> None:
    for waiting in batch:
        if not waiting.result.done():
            waiting.result.set_exception(Unavailable(why, result_unknown))
