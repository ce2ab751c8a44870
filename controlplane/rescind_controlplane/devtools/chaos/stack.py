"""The servers, proxies and processes of one run, all on loopback."""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

import rescind
from rescind_controlplane.devtools.chaos import target
from rescind_controlplane.devtools.chaos.schedule import CLIENTS, PLANES, WORKERS
from rescind_controlplane.devtools.chaos.workload import ARCHIVE, KEYS, RETAIN_SECONDS, ProcessConfig
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.forwarder import Forwarder
from rescind_controlplane.devtools.local.proxy import Proxy
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats, Redis
from rescind_controlplane.devtools.local.topologies import Cluster, NatsCluster, Replicas, Sentinels
from rescind_fence.errors import Unavailable
from rescind_fence.model.tokens import new_token

# Only reached when something is stuck, or the machine is overwhelmed.
TIMEOUT = 90
_SERVE = ("-m", "rescind_controlplane", "serve", "--grace", "0.1", "--answer-within", "1")


class Process(Child):
    """A Python process that takes commands on standard input. Its standard error goes to a file."""

    def __init__(self, folder: Path, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.name, self.errors, self._unread = name, folder / f"{name}.err", b""
        pipe = subprocess.PIPE
        with self.errors.open("ab") as errors:
            command = [sys.executable, *arguments]
            super().__init__(command, env=os.environ | env, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0)

    async def line(self) -> str:
        assert self.process.stdout is not None
        loop, pipe, ready = asyncio.get_running_loop(), self.process.stdout.fileno(), asyncio.Event()
        while b"\n" not in self._unread:
            ready.clear()
            loop.add_reader(pipe, ready.set)
            try:
                async with asyncio.timeout(TIMEOUT):
                    await ready.wait()
            except TimeoutError:
                raise Unavailable(
                    f"{self.name} said nothing for {TIMEOUT} s: {self._last_errors()}"
                ) from None
            finally:
                loop.remove_reader(pipe)
            if not (more := os.read(pipe, 4096)):
                raise Unavailable(self.exit_message())
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode()

    async def send(self, *words: object) -> None:
        """Send a command, and return once it has been carried out."""
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(words).encode() + b"\n")
        while await self.line() != words[0]:
            pass

    def exit_message(self) -> str:
        return f"{self.name} ended by itself: {self._last_errors()}"

    def _last_errors(self) -> str:
        return " ".join(self.errors.read_text().splitlines()[-3:])


class Stack(contextlib.AsyncExitStack):
    root: rescind.Client

    def __init__(self, folder: Path, seed: int, topology: str, load: int) -> None:
        super().__init__()
        self.folder, self.topology, self._seed, self._load = folder, topology, seed, load
        self.processes: dict[str, Process] = {}
        # Each process reaches each NATS server through a proxy of its own.
        self.proxies: dict[str, list[Proxy]] = {}
        # Under a plain URL, each replica of the control plane reaches Redis through one of these.
        self.addresses: dict[str, Forwarder] = {}
        self._tokens = dict.fromkeys(PLANES, new_token())
        self._starts = Counter[str]()

    async def set_up(self) -> None:
        (self.folder / ARCHIVE).mkdir()
        await asyncio.to_thread(self._start_servers)
        for name in (*PLANES, *CLIENTS):
            self.proxies[name] = [await self.enter_async_context(Proxy(n.port)) for n in self.nats]
        for name in PLANES if self.topology == "plain" else ():
            self.addresses[name] = await self.enter_async_context(Forwarder(self.redis[0].port))
        self.callback(self._kill_processes)
        # By its path and isolated, so that it loads nothing of Rescind's.
        arguments = ["-I", target.__file__, str(self.folder / "target.db")]
        self.processes["target"] = Process(self.folder, "target", arguments, {})
        self._target = int(await self.processes["target"].line())
        await asyncio.gather(*map(self.start, PLANES))
        url = ",".join(node.url("people") for node in self.nats)
        self.root = await self.enter_async_context(rescind.connect(url, self._tokens[PLANES[0]], timeout=20))
        for name in CLIENTS:
            role, grants = ("worker", [rescind.Grant()]) if name in WORKERS else ("owner", [])
            self._tokens[name], _ = await self.root.create_token(
                name, role, grants=grants, tenant="chaos", turns=name in WORKERS
            )
        await asyncio.gather(*map(self.start, CLIENTS))

    async def start(self, name: str) -> None:
        """Start a replica or a client, or start it again, and return once it is connected."""
        user = CONTROL_PLANE_USER if name in PLANES else "workers" if name in WORKERS else "people"
        ways = zip(self.nats, self.proxies[name], strict=True)
        url, token = ",".join(node.url(user, proxy.port) for node, proxy in ways), self._tokens[name]
        if name in PLANES:
            redis_url = self._redis_url
            if address := self.addresses.get(name):
                redis_url = f"{redis_url.rpartition(':')[0]}:{address.port}"
            env = {"RESCIND_REDIS_URL": redis_url, "RESCIND_NATS_URL": url, "RESCIND_ROOT_TOKEN": token}
            # Four partitions reach all three shards.
            flags = ["--partitions", "4" if self.topology == "cluster" else "2", "--limit", "32/1000"]
            flags += ["--retain", f"{RETAIN_SECONDS}s", "--archive", str(self.folder / ARCHIVE)]
            # An address inherited from the shell would have the replicas listen there.
            self.processes[name] = Process(self.folder, name, [*_SERVE, *flags], env | {"RESCIND_HTTP": ""})
            await self.processes[name].line()
            return
        self._starts[name] += 1
        # The lowest last: a worker takes from the end, and the keys that it tries by chance are low.
        keys = [key for key in reversed(range(KEYS * self._load)) if WORKERS[key % len(WORKERS)] == name]
        config = ProcessConfig(
            self._seed, f"{name}.{self._starts[name]}", str(self.folder), self._target, keys, self._load
        )
        module = f"{__package__}.{'worker' if name in WORKERS else 'owner'}"
        arguments = ["-m", module, msgspec.json.encode(config).decode()]
        env = {"RESCIND_URL": url, "RESCIND_TOKEN": token}
        self.processes[name] = Process(self.folder, name, arguments, env)
        await self.processes[name].send("hello")

    def _start_servers(self) -> None:
        users = {user: secrets.token_hex(8) for user in (CONTROL_PLANE_USER, "people", "workers")}
        folder, password = self.folder / "redis", secrets.token_hex(8)
        self.replicated: Replicas | Cluster | None = None
        if self.topology == "alone":
            self.redis = [self.enter_context(Redis(folder, password))]
        else:
            kind = Sentinels if self.topology == "sentinel" else Replicas
            made = Cluster(folder, password, 1) if self.topology == "cluster" else kind(folder, password)
            self.enter_context(made)
            self.replicated, self.redis = made, made.nodes
        if self.topology in ("alone", "plain"):
            self.nats = [self.enter_context(Nats(self.folder / "nats", users))]
        else:
            self.nats = self.enter_context(NatsCluster(self.folder / "nats", users)).nodes
        self._redis_url = (self.replicated or self.redis[0]).url
        self.callback(self._kill_servers)

    def _kill_processes(self) -> None:
        for child in self.processes.values():
            child.kill()

    def _kill_servers(self) -> None:
        """A primary that is asked to stop waits for its replicas."""
        for server in (*self.redis, *self.nats):
            server.child.kill()
