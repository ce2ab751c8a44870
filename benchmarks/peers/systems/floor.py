"""The least that a durable stop or effect can cost on NATS and Redis. Run as a program, it is the worker.

There are no tokens, history, leases or receipts: a request is one guarded write, and nothing else.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar

import msgspec
import nats
import redis
from nats.aio.msg import Msg

from benchmarks import machine
from benchmarks.peers import driver, work
from benchmarks.peers.stage import Broken
from benchmarks.peers.systems import floor_server
from benchmarks.peers.systems.floor_server import CANCEL, STOPS, WRITE, Write
from benchmarks.peers.work import Job
from rescind._shared.nats_connection import round_trip
from rescind_controlplane.devtools.local.servers import Nats, Redis

_PATIENCE = 60


class Driver(driver.Driver):
    peer = False
    settings: ClassVar = {
        "bare": "nats-py, and one pipelined redis-py connection; appendfsync always. A cancel is a request, "
        "one guarded write and an event, for a crowd too. An effect is two such requests in turn.",
        "shared": "The same, but requests that are ready together share a message and a script call.",
    }

    async def open(self) -> str:
        stage, password = self.stage, secrets.token_hex(8)
        store = stage.enter_context(Redis(stage.folder / "redis", password))
        bus = Nats(stage.folder / "nats", {"floor": password})
        bus.settings = {"authorization": {"user": "floor", "password": password}}
        url = stage.enter_context(bus).url("floor")
        self._store = stage.enter_context(redis.Redis.from_url(store.url, decode_responses=True))
        self._bus = await stage.enter_async_context(await nats.connect(url))
        await stage.spawn(floor_server.__name__, nats=url, redis=store.url)
        stage.worker = await stage.spawn(__name__, nats=url, shared=self.variant == "shared")
        return machine.servers()

    async def cancel(self, job: Job) -> None:
        request = msgspec.json.encode([(job.crowd or job.id, "cancelled")])
        if (await self._bus.request(CANCEL, request, _PATIENCE)).data != b"1":
            raise Broken("a cancel was not written")

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        await self.cancel(jobs[0])

    async def last_word(self, job: Job) -> str | None:
        return "cancelled" if self._store.hexists(job.id, "cancelled") else None

    async def recorded(self, job: Job) -> set[int]:
        fields = set(self._store.hkeys(job.id))
        return {n for n in range(len(fields)) if {f"admitted {n}", f"done {n}"} <= fields}


def _requests(bus: nats.NATS, shared: bool) -> Callable[[Write], Awaitable[object]]:
    ready: list[Write] = []
    sending: asyncio.Task[None]

    async def send(writes: list[Write]) -> None:
        if int((await bus.request(WRITE, msgspec.json.encode(writes), _PATIENCE)).data) != len(writes):
            raise Broken("a write was refused")

    async def send_ready() -> None:
        writes, ready[:] = ready[:], []
        await send(writes)

    def share(write: Write) -> Awaitable[None]:
        nonlocal sending
        if not ready:
            sending = asyncio.create_task(send_ready())
        ready.append(write)
        return sending

    return share if shared else lambda write: send([write])


async def _work() -> None:
    bus = await nats.connect(work.setup()["nats"])
    request = _requests(bus, work.setup()["shared"])
    waiting: dict[str, list[asyncio.Task[object]]] = {}

    async def stop(message: Msg) -> None:
        for task in waiting.pop(message.data.decode()):
            task.cancel()

    async def carry_out(job: Job) -> None:
        if job.kind == "wait":
            waiting.setdefault(job.crowd or job.id, []).append(asyncio.current_task())
            await work.wait(job)
        for number in itertools.count():
            await request((job.id, f"admitted {number}"))
            more = work.effect(job, number)
            await request((job.id, f"done {number}"))
            if not more:
                break
        work.mark("done", job.id)

    await bus.subscribe(STOPS, cb=stop)
    await round_trip(bus)
    await work.take_jobs(carry_out)


if __name__ == "__main__":
    work.serve(_work())
