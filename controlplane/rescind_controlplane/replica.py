"""Starts and wires up one replica of the control plane. It holds no state that another replica needs."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal.journal import Journal
from rescind_controlplane.journal.stream import Bounds, Stream
from rescind_controlplane.server.auth import Authenticator
from rescind_controlplane.server.load_shedding import LoadShedder
from rescind_controlplane.server.memory import MemoryBudget
from rescind_controlplane.telemetry import export, metrics
from rescind_controlplane.transports.http.app import application
from rescind_controlplane.transports.http.context import Backend
from rescind_controlplane.transports.http.server import serving, url_of
from rescind_controlplane.transports.http.wakeups import EventWakeups
from rescind_controlplane.transports.nats import broadcast
from rescind_controlplane.transports.nats.effect_checks import WorkerRpc
from rescind_controlplane.transports.nats.server import NatsServer
from rescind_controlplane.webhooks import notifier
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.store import durability
from rescind_fence.store.store import Store, open_store
from rescind_reconciler import Pacing, reconcile
from rescind_reconciler.jobs.retention import Retention, retain

log = logging.getLogger("rescind")

_SHORTEST_ROOT_TOKEN = 24
# How long a replica that can serve without NATS waits for it.
_NATS_SECONDS = 5


@dataclass(frozen=True)
class Settings:
    redis_url: str
    nats_url: str
    root_token: str | None = None
    role: Literal["gate", "reconciler", "all"] = "all"
    partitions: int | None = None
    pacing: Pacing = field(default_factory=Pacing)
    # Calls of each kind that are served at once; see `LoadShedder`.
    max_calls: int = 4096
    # How long to wait for Redis and NATS at start. Later outages are simply outlasted.
    start_within: float = 30
    # Bound by the caller, who can then say where it is.
    http: socket.socket | None = None
    http_tls: ssl.SSLContext | None = None
    # Taken as well, while the root token is being changed.
    previous_root_token: str | None = None
    # How many of Redis's replicas must confirm; see `SharedState`.
    replicas: int | None = None
    # Run on a Redis that may lose what it acknowledged, and take its word where the journal proves nothing.
    trust_redis: bool = False
    journal: Bounds = field(default_factory=Bounds)
    retention: Retention | None = None
    webhooks: notifier.Options = field(default_factory=notifier.Options)

    def __post_init__(self) -> None:
        roots = self.root_token, self.previous_root_token
        if any(token is not None and len(token) < _SHORTEST_ROOT_TOKEN for token in roots):
            raise Invalid(
                f"the root token must be at least {_SHORTEST_ROOT_TOKEN} characters, or it could be guessed"
            )


async def serve(settings: Settings, meanwhile: Callable[[], Awaitable[object]]) -> None:
    """Once ready, call `meanwhile`. When that returns, answer the calls already taken and stop."""
    with export.metrics("rescind", scraped=settings.http is not None):
        await _serve(settings, meanwhile)


async def _serve(settings: Settings, meanwhile: Callable[[], Awaitable[object]]) -> None:
    # A server whose disk is full can stop reading from a connection that writes to a stream.
    bus, journal_bus = NatsConnection(settings.nats_url), NatsConnection(settings.nats_url)
    async with _store(settings) as store, _loops() as start, AsyncExitStack() as http:
        authenticate = Authenticator(store, settings.root_token, settings.previous_root_token)
        shedder = LoadShedder(settings.max_calls)
        memory = MemoryBudget(shedder)
        store.listeners.append(partial(broadcast.at_once, bus))
        if metrics.started():
            store.listeners.append(metrics.on_commit)
            start(metrics.sample_backlog(store))
        stream = Stream(journal_bus, settings.journal, len(store.partitions))
        journal = Journal(store, journal_bus, stream, trusting=settings.trust_redis)
        has_console = settings.role != "reconciler"
        console = url_of(settings.http, settings.http_tls) if settings.http and has_console else ""
        notifier.vet_new_webhooks(store, settings.webhooks, console)
        ask = WorkerRpc(bus, store, authenticate)
        await ask.start()
        nats_server = NatsServer(bus, store, authenticate, ask, shedder, memory)
        if settings.role != "reconciler":
            await nats_server.start()
            start(nats_server.run())
        start(bus.run())
        start(journal_bus.run())
        if settings.http:
            backend = Backend(store, authenticate, shedder, memory, EventWakeups(bus))
            app = application(backend, bus, gate=settings.role != "reconciler")
            await http.enter_async_context(serving(app, settings.http, backend.closing, settings.http_tls))
        await _reach_nats(bus, journal_bus, stream, settings)
        start(journal.lease.run())
        start(journal.run())
        if bus.connected:
            await journal.settled(_NATS_SECONDS)
        if settings.role != "gate":
            start(reconcile(store, ask, partial(broadcast.confirmed, bus), settings.pacing))
            start(notifier.notify(store, settings.webhooks, console))
            if settings.retention:
                start(retain(store, settings.retention))
        await meanwhile()
        await asyncio.gather(nats_server.drain(), http.aclose())
        await journal.lease.leave()


async def _reach_nats(
    bus: NatsConnection, journal_bus: NatsConnection, stream: Stream, settings: Settings
) -> None:
    try:
        await bus.wait_connected(
            min(settings.start_within, _NATS_SECONDS) if settings.http else settings.start_within
        )
        await bus.confirm_subscriptions()
    except Unavailable as error:
        if not settings.http:
            raise
        # Giving up would take away the way to cancel that is left.
        return log.warning("serving HTTP alone until NATS answers: %s", error)
    try:
        await journal_bus.wait_connected(_NATS_SECONDS)
        return await stream.declare()
    except Unavailable as error:
        journal_bus.require_permissions()
        # A cluster may be electing its leader. The stream is made when it is first needed.
        return log.warning("%s", error)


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
    except ExceptionGroup as errors:
        # Not `except*`: Python 3.11.2, which Debian 12 ships, wraps what that raises in a new group.
        if all(isinstance(error, RescindError) for error in errors.exceptions):
            raise errors.exceptions[0] from None
        raise


@asynccontextmanager
async def _store(settings: Settings) -> AsyncIterator[Store]:
    """Redis may still be starting, or loading its data."""
    give_up = time.monotonic() + settings.start_within
    async with AsyncExitStack() as stack:
        while True:
            try:
                opening = open_store(
                    settings.redis_url, settings.partitions, watched=True, replicas=settings.replicas
                )
                await _require_durable(store := await stack.enter_async_context(opening), settings)
                break
            except Unavailable:
                if time.monotonic() > give_up:
                    raise
            await asyncio.sleep(0.1)
        yield store


async def _require_durable(store: Store, settings: Settings) -> None:
    known = store.router.known
    for node in await durability.primaries(store.router.topology, store.partitions):
        if node.leans_on_replicas:
            known.fewest = 1
        for hazard in durability.hazards(node, known.wanted(len(node.replicas))):
            if not settings.trust_redis:
                raise Invalid(f"{hazard}. To run on it as it is, pass --trust-redis")
            log.warning("%s", hazard)
