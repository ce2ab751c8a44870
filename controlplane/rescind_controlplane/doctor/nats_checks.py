"""Whether NATS keeps the journal and the register, and whether a gate answers through it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import SplitResult, urlsplit

import msgspec
from msgspec.structs import replace
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from rescind._connection.calls import Caller
from rescind._shared import nats_url
from rescind._shared.nats_client import version_of
from rescind._shared.nats_connection import FAULTS, NatsConnection
from rescind_controlplane.doctor.model import Finding
from rescind_controlplane.journal import erasures, jetstream, lease, register, stream
from rescind_fence import wire
from rescind_fence.errors import Forbidden, RescindError
from rescind_fence.model.tokens import Hello

SECONDS, _GREETING_SECONDS = 5, 2
_OLDEST, _SYNCS = (2, 9), (2, 10)
_LOSES_STREAMS = {(2, 10, patch) for patch in (20, 21, 22)}
_NEARLY_FULL = 0.8
_PORT = 4222
_READ_THE_LOG = "start rescind serve, or read its log; raise NATS's limit, or free its disk and restart it"


class _Greeting(msgspec.Struct):
    version: str
    max_payload: int


def server(number: tuple[int, ...], max_payload: int) -> list[Finding]:
    version, found = ".".join(map(str, number)), []
    upgrade = "upgrade every server to 2.10.23 or later"
    if number in _LOSES_STREAMS:
        detail = f"NATS {version} can lose a whole stream in a crash"
        found.append(Finding("nats", "problem", detail, upgrade))
    elif number < _OLDEST:
        found.append(Finding("nats", "problem", f"NATS {version} is older than 2.9", upgrade))
    elif number < _SYNCS:
        detail = f"NATS {version} has no sync_interval, so a power cut can lose two minutes of the journal"
        found.append(Finding("nats", "warning", detail, f"{upgrade}, and set sync_interval: always"))
    else:
        detail = f"NATS {version} answers. No client can see its sync_interval, which should be always"
        found.append(Finding("nats", "ok", detail))
    if max_payload < wire.LEAST_PAYLOAD:
        fix = f"raise it to {wire.LEAST_PAYLOAD} or more"
        found.append(Finding("nats", "problem", f"its max_payload is {max_payload} bytes", fix))
    return found


async def each_server(url: str) -> list[Finding]:
    """Check every server in the URL, since a client may get any. `_copies` reports those that are down."""
    servers = [urlsplit(server) for server in nats_url.parse(url).servers]
    found = await asyncio.gather(*map(_faults, servers)) if len(servers) > 1 else []
    return [finding for some in found for finding in some]


async def _faults(url: SplitResult) -> list[Finding]:
    """Find a server's problems from its greeting, which comes before TLS and needs no user."""
    try:
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(url.hostname, url.port or _PORT)
            with contextlib.closing(writer):
                said = msgspec.json.decode((await reader.readline()).removeprefix(b"INFO "), type=_Greeting)
    except (OSError, ValueError, msgspec.DecodeError):
        return []
    where = url.netloc.rpartition("@")[2]
    found = server(version_of(said.version), said.max_payload)
    return [replace(one, detail=f"at {where}, {one.detail}") for one in found if one.level == "problem"]


async def streams(bus: NatsConnection) -> AsyncIterator[Finding]:
    js = bus.jetstream(SECONDS)
    for check, name, examine in (("journal", stream.NAME, _reach), ("register", register.NAME, _renewals)):
        try:
            info = await js.stream_info(name)
            yield _copies(check, name, info)
            yield await examine(js, info)
        except NotFoundError:
            fix = (
                "start rescind serve, which makes it; if that is running, its log names the limit in the way"
            )
            yield Finding(check, "problem", f"there is no stream {name}", fix)
        except FAULTS as error:
            yield _unanswered(check, error)
            return
    # It is made for the first erasure.
    with contextlib.suppress(NotFoundError, *FAULTS):
        yield _copies("erasures", erasures.NAME, await js.stream_info(erasures.NAME))
    with contextlib.suppress(*FAULTS):
        for finding in _storage(await js.account_info()):
            yield finding


def _unanswered(check: str, error: Exception) -> Finding:
    if jetstream.is_absent(error):
        return Finding(check, "problem", "NATS has no JetStream", jetstream.ENABLE)
    fix = "read NATS's log, bring its servers up, and let this user publish to $JS.API.> and read _INBOX.>"
    return Finding(check, "problem", jetstream.cause(error), fix)


async def _reach(js: JetStreamContext, info: api.StreamInfo) -> Finding:
    oldest = await js.get_msg(stream.NAME, 1, ">", next=True) if info.state.messages else None
    size = f"{info.state.bytes / 2**20:.1f} MiB of {(info.config.max_bytes or 0) / 2**20:.0f}"
    since = oldest and oldest.time and oldest.time.isoformat(timespec="seconds")
    return Finding("journal", "ok", f"it reaches back to {since}, in {size}" if since else "it is empty")


async def _renewals(js: JetStreamContext, info: api.StreamInfo) -> Finding:
    """A server whose disk is full may still answer every read. The doctor writes nothing, so it watches."""
    for _ in range(int(lease.SECONDS / 0.2)):
        await asyncio.sleep(0.2)
        if (await js.stream_info(register.NAME)).state.last_seq > info.state.last_seq:
            return Finding("register", "ok", "admission leases are being renewed")
    detail = "no lease is renewed, so nothing is admitted: no replica is running, or NATS's storage is full"
    return Finding("register", "problem", detail, _READ_THE_LOG)


def _copies(check: str, name: str, info: api.StreamInfo) -> Finding:
    copies, cluster = info.config.num_replicas or 1, info.cluster or api.ClusterInfo()
    if info.config.storage == api.StorageType.MEMORY:
        fix = f"back Redis up, and delete the stream {name} for rescind serve to make it again"
        return Finding(check, "problem", "it is kept in memory, and a restart would lose it", fix)
    if copies > 1 and not cluster.leader:
        return Finding(check, "problem", "it has no leader", "bring most of its servers up")
    if behind := [peer.name or "?" for peer in cluster.replicas or () if peer.offline or not peer.current]:
        detail = f"of its {copies} copies, these are down or behind: {', '.join(behind)}"
        return Finding(check, "warning", detail, "bring those servers back")
    if cluster.name and copies < jetstream.COPIES:
        detail = f"it is on {copies} of the cluster's servers, and stops if one is lost"
        fix = f"run three servers, and then: nats stream edit {name} --replicas 3"
        return Finding(check, "warning", detail, fix)
    return Finding(check, "ok", f"it is kept on {copies} server{'s' * (copies > 1)}")


def _storage(account: api.AccountInfo) -> list[Finding]:
    found = []
    for used in (account.tiers or {}).values() or [account]:
        if 0 < (limit := used.limits.max_storage) * _NEARLY_FULL <= used.storage:
            detail = (
                f"the account uses {used.storage / 2**20:.1f} MiB of its storage limit of {limit / 2**20:.0f}"
            )
            fix = "raise the limit, or make room in its other streams"
            found.append(Finding("nats", "warning", detail, fix))
    return found


async def gate(caller: Caller) -> Finding:
    """Call with an unknown token. A refusal shows that a gate is running and can read Redis."""
    try:
        await caller.call(Hello())
    except Forbidden:
        pass
    except RescindError as error:
        fix = "run rescind serve with the role gate or all, and read its log"
        return Finding("gate", "problem", f"no gate answers: {error.__cause__ or error}", fix)
    return Finding("gate", "ok", "a gate answers")
