"""Programs that some tests need. Each comes from PATH, or else from conda-forge or the distribution."""

import fcntl
import os
import shutil
from pathlib import Path

import platformdirs
import pytest

from rescind_controlplane.devtools.local import fetch


def program(name, package, *, debian=False, latest=False):
    """Without it, a test is skipped on a developer's machine and fails in CI. `latest` passes over PATH."""
    if not latest and (found := shutil.which(name)):
        return found
    cache = Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute()
    # Apart, or `rescind dev` could take it for the one that it fetched.
    root = cache / (f"latest-{package}" if latest else package) / ("apt" if debian else "conda")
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
    return (pytest.fail if "CI" in os.environ else pytest.skip)(f"`{name}` is needed, and {problem}")
