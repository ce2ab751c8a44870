"""A replica of Redis is promoted while its primary is still at work."""

import asyncio
from random import Random

from rescind_controlplane.devtools.chaos.redis_faults import follow, primary, replicas_of
from rescind_controlplane.devtools.chaos.schedule import PLANES, Planned
from rescind_controlplane.devtools.chaos.stack import Stack
from rescind_controlplane.devtools.local.servers import Redis
from rescind_controlplane.devtools.local.topologies import Sentinels, command, wait_until


async def split(stack: Stack, fault: Planned) -> None:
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
