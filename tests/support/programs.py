"""Programs that some tests need. Each comes from PATH, conda-forge, the distribution or npm."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from rescind_controlplane.devtools.local import fetch


def program(name, package, *, debian=False, latest=False):
    """Without it, a test is skipped on a developer's machine and fails in CI. `latest` passes over PATH."""
    if not latest and (found := shutil.which(name)):
        return found
    # Apart, or `rescind dev` could take it for the one that it fetched.
    root = _cache() / (f"latest-{package}" if latest else package) / ("apt" if debian else "conda")
    root.parent.mkdir(parents=True, exist_ok=True)
    # The mark is made last, so that a fetch that was killed is never taken for a whole one.
    path, whole = root / ("usr/bin" if debian else "bin") / name, root / "fetched"
    problem = f"there is no {'apt-get' if debian else 'micromamba'} to fetch it with"
    with (root.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = next((source for source in fetch.sources() if source.debian == debian), None)
        if source and not whole.exists():
            try:
                source.fetch([package], root)
                whole.touch()
            except fetch.Failed as error:
                problem = f"{package} could not be fetched: {error}"
        if whole.exists():
            return str(path)
    return _give_up(f"`{name}` is needed, and {problem}")


def from_npm(name, package, version):
    """The path of a program that is one file, in a package for each platform. No install script is run."""
    package += f"-{sys.platform}-{'x64' if platform.machine() == 'x86_64' else 'arm64'}"
    (root := _cache() / f"{name}-{version}").mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (whole := root / "fetched").exists():
            npm = Path(program("npm", "nodejs"))
            options = ["--prefix", root, "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
            env = os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"}
            command = [npm, "install", *options, f"{package}@{version}"]
            if (done := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
                _give_up(f"{name} could not be installed: {done.stderr[-500:]}")
            whole.touch()
    return root / "node_modules" / package / "bin" / name


def _cache():
    return Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute()


def _give_up(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(reason)
