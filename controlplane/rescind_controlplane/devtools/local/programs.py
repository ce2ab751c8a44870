"""Finding redis-server and nats-server: on PATH, else in the user's cache, else by fetching them into it."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from rescind_controlplane.devtools.local import fetch
from rescind_fence.errors import Unavailable
from rescind_fence.limits import OLDEST_REDIS


class Need(NamedTuple):
    # The first is also the name of its package.
    names: tuple[str, ...]
    oldest: tuple[int, int]
    debian_packages: tuple[str, ...]
    # The one command to run where it cannot be fetched, by package manager.
    install: dict[str, str]


REDIS = Need(
    ("redis-server", "valkey-server"),
    OLDEST_REDIS,
    ("redis-server", "redis-tools"),
    {
        "brew": "brew install redis",
        "dnf": "sudo dnf install valkey",
        "pacman": "sudo pacman -S valkey",
        "apk": "sudo apk add redis",
        "zypper": "sudo zypper install valkey",
        "": "conda install -c conda-forge redis-server",
    },
)
NATS = Need(
    ("nats-server",),
    (2, 9),
    ("nats-server",),
    {
        "brew": "brew install nats-server",
        "dnf": "sudo dnf install nats-server",
        "apk": "sudo apk add nats-server",
        "": "go install github.com/nats-io/nats-server/v2@latest",
    },
)


class Program(NamedTuple):
    path: str
    env: dict[str, str]

    def version(self) -> tuple[int, int] | None:
        try:
            shown = subprocess.run(
                [self.path, "--version"], env=self.env, capture_output=True, text=True, timeout=30
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        found = re.search(r"\bv=?(\d+)\.(\d+)", shown.stdout)
        return (int(found[1]), int(found[2])) if found else None


def say_on_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def find(need: Need, say: Callable[[str], None] = say_on_stderr) -> Program:
    name, wanted = need.names[0], "{}.{}".format(*need.oldest)
    # Debian keeps nats-server in sbin, which is not on an ordinary user's PATH.
    path = os.environ.get("PATH", os.defpath)
    path += "".join(
        f"{os.pathsep}{entry[:-3]}sbin" for entry in path.split(os.pathsep) if entry.endswith("/bin")
    )
    installed = [
        Program(found, dict(os.environ)) for each in need.names if (found := shutil.which(each, path=path))
    ]
    if program := _usable(need, iter(installed)):
        return program

    cache = Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute() / name
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if program := _usable(need, _cached(need, cache)):
            return program
        problems = [f"{program.path} is older than {wanted}, or does not run" for program in installed]
        say(f"{problems[0]}." if problems else f"{name} is not on PATH.")
        for source in fetch.sources():
            say(f"Fetching {source.label} build of {name} into {cache} (no root, no system service).")
            try:
                source.fetch(need.debian_packages if source.debian else (name,), cache / source.folder)
            except fetch.Failed as error:
                problems.append(f"{source.label} build could not be fetched: {error}")
                continue
            if program := _usable(need, _cached(need, cache)):
                return program
            problems.append(f"{source.label} build is older than {wanted}, or does not run")
    command = next(command for tool, command in need.install.items() if not tool or shutil.which(tool))
    raise Unavailable(
        "\n".join([f"{name} {wanted} or later is needed.", *problems, f"Install it with: {command}"])
    )


def _usable(need: Need, programs: Iterator[Program]) -> Program | None:
    return next((program for program in programs if (program.version() or (0, 0)) >= need.oldest), None)


def _cached(need: Need, cache: Path) -> Iterator[Program]:
    for root in sorted(cache.iterdir()):
        # The packages' libraries are unpacked beside them, where the loader would not look.
        libraries = [
            str(folder) for pattern in ("usr/lib/*-linux-*", "lib/*-linux-*") for folder in root.glob(pattern)
        ]
        inherited = [path] if (path := os.environ.get("LD_LIBRARY_PATH")) else []
        env = os.environ | ({"LD_LIBRARY_PATH": os.pathsep.join(libraries + inherited)} if libraries else {})
        for folder in ("usr/bin", "usr/sbin", "bin"):
            if (found := root / folder / need.names[0]).is_file():
                yield Program(str(found), env)
