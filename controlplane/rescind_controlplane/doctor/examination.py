"""Runs every check. One that cannot be made is itself a finding, and the others go on."""

import asyncio
from collections.abc import AsyncIterator

from rescind._connection.calls import Caller, new_id
from rescind._shared.background import Tasks
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.doctor import nats_checks, redis_checks, work_checks
from rescind_controlplane.doctor.model import CheckOptions, Finding
from rescind_fence import subjects
from rescind_fence.errors import RescindError
from rescind_fence.model.tokens import new_token
from rescind_fence.store.router import RedisRouter
from rescind_fence.store.store import DEFAULT_PARTITIONS, PARTITION_COUNT, Store
from rescind_fence.transactions import PartitionKeys

_FIXES = {
    "redis": "check --redis, and that every primary is running",
    "nats": "check --nats, and that the server is running",
}


async def examine(options: CheckOptions) -> list[Finding]:
    # With these settings a read writes nothing, so it works even where the control plane's reads fail.
    router, bus = RedisRouter(options.redis_url, watched=False, replicas=0), NatsConnection(options.nats_url)
    try:
        redis, nats = await asyncio.gather(
            _redis(Store(router), options), _collect("nats", _nats(bus, options.nats_url))
        )
    finally:
        await router.close()
    return [*redis, *nats]


async def _collect(part: str, check: AsyncIterator[Finding]) -> list[Finding]:
    found = []
    try:
        async for finding in check:
            found.append(finding)
    except RescindError as error:
        found.append(Finding(part, "problem", str(error), _FIXES[part]))
    return found


async def _redis(store: Store, options: CheckOptions) -> list[Finding]:
    found = await _collect("redis", _layout(store))
    checks = [
        work_checks.partitions(store),
        work_checks.queues(store, options.lag),
        work_checks.journal(store, options.lag),
        work_checks.operations(store),
    ]
    for check in [redis_checks.examine(store, options), *([] if found else checks)]:
        found += await _collect("redis", check)
    return list(dict.fromkeys(found))


async def _layout(store: Store) -> AsyncIterator[Finding]:
    # Without a layout, these are where a first start would put its partitions.
    store.partitions = list(map(PartitionKeys, range(DEFAULT_PARTITIONS)))
    if count := await store.read(store.home, PARTITION_COUNT):
        store.partitions = list(map(PartitionKeys, range(count)))
    else:
        yield Finding("partitions", "problem", "this Redis holds no store", "start rescind serve on it")


async def _nats(bus: NatsConnection, url: str) -> AsyncIterator[Finding]:
    caller = Caller(bus, new_token(), f"{subjects.inboxes_of(bus.user)}.{new_id()}", nats_checks.SECONDS)
    connection = Tasks()
    try:
        await bus.listen(caller.inbox, caller.receive)
        connection.spawn(bus.run())
        connection.spawn(caller.run())
        await bus.wait_connected(nats_checks.SECONDS)
        reached = nats_checks.server(bus.server.version, bus.max_payload)
        for finding in (*reached, *await nats_checks.each_server(url)):
            yield finding
        # First, since a server whose disk is full can stop reading from whoever asks about a stream.
        yield await nats_checks.gate(caller)
        async for finding in nats_checks.streams(bus):
            yield finding
    finally:
        await connection.cancel()
