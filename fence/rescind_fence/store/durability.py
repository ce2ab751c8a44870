"""Whether Redis, as it is set up, keeps what it acknowledges."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from redis.exceptions import RedisError, ResponseError

from rescind_fence.errors import Unavailable
from rescind_fence.store.topology import Address, Topology, ask
from rescind_fence.transactions import PartitionKeys

_ASK_SECONDS = 3


class Hazard(Struct, frozen=True):
    danger: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.danger}; {self.remedy}"


class Node(Struct, frozen=True):
    name: str
    # From INFO, and from CONFIG GET where that is allowed.
    facts: dict[str, str]
    # The least and the most that its clock can be ahead of ours, in seconds.
    ahead: tuple[float, float]

    @property
    def replicas(self) -> list[Address]:
        lines = (value for name, value in self.facts.items() if name.removeprefix("slave").isdecimal())
        found = [dict(part.split("=", 1) for part in line.split(",")) for line in lines]
        return [(replica["ip"], int(replica["port"])) for replica in found if replica["state"] == "online"]

    @property
    def fsyncs(self) -> bool:
        wanted = {"aof_enabled": "1", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
        return wanted.items() <= self.facts.items()

    @property
    def leans_on_replicas(self) -> bool:
        """They are all that make a write durable, so it must not go on without them."""
        return bool(self.replicas) and not self.fsyncs


async def inspect(topology: Topology, address: Address | None) -> Node:
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            asked = time.time()
            lines = (await ask(topology.connection(address), "INFO")).decode(errors="replace").splitlines()
            facts = dict(line.split(":", 1) for line in lines if ":" in line)
            if facts.get("loading") == "1":
                # Meanwhile it reports its append-only file as off.
                raise RedisError("it is still loading its data")
            clock = int(facts.get("server_time_usec", 0)) / 1e6
            ahead = (clock - time.time(), clock - asked) if clock else (-math.inf, math.inf)
            with contextlib.suppress(ResponseError):
                settings = await ask(topology.connection(address), "CONFIG", "GET", "*appendfsync*")
                facts |= {n.decode(): v.decode() for n, v in zip(settings[::2], settings[1::2], strict=True)}
    except (RedisError, OSError) as error:
        raise Unavailable(f"Redis did not answer: {str(error) or 'timed out'}") from None
    return Node(f"Redis at {address[0]}:{address[1]}" if address else "Redis", facts, ahead)


async def primaries(topology: Topology, partitions: Sequence[PartitionKeys]) -> list[Node]:
    asked = partitions if topology.kind == "cluster" else partitions[:1]
    try:
        addresses = dict.fromkeys([await topology.primary(partition.continuity) for partition in asked])
    except RedisError as error:
        raise Unavailable(f"Redis did not answer: {error}") from None
    return [await inspect(topology, address) for address in addresses]


def hazards(node: Node, confirmations: int) -> Iterator[Hazard]:
    if (policy := node.facts.get("maxmemory_policy")) != "noeviction":
        danger = f"{node.name} may evict a fence under its policy {policy}"
        yield Hazard(danger, "set maxmemory-policy noeviction")
    # What a confirming replica and the journal both have does not depend on this node's disk.
    if node.fsyncs or confirmations:
        return
    if node.facts.get("aof_enabled") != "1":
        danger = f"{node.name} would come back from a restart without its latest writes"
        yield Hazard(danger, "set appendonly yes, or have a replica confirm")
    else:
        known = "does not fsync" if "appendfsync" in node.facts else "will not say whether it fsyncs"
        allow = "" if "appendfsync" in node.facts else "allow CONFIG GET, "
        yield Hazard(
            f"{node.name} {known} each write, and no replica confirms, so a crash could undo a cancel",
            f"{allow}set appendfsync always and no-appendfsync-on-rewrite no, or have a replica confirm",
        )
