"""One connection to a primary. Orders that wait together share a round trip, an fsync and a confirmation."""

import asyncio
import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    AuthenticationError,
    MovedError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from rescind_fence.errors import Unavailable
from rescind_fence.store.keys import PartitionKeys
from rescind_fence.store.topology import Topology
from rescind_fence.store.turns import Turns
from rescind_fence.store.txn import Append, Guard, Join, Move, Read, Retime, Write

Verdict = Literal["applied", "refused", "expired", "failed", "unverified", "closed"]
Result = tuple[Verdict, list[Any]]
# What the partition must be for an order to run: compared with the journal since its primary changed, or not.
When = Literal["verified", "unverified", "either"]

_ROUND_TRIP_SECONDS = 3.0
_CONFIRM_MILLISECONDS = 1200
_GIVE_WAY_SECONDS = 0.002

_FULL = "Redis is at its memory limit, so it takes stops and reports but no new work; raise maxmemory"

_BODY = resources.files(__package__).joinpath("txn.lua").read_text()
# With Redis at its memory limit, only essential work (stops, reports, reads) may still run.
_SCRIPTS = {True: "#!lua flags=allow-oom\n" + _BODY, False: "#!lua\n" + _BODY}
_DIGESTS = {
    essential: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
    for essential, script in _SCRIPTS.items()
}


class Order(NamedTuple):
    deadline: int
    reads: Sequence[Read]
    guards: Sequence[Guard]
    writes: Sequence[Write]
    logged: bool = False
    when: When = "verified"


class Waiting(NamedTuple):
    partition: PartitionKeys
    essential: bool
    order: Order
    result: asyncio.Future[Result]


class _Reply(NamedTuple):
    now: int
    # 0 while the partition is unverified.
    position: int
    replicas: int
    results: list[Result]


_decode = msgspec.msgpack.Decoder(_Reply).decode


@dataclass
class Knowledge:
    """What a process's channels share."""

    # Whether changes of primary are noticed and transactions logged, which takes a journal.
    watched: bool
    # How many replicas must confirm: exactly `replicas`, or else all that are online and at least `fewest`.
    replicas: int | None
    fewest: int = 0
    # The highest position of each partition that was seen to be durable. Redis must never be behind it.
    seen: dict[int, int] = field(default_factory=dict)
    clock_offset: float = 0
    refused_credentials: bool = False

    def wanted(self, online: int) -> int:
        return max(online, self.fewest) if self.replicas is None else self.replicas


class Channel:
    def __init__(self, topology: Topology, key: str, knowledge: Knowledge) -> None:
        """It follows whichever node is the primary for `key`."""
        self._topology, self._key, self._known = topology, key, knowledge
        self._connection: AbstractConnection | None = None
        self._online, self._silent = 0, False
        self._waiting = Turns[Waiting]()
        self._wake = asyncio.Event()

    def enqueue(self, waiting: Waiting) -> None:
        if self._silent:
            _fail([waiting], "Redis did not answer: its node has fallen silent", result_unknown=False)
            return
        order = waiting.order
        self._waiting.add(waiting, 1 + len(order.reads) + len(order.guards) + len(order.writes))
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._waiting:
                    if batch := self._waiting.next_round(time.monotonic()):
                        await self._flush(batch)
                    else:
                        await self._give_way()
        finally:
            await self._disconnect()

    async def _give_way(self) -> None:
        self._wake.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GIVE_WAY_SECONDS):
                await self._wake.wait()

    async def _flush(self, batch: list[Waiting]) -> None:
        calls: dict[tuple[PartitionKeys, bool], list[Waiting]] = defaultdict(list)
        for waiting in batch:
            if not waiting.result.done():
                calls[waiting.partition, waiting.essential].append(waiting)
        if not calls:
            return
        try:
            async with asyncio.timeout(_ROUND_TRIP_SECONDS):
                await self._exchange(self._connection or await self._connect(), list(calls.values()))
        except Exception as error:
            # Whatever it was, a channel that ended here would leave every later order waiting for ever.
            self._known.refused_credentials = isinstance(error, AuthenticationError)
            await self._disconnect()
            # Those still queued would each wait out the same fault in turn.
            _fail([*batch, *self._waiting.take_all()], f"Redis did not answer: {str(error) or 'timed out'}")
            if isinstance(error, TimeoutError) and self._topology.kind == "cluster":
                await self._outwait()

    async def _outwait(self) -> None:
        """Orders fail at once meanwhile, or whatever reads every partition would go at this one's pace."""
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
        connection = self._connection = self._topology.connection(await self._topology.primary(self._key))
        for script in _SCRIPTS.values():
            await connection.send_command("SCRIPT", "LOAD", script)
            await connection.read_response()
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _exchange(self, connection: AbstractConnection, calls: list[list[Waiting]]) -> None:
        known, wanted = self._known, self._known.wanted(self._online)
        commands: list[tuple[str | bytes | int, ...]] = [_command(call, known) for call in calls]
        commands += [("WAIT", wanted, _CONFIRM_MILLISECONDS)] if wanted else []
        await connection.send_packed_command(connection.pack_commands(commands))
        answered, astray = [], False
        for call in calls:
            try:
                answered.append((call, reply := _decode(await connection.read_response())))
            except NoScriptError:
                # The script did not run, so sending it again cannot apply anything twice.
                astray = True
                for waiting in call:
                    self.enqueue(waiting)
            except (MovedError, ReadOnlyError):
                raise RedisError("it is no longer the primary") from None
            except OutOfMemoryError:
                _fail(call, _FULL, result_unknown=False)
            except ResponseError as error:
                # A node that is cut off from its Cluster refuses for ever, so the primary is looked up again.
                astray = True
                _fail(call, f"Redis refused: {error}")
            else:
                known.clock_offset, self._online = reply.now - time.monotonic() * 1000, reply.replicas
        await self._confirm(connection, await connection.read_response() if wanted else 0, wanted)
        for call, reply in answered:
            number = call[0].partition.number
            known.seen[number] = max(known.seen.get(number, 0), reply.position)
            for waiting, result in zip(call, reply.results, strict=True):
                if not waiting.result.done():
                    waiting.result.set_result(result)
        if astray:
            await self._disconnect()

    async def _confirm(self, connection: AbstractConnection, confirmed: int, asked: int) -> None:
        """Reads wait too, so that nobody is shown what a promotion could take back."""
        wanted = self._known.wanted(self._online)
        if confirmed < wanted and asked < wanted:
            await connection.send_command("WAIT", wanted, _CONFIRM_MILLISECONDS)
            confirmed = await connection.read_response()
        if confirmed < wanted:
            # Perhaps it is the primary that has been cut off, so it is looked up again.
            raise RedisError(
                f"{confirmed} of the {wanted} replicas that must confirm a change did so; "
                "bring one back, or lower --replicas"
            )


def _command(call: list[Waiting], known: Knowledge) -> tuple[str | bytes | int, ...]:
    partition, essential = call[0].partition, call[0].essential
    orders = [waiting.order for waiting in call]
    keys = set()
    for order in orders:
        for step in (*order.reads, *order.guards, *order.writes):
            keys.add(step.key)
            if type(step) is Join or type(step) is Retime or type(step) is Move:
                keys.add(step.table)
            elif type(step) is Append and step.outbox and step.table:
                keys.update((step.outbox, step.table))
    confirming = known.wanted(0) > 0, known.replicas is None
    terms = known.watched, essential, *confirming, known.seen.get(partition.number, 0)
    arguments = msgspec.msgpack.encode(terms), msgspec.msgpack.encode(orders)
    return (
        "EVALSHA",
        _DIGESTS[essential],
        len(keys) + 2,
        partition.continuity,
        partition.log,
        *keys,
        *arguments,
    )


def _fail(batch: list[Waiting], why: str, *, result_unknown: bool = True) -> None:
    for waiting in batch:
        if not waiting.result.done():
            waiting.result.set_exception(Unavailable(why, result_unknown))
