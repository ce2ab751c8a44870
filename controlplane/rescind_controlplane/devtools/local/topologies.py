"""Redis under Sentinel or as a Cluster, and NATS as a cluster, on loopback: for chaos runs and tests."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rescind_controlplane.devtools.local.servers import HOST, Nats, Redis, free_port
from rescind_fence.errors import Unavailable

_NAME = "rescind"
_FORM_SECONDS = 60
# How long a node may be silent before it is replaced.
_DOWN_MILLISECONDS = 1500
_REPLICATION = {"repl_diskless_sync_delay": 0, "repl_timeout": 5, "repl_ping_replica_period": 1}


def command(server: Redis, *words: object) -> Any:
    """One command, with its answer as Redis gave it."""
    options: dict[str, Any] = {"protocol": 2, "decode_responses": True, "retry": Retry(NoBackoff(), 0)}
    connection = redis.Connection(HOST, server.port, password=server.password, socket_timeout=2, **options)  # type: ignore[no-untyped-call]
    try:
        connection.send_command(*words)  # type: ignore[no-untyped-call]
        return connection.read_response()
    finally:
        connection.disconnect()  # type: ignore[no-untyped-call]


def wait_until(condition: Callable[[], object], what: str) -> None:
    give_up = time.monotonic() + _FORM_SECONDS
    while time.monotonic() < give_up:
        with contextlib.suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.05)
    raise Unavailable(f"{what} did not happen within {_FORM_SECONDS} s")


class _Formed(ExitStack):
    def __enter__(self) -> Self:
        try:
            self._form()
        except BaseException:
            self.close()
            raise
        return self

    @abstractmethod
    def _form(self) -> None: ...


class _Replicated(_Formed):
    def __init__(self, folder: Path, password: str) -> None:
        super().__init__()
        self.folder, self.password, self.nodes = folder, password, list[Redis]()

    def primaries(self) -> list[Redis]:
        """Of the nodes that answer."""
        found = []
        for node in self.nodes:
            with contextlib.suppress(redis.RedisError):
                found += [node] if command(node, "ROLE")[0] == "master" else []
        return found

    def online(self) -> int:
        """How many replicas are in step with a primary."""
        return sum(command(node, "INFO", "replication").count("state=online") for node in self.primaries())

    def _add(self, **settings: object) -> Redis:
        folder = self.folder / f"node{len(self.nodes)}"
        node = Redis(folder, self.password, None, masterauth=self.password, **_REPLICATION | settings)
        node.keeps_config = True
        self.nodes.append(self.enter_context(node))
        return node


class Replicas(_Replicated):
    """A primary and two replicas, with nothing to promote them."""

    @property
    def url(self) -> str:
        return self.nodes[0].url

    def _form(self) -> None:
        primary = self._add()
        for _ in range(2):
            self._add(replicaof=f"{HOST} {primary.port}")
        wait_until(lambda: self.online() == 2, "replication")


class _Sentinel(Redis):
    name = "Sentinel"
    keeps_config = True

    def _config(self) -> str:
        lines = [f"bind {HOST}", f"port {self.port}", f"requirepass {self.password}", "set-proc-title no"]
        return "\n".join(
            [*lines, *(f"sentinel {name} {_NAME} {value}" for name, value in self.settings.items()), ""]
        )

    def _arguments(self, config: str) -> list[str]:
        return [config, "--sentinel"]


class Sentinels(Replicas):
    """A primary, two replicas and three sentinels."""

    @property
    def url(self) -> str:
        hosts = ",".join(f"{HOST}:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://:{self.password}@{hosts}/{_NAME}?sentinel_password={self.password}"

    def _form(self) -> None:
        # First, since a sentinel that misses a replica does not look again for ten seconds.
        super()._form()
        watch = {"monitor": f"{HOST} {self.nodes[0].port} 2", "auth-pass": self.password}
        watch |= {"down-after-milliseconds": str(_DOWN_MILLISECONDS), "failover-timeout": "3000"}
        folders = (self.folder / f"sentinel{n}" for n in range(3))
        self.sentinels = [
            self.enter_context(_Sentinel(folder, self.password, None, **watch)) for folder in folders
        ]
        for sentinel in self.sentinels:
            wait_until(partial(self._knows_peers, sentinel), "the sentinels' meeting")

    def _knows_peers(self, sentinel: Redis) -> bool:
        return all(len(command(sentinel, "SENTINEL", kind, _NAME)) == 2 for kind in ("SENTINELS", "REPLICAS"))


class Cluster(_Replicated):
    """Three primaries, each with so many replicas."""

    def __init__(self, folder: Path, password: str, replicas: int = 0) -> None:
        super().__init__(folder, password)
        self._replicas = replicas

    @property
    def url(self) -> str:
        return f"redis+cluster://:{self.password}@" + ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    def _form(self) -> None:
        settings = {"cluster_enabled": "yes", "cluster_node_timeout": _DOWN_MILLISECONDS}
        settings |= {"cluster_require_full_coverage": "no", "cluster_allow_replica_migration": "no"}
        nodes = [self._add(cluster_port=free_port(), **settings) for _ in range(3 * (1 + self._replicas))]
        for number, (low, high) in enumerate(((0, 5460), (5461, 10922), (10923, 16383))):
            command(nodes[number], "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            command(nodes[number], "CLUSTER", "ADDSLOTSRANGE", low, high)
        for node in nodes[1:]:
            command(node, "CLUSTER", "MEET", HOST, nodes[0].port, nodes[0].settings["cluster-port"])
        for number, node in enumerate(nodes[3:]):
            primary = command(nodes[number % 3], "CLUSTER", "MYID")
            wait_until(partial(command, node, "CLUSTER", "REPLICATE", primary), "the nodes' meeting")
        wait_until(lambda: all(map(self._agrees, nodes)) and self.online() == len(nodes) - 3, "the cluster")

    def _agrees(self, node: Redis) -> bool:
        info = command(node, "CLUSTER", "INFO")
        whole = "cluster_state:ok" in info and "cluster_slots_ok:16384" in info
        return whole and command(node, "CLUSTER", "NODES").count("slave") == len(self.nodes) - 3


class NatsCluster(_Formed):
    """Servers that keep the journal together."""

    def __init__(self, folder: Path, passwords: Mapping[str, str], servers: int = 3) -> None:
        super().__init__()
        self.nodes = [Nats(folder / f"node{n}", passwords) for n in range(servers)]

    def url(self, user: str) -> str:
        return ",".join(node.url(user) for node in self.nodes)

    def _form(self) -> None:
        addresses = [f"{HOST}:{free_port()}" for _ in self.nodes]
        routes = [f"nats://{address}" for address in addresses]
        for node, address in zip(self.nodes, addresses, strict=True):
            # Unadvertised, so that a client behind a proxy stays behind it.
            cluster = {"name": _NAME, "listen": address, "routes": routes, "no_advertise": True}
            node.settings["cluster"] = cluster
            self.enter_context(node)
        logs = [node.folder / "server.log" for node in self.nodes]
        elected = "new JetStream cluster metadata leader"
        wait_until(lambda: any(elected in log.read_text() for log in logs), "an election")
