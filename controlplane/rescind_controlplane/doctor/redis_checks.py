"""Whether each Redis node keeps what it acknowledges, and whether enough of them can confirm it."""

from collections.abc import AsyncIterator, Iterator, Sequence

from rescind_controlplane.doctor.model import CheckOptions, Finding, Level
from rescind_fence.errors import Unavailable
from rescind_fence.limits import OLDEST_REDIS
from rescind_fence.store import durability
from rescind_fence.store.connection import SharedState
from rescind_fence.store.store import Store

_NEARLY_FULL = 0.8
_SKEW_SECONDS = 0.25


async def examine(store: Store, options: CheckOptions) -> AsyncIterator[Finding]:
    topology, nodes = store.router.topology, list[durability.Node]()
    promotes = topology.kind != "alone"
    for primary in await durability.primaries(topology, store.partitions):
        fewest = int(promotes or primary.leans_on_replicas)
        wanted = SharedState(False, options.replicas, fewest).wanted(len(primary.replicas))
        yield _replicas(primary, wanted, options.replicas or fewest, promotes=promotes)
        family = [primary]
        for address in primary.replicas:
            try:
                family.append(await durability.inspect(topology, address))
            except Unavailable as error:
                detail = f"the replica at {address[0]}:{address[1]} was not checked: {error}"
                yield Finding("replicas", "warning", detail, "run this where that address can be reached")
        for node in family:
            for finding in (_version(node), *_durability(node, wanted, options), _memory(node)):
                yield finding
        nodes += family
    if len(nodes) > 1:
        yield clocks(nodes)


def _replicas(node: durability.Node, wanted: int, fewest: int, *, promotes: bool) -> Finding:
    online = len(node.replicas)
    detail = f"{node.name} has {online} replicas online, and {wanted} must confirm"
    if online < wanted:
        fix = "bring a replica back, or lower --replicas"
        return Finding("replicas", "problem", f"{detail}, so it acknowledges nothing, not even a cancel", fix)
    if online and not wanted:
        danger = "a promotion can lose its latest writes, which the journal must then restore"
        return Finding("replicas", "warning", f"{detail}, so {danger}", "leave out --replicas 0")
    if promotes and online and online <= fewest:
        danger = "after a failover nothing is acknowledged until the lost node is back"
        return Finding("replicas", "warning", f"{detail}, so {danger}", "add a replica")
    # Two primaries, each with enough of the other nodes to confirm for it.
    if promotes and online and 2 * (fewest + 1) <= online + 1:
        danger = "in a network split, an old primary can take writes that the new one never gets"
        fix = f"pass --replicas {(online + 1) // 2}"
        return Finding("replicas", "warning", f"{detail}, but {danger}", fix)
    return Finding("replicas", "ok", detail)


def _version(node: durability.Node) -> Finding:
    valkey, redis = node.facts.get("valkey_version"), node.facts.get("redis_version", "0")
    detail = f"{node.name} is " + (f"Valkey {valkey}" if valkey else f"version {redis}")
    if tuple(int(part) for part in redis.split(".")[:2] if part.isdecimal()) < OLDEST_REDIS:
        return Finding("version", "problem", detail, "upgrade to {}.{} or later".format(*OLDEST_REDIS))
    return Finding("version", "ok", detail)


def _durability(node: durability.Node, wanted: int, options: CheckOptions) -> Iterator[Finding]:
    level: Level = "warning" if options.trust_redis else "problem"
    if not (hazards := list(durability.hazards(node, wanted))):
        how = "fsyncs each write" if node.fsyncs else "relies on replicas to confirm each write"
        yield Finding("durability", "ok", f"{node.name} evicts nothing, and {how}")
    yield from (Finding("durability", level, hazard.danger, hazard.remedy) for hazard in hazards)
    if node.facts.get("aof_last_write_status", "ok") != "ok":
        yield Finding("durability", "problem", f"{node.name} cannot write to its disk", "free or replace it")


def _memory(node: durability.Node) -> Finding:
    used, most = (int(node.facts.get(name, 0)) for name in ("used_memory", "maxmemory"))
    detail = f"{node.name} uses {used / 2**20:.1f} MiB" + (f" of {most / 2**20:.1f}" if most else "")
    if most and used >= most:
        return Finding("memory", "problem", f"{detail}, so it takes no new work", "raise maxmemory")
    if most and used >= _NEARLY_FULL * most:
        return Finding("memory", "warning", f"{detail}, and will soon refuse new work", "raise maxmemory")
    return Finding("memory", "ok", detail if most else f"{detail}, and has no limit")


def clocks(nodes: Sequence[durability.Node]) -> Finding:
    """Compare the nodes' clocks, using bounds so that a slow answer is never taken for skew."""
    fast, slow = max(nodes, key=lambda node: node.ahead[0]), min(nodes, key=lambda node: node.ahead[1])
    if (skew := fast.ahead[0] - slow.ahead[1]) <= _SKEW_SECONDS:
        return Finding("clocks", "ok", f"no skew over {_SKEW_SECONDS} s was found among {len(nodes)} nodes")
    detail = f"{fast.name} is at least {skew:.2f} s ahead of {slow.name}, which shifts leases and deadlines"
    return Finding("clocks", "problem", detail, "synchronise their clocks with NTP")
