"""Faults of Redis. Each blocks until it is undone, and returns the period, if any, when no node ran."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable
from random import Random

from redis import RedisError

from rescind_controlplane.devtools.chaos.logs import Outage, now
from rescind_controlplane.devtools.chaos.schedule import PLANES, Planned
from rescind_controlplane.devtools.chaos.stack import Stack
from rescind_controlplane.devtools.local.servers import HOST, Redis
from rescind_controlplane.devtools.local.topologies import Sentinels, command, wait_until


def primary(stack: Stack, fault: Planned) -> Redis:
    """Pick a primary once every replica is in sync, so that faults of Redis do not overlap."""
    if (nodes := stack.replicated) is None:
        return stack.redis[0]
    shards, found = 3 if stack.topology == "cluster" else 1, list[Redis]()

    def whole() -> bool:
        found[:] = nodes.primaries()
        return len(found) == shards and nodes.online() == len(stack.redis) - shards

    wait_until(whole, "replication")
    return Random(fault.seed).choice(found)


def replicas_of(stack: Stack, old: Redis) -> list[Redis]:
    return [node for node in stack.redis if command(node, "ROLE")[:3] == ["slave", HOST, old.port]]


def follow(node: Redis, new: Redis) -> None:
    # Sentinel may be telling it the same, and closing its connections.
    with contextlib.suppress(RedisError):
        command(node, "REPLICAOF", HOST, new.port)
        command(node, "CONFIG", "REWRITE")


def _cut(stack: Stack, fault: Planned) -> None:
    for node in stack.redis:
        command(node, "CLIENT", "KILL", "TYPE", "normal")


def _freeze(stack: Stack, fault: Planned) -> Outage:
    for node in stack.redis:
        node.child.freeze()
    began = now()
    time.sleep(fault.seconds)
    outage = Outage(began, now())
    for node in stack.redis:
        node.child.thaw()
    return outage


def _restart(stack: Stack, fault: Planned) -> Outage | None:
    (node := primary(stack, fault)).child.kill()
    began = now()
    time.sleep(fault.seconds)
    outage = Outage(began, now())
    node.start()
    return None if stack.replicated else outage


def _fail_over(stack: Stack, fault: Planned) -> None:
    old = primary(stack, fault)
    replicas = replicas_of(stack, old)
    # A frozen replica would catch up from its socket. One that cannot sign in really falls behind.
    for node in replicas:
        command(node, "CONFIG", "SET", "masterauth", "wrong")
        command(node, "CLIENT", "KILL", "TYPE", "master")
    time.sleep(fault.seconds)
    old.child.kill()
    for node in replicas:
        command(node, "CONFIG", "SET", "masterauth", node.password)

    def promoted() -> list[Redis]:
        return [node for node in replicas if command(node, "ROLE")[0] == "master"]

    wait_until(promoted, "a promotion")
    old.start()
    if stack.topology == "sentinel":
        # Sentinel would do the same, after some ten seconds in which nothing could be confirmed.
        for new in promoted()[:1]:
            follow(old, new)


def _restore(stack: Stack, fault: Planned) -> Outage:
    node = stack.redis[0]
    command(node, "BGSAVE", "SCHEDULE")
    dump = node.folder / "dump.rdb"
    wait_until(dump.exists, "a snapshot")
    time.sleep(fault.seconds)
    node.child.kill()
    began = now()
    shutil.rmtree(folder := node.folder / "appendonlydir")
    folder.mkdir()
    dump.rename(folder / "appendonly.aof.1.base.rdb")
    (folder / "appendonly.aof.manifest").write_text("file appendonly.aof.1.base.rdb seq 1 type b\n")
    outage = Outage(began, now())
    node.start()
    return outage


def _fill_disk(stack: Stack, fault: Planned) -> None:
    """Redis ends itself when a write to its append-only file is cut short."""
    node = primary(stack, fault)
    files = list(node.folder.glob("appendonlydir/*.incr.aof"))
    with node.disk_full(max(file.stat().st_size for file in files) + 100):
        time.sleep(fault.seconds)
    node.child.kill()
    node.start()


def _flush(stack: Stack, fault: Planned) -> None:
    command(primary(stack, fault), "FLUSHALL")


async def split(stack: Stack, fault: Planned) -> None:
    """Promote a replica while its primary is still at work."""
    old = await asyncio.to_thread(primary, stack, fault)
    new = await asyncio.to_thread(_promote, stack, old)
    if stack.addresses:
        # The other replica of the control plane goes on reaching the old primary, even if it restarts.
        stack.addresses[Random(fault.seed).choice(PLANES)].point_at(new.port)
    await asyncio.sleep(fault.seconds)
    if stack.topology != "cluster":
        await asyncio.to_thread(follow, old, new)
    for address in stack.addresses.values():
        address.point_at(new.port)


def _promote(stack: Stack, old: Redis) -> Redis:
    first, *others = replicas = replicas_of(stack, old)

    def promoted() -> list[Redis]:
        found = [node for node in replicas if command(node, "ROLE")[0] == "master"]
        if not found and isinstance(stack.replicated, Sentinels):
            # It is refused while one is under way, or while no replica is known to be fit.
            command(stack.replicated.sentinels[0], "SENTINEL", "FAILOVER", "rescind")
        return found

    if stack.topology == "cluster":
        command(first, "CLUSTER", "FAILOVER", "TAKEOVER")
    elif stack.topology == "plain":
        command(first, "REPLICAOF", "NO", "ONE")
        command(first, "CONFIG", "REWRITE")
        for other in others:
            follow(other, first)
    wait_until(promoted, "a promotion")
    return promoted()[0]


REDIS_FAULTS: dict[str, Callable[[Stack, Planned], Outage | None]] = {
    "cut_redis": _cut,
    "freeze_redis": _freeze,
    "restart_redis": _restart,
    "fail_over": _fail_over,
    "restore_redis": _restore,
    "flush_redis": _flush,
    "fill_redis_disk": _fill_disk,
}
