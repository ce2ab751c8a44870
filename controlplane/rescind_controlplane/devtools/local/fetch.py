"""Unpacking a distribution's own packages into a folder, without root and without running their scripts."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from subprocess import PIPE, TimeoutExpired
from typing import NamedTuple

from rescind_controlplane.devtools.local.child import Child

_SECONDS = 600

# Whatever the system does after an update is for the system's lists, not for ours.
_APT_CONFIG = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Debug::NoLocking "true";
APT::Install-Recommends "false";
"""


class Failed(Exception):
    """The packages could not be fetched from one source."""


class Source(NamedTuple):
    label: str
    folder: str
    debian: bool
    fetch: Callable[[Sequence[str], Path], None]


def sources() -> Iterator[Source]:
    if shutil.which("apt-get") and shutil.which("dpkg-deb"):
        yield Source("the distribution's", "apt", True, _from_apt)
    if client := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        yield Source("conda-forge's", "conda", False, partial(_from_conda, client))


def _from_apt(packages: Sequence[str], root: Path) -> None:
    # Always the same folder, so that a fetch that was killed is cleared by the next.
    work = root.with_name(f".{root.name}-work")
    shutil.rmtree(work, ignore_errors=True)
    try:
        for folder in ("archives/partial", "lists/partial"):
            (work / folder).mkdir(parents=True)
        (work / "apt.conf").write_text(_APT_CONFIG)
        apt = ["apt-get", "-q", "-c", f"{work}/apt.conf", "-o", f"Dir::Cache={work}"]
        # Takes the packages and whichever of their dependencies this machine lacks.
        download = ["install", "--download-only", "--reinstall", "--yes", *packages]
        try:
            _run(*apt, *download)
        except Failed:
            # The system's package lists are missing or stale, and only root may refresh them.
            apt += ["-o", f"Dir::State::Lists={work}/lists"]
            try:
                _run(*apt, "update")
            except Failed:
                # One broken third-party source fails the whole command, though the rest arrived.
                if not any(work.glob("lists/*Packages*")):
                    raise
            _run(*apt, *download)
        for package in work.glob("archives/*.deb"):
            _run("dpkg-deb", "--extract", str(package), f"{work}/root")
        shutil.rmtree(root, ignore_errors=True)
        (work / "root").rename(root)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _from_conda(client: str, packages: Sequence[str], root: Path) -> None:
    # In place, since an environment cannot be moved once made.
    shutil.rmtree(root, ignore_errors=True)
    channel = "--override-channels", "-c", "conda-forge"
    _run(client, "create", "--yes", "--prefix", str(root), *channel, *packages)


def _run(*command: str) -> None:
    env = os.environ | {"LC_ALL": "C"}
    with Child(command, env=env, stdout=PIPE, stderr=PIPE, text=True, errors="replace") as child:
        try:
            output, errors = child.process.communicate(timeout=_SECONDS)
        except TimeoutExpired as error:
            raise Failed(str(error)) from None
    if status := child.process.returncode:
        lines = (errors.strip() or output.strip()).splitlines()
        raise Failed(" ".join(line.strip() for line in lines[-3:]) or f"{command[0]} exited with {status}")
