"""The connection to Redis. Orders that wait together go out in one round trip, and so share one fsync."""

import asyncio
import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoScriptError, RedisError, ResponseError

from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.store.turns import Turns
from rescind_fence.store.txn import Append, Guard, Join, Read, Retime, Write

Verdict = Literal["applied", "refused", "expired", "failed"]
Result = tuple[Verdict, list[Any]]

_ROUND_TRIP_SECONDS = 3.0
_GIVE_WAY_SECONDS = 0.002

_BODY = resources.files(__package__).joinpath("txn.lua").read_text()
# With Redis at its memory limit, only essential work (stops, reports, reads) may still run.
_SCRIPTS = {True: "#!lua flags=allow-oom\n" + _BODY, False: "#!lua\n" + _BODY}
_DIGESTS = {
    essential: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
    for essential, script in _SCRIPTS.items()
}
_decode = msgspec.msgpack.Decoder(tuple[int, list[Result]]).decode


class Order(NamedTuple):
    deadline: int
    reads: Sequence[Read]
    guards: Sequence[Guard]
    writes: Sequence[Write]


class _Waiting(NamedTuple):
    partition: int
    essential: bool
    order: Order
    result: asyncio.Future[Result]


class Link:
    def __init__(self, url: str) -> None:
        try:
            # A resend is the caller's decision: redis-py's own could run a script twice unseen.
            pool = ConnectionPool.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=None, protocol=2)
        except ValueError as error:
            raise Invalid(f"the Redis URL is not usable: {error}") from None
        self._connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
        self._waiting = Turns[_Waiting]()
        self._wake = asyncio.Event()
        self._scripts_loaded = False
        self._clock_offset = 0.0
        self.refused_credentials = False

    def now(self) -> int:
        """Redis's clock in milliseconds, carried forward from its last reply. Never ahead of it."""
        return int(self._clock_offset + time.monotonic() * 1000)

    def send(self, partition: int, order: Order, *, essential: bool) -> asyncio.Future[Result]:
        """Cancelling the future withdraws an order that has not left yet. One that has may still apply."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._enqueue(_Waiting(partition, essential, order, result))
        return result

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
            await self._connection.disconnect(nowait=True)

    async def _give_way(self) -> None:
        self._wake.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GIVE_WAY_SECONDS):
                await self._wake.wait()

    def _enqueue(self, waiting: _Waiting) -> None:
        _, reads, guards, writes = waiting.order
        self._waiting.add(waiting, 1 + len(reads) + len(guards) + len(writes))
        self._wake.set()

    async def _flush(self, batch: list[_Waiting]) -> None:
        calls: dict[tuple[int, bool], list[_Waiting]] = defaultdict(list)
        for waiting in batch:
            if not waiting.result.done():
                calls[waiting.partition, waiting.essential].append(waiting)
        try:
            async with asyncio.timeout(_ROUND_TRIP_SECONDS):
                await self._exchange(list(calls.values()))
        except (RedisError, OSError) as error:
            self.refused_credentials = isinstance(error, AuthenticationError)
            self._scripts_loaded = False
            await self._connection.disconnect(nowait=True)
            # Those still queued would each wait out the same fault in turn.
            _fail([*batch, *self._waiting.take_all()], f"Redis did not answer: {str(error) or 'timed out'}")

    async def _exchange(self, calls: list[list[_Waiting]]) -> None:
        if not calls:
            return
        connection = self._connection
        if not self._scripts_loaded:
            for script in _SCRIPTS.values():
                await connection.send_command("SCRIPT", "LOAD", script)
                await connection.read_response()
            self._scripts_loaded = True
        await connection.send_packed_command(connection.pack_commands(map(_command, calls)))
        for call in calls:
            try:
                now, results = _decode(await connection.read_response())
            except NoScriptError:
                # The script did not run, so sending it again cannot apply anything twice.
                self._scripts_loaded = False
                for waiting in call:
                    self._enqueue(waiting)
            except ResponseError as error:
                _fail(call, f"Redis refused: {error}")
            else:
                self._clock_offset = now - time.monotonic() * 1000
                for waiting, result in zip(call, results, strict=True):
                    if not waiting.result.done():
                        waiting.result.set_result(result)


def _command(call: list[_Waiting]) -> tuple[str | bytes | int, ...]:
    orders = [waiting.order for waiting in call]
    keys = set()
    for order in orders:
        for step in (*order.reads, *order.guards, *order.writes):
            keys.add(step.key)
            if type(step) is Join or type(step) is Retime:
                keys.add(step.table)
            elif type(step) is Append and step.outbox:
                keys.add(step.outbox)
    return "EVALSHA", _DIGESTS[call[0].essential], len(keys), *keys, msgspec.msgpack.encode(orders)


def _fail(batch: list[_Waiting], why: str) -> None:
    for waiting in batch:
        if not waiting.result.done():
            waiting.result.set_exception(Unavailable(why, result_unknown=True))
