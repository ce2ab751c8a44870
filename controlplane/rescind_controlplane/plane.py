"""One replica of the control plane. It keeps nothing that another replica would miss."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rescind._bus import Bus
from rescind_controlplane import broadcast
from rescind_controlplane.asking import Asker
from rescind_controlplane.auth import Authenticator
from rescind_controlplane.nats_front import NatsFront
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.store.store import Store, open_store
from rescind_reconciler import Pacing, reconcile

_SHORTEST_ROOT_TOKEN = 24


@dataclass(frozen=True)
class Settings:
    redis_url: str
    nats_url: str
    root_token: str | None = None
    role: Literal["gate", "reconciler", "all"] = "all"
    partitions: int | None = None
    pacing: Pacing = field(default_factory=Pacing)
    # Calls of each kind that are served at once; see `Room`.
    room: int = 4096
    # How long to wait for Redis and NATS at start. Later outages are simply outlasted.
    start_within: float = 30

    def __post_init__(self) -> None:
        if self.root_token is not None and len(self.root_token) < _SHORTEST_ROOT_TOKEN:
            raise Invalid(
                f"the root token must be at least {_SHORTEST_ROOT_TOKEN} characters, or it could be guessed"
            )


async def serve(settings: Settings, meanwhile: Callable[[], Awaitable[object]]) -> None:
    """Once ready, call `meanwhile`. When that returns, answer the calls already taken and stop."""
    bus = Bus(settings.nats_url)
    async with _store(settings) as store, _loops() as start:
        authenticate = Authenticator(store, settings.root_token)
        store.listeners.append(partial(broadcast.at_once, bus))
        ask = Asker(bus, store, authenticate)
        await ask.start()
        front = NatsFront(bus, store, authenticate, ask, settings.room)
        if settings.role != "reconciler":
            await front.start()
            start(front.run())
        start(bus.run())
        await bus.wait_connected(settings.start_within)
        if settings.role != "gate":
            start(reconcile(store, ask, partial(broadcast.confirmed, bus), settings.pacing))
        await bus.confirm_subscriptions()
        await meanwhile()
        await front.drain()


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


@asynccontextmanager
async def _loops() -> AsyncIterator[Callable[[Coroutine[Any, Any, None]], None]]:
    """Endless loops, which end with the block. One that fails takes the replica down with it."""
    tasks: list[asyncio.Task[None]] = []
    try:
        async with asyncio.TaskGroup() as group:
            yield lambda loop: tasks.append(group.create_task(loop))
            for task in tasks:
                task.cancel()
    except* RescindError as errors:
        raise errors.exceptions[0] from None


@asynccontextmanager
async def _store(settings: Settings) -> AsyncIterator[Store]:
    """Redis may still be starting, or loading its data."""
    give_up = time.monotonic() + settings.start_within
    async with AsyncExitStack() as stack:
        while True:
            try:
                store = await stack.enter_async_context(open_store(settings.redis_url, settings.partitions))
                break
            except Unavailable:
                if time.monotonic() > give_up:
                    raise
            await asyncio.sleep(0.1)
        yield store
