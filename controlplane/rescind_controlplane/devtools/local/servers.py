"""A Redis and a NATS server on loopback, with passwords, each configured as Rescind needs."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from rescind_controlplane.devtools.local import programs
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.transports.nats import permissions
from rescind_fence.errors import Unavailable

HOST = "127.0.0.1"
CONTROL_PLANE_USER = "controlplane"
_START_SECONDS = 120
# Beneath the ports that the system hands out, or another socket could get one while its server restarts.
_PORTS = range(20_000, 32_000)
_CLAIMS_KEPT = 128
_claims: deque[int] = deque()


def free_port() -> int:
    """The UDP port of that number stays bound, so that no other process that calls this gets the same."""
    for port in secrets.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as claim:
            claim.bind((HOST, port))
            socket.create_server((HOST, port)).close()
            _claims.append(claim.detach())
            if len(_claims) > _CLAIMS_KEPT:
                os.close(_claims.popleft())
            return port
    raise Unavailable(f"no free port was found on {HOST} from {_PORTS[0]} to {_PORTS[-1]}")


def write_private(path: Path, text: str) -> None:
    """Readable by its owner alone, and never seen half written."""
    fresh = path.with_name(f"{path.name}.new")
    with open(fresh, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)


class Server(ABC):
    name: str
    need: programs.Need
    child: Child
    # A server that is told its role while it runs writes that down, and must find it after a restart.
    keeps_config = False

    def __init__(self, folder: Path, port: int | None) -> None:
        self.folder, self.port = folder, port or free_port()
        self._program = programs.find(self.need)

    def __enter__(self) -> Self:
        # Another process may take a free port before the server does.
        for tries_left in (2, 1, 0):
            try:
                self.start()
                break
            except Unavailable as error:
                if not tries_left or "already in use" not in str(error):
                    raise
                self.port = free_port()
                (self.folder / "server.conf").unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self.child.stop()

    def start(self) -> None:
        """Start it, or start it again on the same port and data, and return once it answers."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # Passwords go in a file, since any user can read a command line.
        if not (self.keeps_config and (self.folder / "server.conf").exists()):
            write_private(self.folder / "server.conf", self._config())
        log = self.folder / "server.log"
        with log.open("wb") as output:
            command = [self._program.path, *self._arguments("server.conf")]
            self.child = Child(
                command, cwd=self.folder, env=self._program.env, stdout=output, stderr=subprocess.STDOUT
            )
        give_up = time.monotonic() + _START_SECONDS
        while self.child.alive and time.monotonic() < give_up:
            with (
                contextlib.suppress(OSError),
                socket.create_connection((HOST, self.port), timeout=1) as connection,
            ):
                if self._is_ours_and_ready(connection):
                    return
            time.sleep(0.01)
        self.child.kill()
        log_tail = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        raise Unavailable(f"{self.name} did not start. The end of {log}:\n{log_tail}")

    @contextlib.contextmanager
    def disk_full(self, size: int = 0) -> Iterator[None]:
        """On Linux. No file of its can grow past this many bytes."""
        process = psutil.Process(self.child.process.pid)
        before = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        process.rlimit(psutil.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, before)

    @abstractmethod
    def _config(self) -> str: ...
    @abstractmethod
    def _arguments(self, config: str) -> list[str]: ...
    @abstractmethod
    def _is_ours_and_ready(self, connection: socket.socket) -> bool: ...


class Redis(Server):
    name = "Redis"
    need = programs.REDIS

    def __init__(self, folder: Path, password: str, port: int | None = None, **settings: object) -> None:
        """`settings` are added to its configuration, with underscores for hyphens."""
        super().__init__(folder, port)
        self.password = password
        self.settings = {name.replace("_", "-"): value for name, value in settings.items()}

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{HOST}:{self.port}"

    def _config(self) -> str:
        settings = {
            "bind": HOST,
            "port": self.port,
            "requirepass": self.password,
            # A reply must mean that the write is on disk, and no key may vanish to make room.
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
            "save": '""',
            # Its title would overwrite its environment, by which a stray process can be traced.
            "set-proc-title": "no",
        } | self.settings
        return "".join(f"{name} {value}\n" for name, value in settings.items())

    def _arguments(self, config: str) -> list[str]:
        return [config]

    def _is_ours_and_ready(self, connection: socket.socket) -> bool:
        connection.sendall(f"AUTH {self.password}\r\nPING\r\n".encode())
        with connection.makefile("rb") as replies:
            return [replies.readline(), replies.readline()] == [b"+OK\r\n", b"+PONG\r\n"]


class Nats(Server):
    name = "NATS"
    need = programs.NATS

    def __init__(
        self,
        folder: Path,
        passwords: Mapping[str, str],
        port: int | None = None,
        tenants: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """A user that `tenants` names hears the events of those tenants alone."""
        super().__init__(folder, port)
        self._passwords, self._tenants = passwords, tenants or {}
        self._identity = f"rescind-{secrets.token_hex(4)}"
        # Added to its configuration.
        self.settings: dict[str, object] = {}

    def url(self, user: str, port: int | None = None) -> str:
        return f"nats://{user}:{self._passwords[user]}@{HOST}:{port or self.port}"

    def _config(self) -> str:
        users = [
            {"user": user, "password": password, "permissions": self._permissions(user)}
            for user, password in self._passwords.items()
        ]
        config = {
            "server_name": self._identity,
            "listen": f"{HOST}:{self.port}",
            "jetstream": {"store_dir": "."},
            "authorization": {"users": users},
        }
        return json.dumps(config | self.settings, indent=2, ensure_ascii=False)

    def _permissions(self, user: str) -> permissions.Permissions:
        if user == CONTROL_PLANE_USER:
            return permissions.CONTROL_PLANE
        return permissions.of_client(user, self._tenants.get(user))

    def _arguments(self, config: str) -> list[str]:
        return ["--config", config]

    def _is_ours_and_ready(self, connection: socket.socket) -> bool:
        with connection.makefile("rb") as greeting:
            return self._identity.encode() in greeting.readline()
