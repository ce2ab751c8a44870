"""Runs the local stack from one process: Redis, NATS, the control plane and a token for each role."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct, field

import rescind
from rescind._shared.discovery import STACK_FILE, Profile
from rescind_controlplane import replica
from rescind_controlplane.devtools.local.servers import (
    CONTROL_PLANE_USER,
    HOST,
    Nats,
    Redis,
    Server,
    write_private,
)
from rescind_controlplane.transports.http.server import listen, url_of
from rescind_controlplane.webhooks import guard, notifier
from rescind_fence.errors import Conflict, Forbidden, Invalid
from rescind_fence.model.tokens import DEFAULT_TENANT, Grant, new_token
from rescind_fence.requests import Role
from rescind_fence.waits import until_set

log = logging.getLogger("rescind")

ROLES = (Role.ADMIN, Role.OWNER, Role.REVIEWER, Role.WORKER)
_WATCH_SECONDS = 0.2


class Addresses(Struct, frozen=True):
    http: str
    redis: str
    nats: str
    profiles: dict[str, Profile]


def _password() -> str:
    return secrets.token_hex(16)


class Credentials(Struct):
    """Kept between runs, with the ports, so that workers can stay up while the stack restarts."""

    redis: str = field(default_factory=_password)
    nats: dict[str, str] = field(
        default_factory=lambda: {str(u): _password() for u in (CONTROL_PLANE_USER, *ROLES)}
    )
    tokens: dict[str, str] = field(default_factory=lambda: {str(Role.ADMIN): new_token()})
    ports: dict[str, int] = field(default_factory=dict)


async def run(data: Path, ready: Callable[[Addresses], None], stop: asyncio.Event) -> None:
    with ExitStack() as running:
        running.enter_context(_locked(data))
        running.callback((data / STACK_FILE).unlink, missing_ok=True)
        kept = _credentials(data / "credentials.json")
        redis = running.enter_context(Redis(data / "redis", kept.redis, kept.ports.get("redis")))
        confined = {str(Role.WORKER): [DEFAULT_TENANT]}
        nats = running.enter_context(Nats(data / "nats", kept.nats, kept.ports.get("nats"), confined))
        http = running.enter_context(_listener(kept.ports.get("http", 0)))
        kept.ports = {"redis": redis.port, "nats": nats.port, "http": http.getsockname()[1]}
        # This Redis is ours and fsyncs, whereas NATS may lose its last writes with the power.
        settings = replica.Settings(
            redis.url,
            nats.url(CONTROL_PLANE_USER),
            kept.tokens[Role.ADMIN],
            http=http,
            trust_redis=True,
            webhooks=notifier.Options(guard.LOOPBACK),
        )

        async def serving() -> None:
            profiles = {str(role): await _profile(nats, kept, role) for role in ROLES}
            write_private(data / "credentials.json", msgspec.json.encode(kept).decode())
            addresses = Addresses(url_of(http), redis.url, settings.nats_url, profiles)
            write_private(data / STACK_FILE, msgspec.json.encode(addresses).decode())
            if not stop.is_set():
                ready(addresses)
            await _supervise([redis, nats], stop)

        await replica.serve(settings, serving)


def _listener(port: int) -> socket.socket:
    try:
        return listen(f"{HOST}:{port}")
    except Invalid:
        return listen(f"{HOST}:0")


async def _supervise(servers: Sequence[Server], stop: asyncio.Event) -> None:
    while not stop.is_set():
        for server in servers:
            if not server.child.alive:
                log.warning(
                    "%s exited with %s; starting it again", server.name, server.child.process.returncode
                )
                server.child.kill()
                await asyncio.to_thread(server.start)
        await until_set(stop, _WATCH_SECONDS)


async def _profile(nats: Nats, kept: Credentials, role: Role) -> Profile:
    url = nats.url(role)
    if token := kept.tokens.get(role):
        with contextlib.suppress(Forbidden):
            async with rescind.connect(url, token):
                return Profile(url, token)
    async with rescind.connect(url, kept.tokens[Role.ADMIN]) as admin:
        kept.tokens[str(role)], _ = await admin.create_token(
            role, role, grants=[Grant()] if role is Role.WORKER else []
        )
    return Profile(url, kept.tokens[role])


def _credentials(path: Path) -> Credentials:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Credentials)
    except FileNotFoundError:
        return Credentials()
    except msgspec.DecodeError as error:
        raise Invalid(
            f"{path} is damaged ({error}). Delete it to get new passwords; no data is lost"
        ) from None


@contextmanager
def _locked(data: Path) -> Iterator[None]:
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data / "lock").open("w")
    except OSError as error:
        raise Invalid(f"{data} cannot hold the stack's data: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another `rescind dev` is using {data}; stop it, or choose --data") from None
        yield
