"""Another release of Rescind, to measure beside this code in the same run.

    release.add_option(parser)
    with temporary_stack(given.against.env) as addresses: ...

Any Python process that is started with `env` imports that release, with the dependencies installed here.
"""

import argparse
import atexit
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# The commit of release 0.1.
FIRST = "c1d38f9"
_PACKAGES = "controlplane", "fence", "reconciler", "workers"


class Release(NamedTuple):
    name: str
    folder: Path

    @property
    def env(self) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": os.pathsep.join(str(self.folder / name) for name in _PACKAGES)}


THIS = Release("this code", ROOT)


def named(source: str) -> Release:
    """A checkout's folder, or a git revision, which is unpacked until this process ends."""
    folder = Path(source).resolve() if Path(source).is_dir() else _unpacked(source)
    # Without a package of its own, it would import this code's, and the comparison would be with itself.
    if missing := [name for name in _PACKAGES if not any(folder.glob(f"{name}/rescind*/__init__.py"))]:
        raise argparse.ArgumentTypeError(f"{source} is not Rescind's source: no package in {missing[0]}/")
    return Release("release 0.1" if source == FIRST else source, folder)


def add_option(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Adds `--against`, whose value is a `Release`."""
    parser.add_argument(
        "--against",
        type=named,
        default=default,
        metavar="SOURCE",
        help=f"a git revision or a folder to compare with; release 0.1 is {FIRST}"
        + (f" (default: {default})" if default else ""),
    )


def _unpacked(revision: str) -> Path:
    command = ["git", "archive", "--end-of-options", revision, *_PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        why = archive.stderr.decode().strip()
        raise argparse.ArgumentTypeError(f"{revision} is neither a folder nor a revision of Rescind ({why})")
    folder = tempfile.mkdtemp(prefix="rescind-release-")
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)
