"""A Temporal development server on loopback. Its program comes from PATH, or else from conda-forge."""

import fcntl
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import pytest

from rescind_controlplane.local import fetch
from rescind_controlplane.local.child import Child
from rescind_controlplane.local.servers import HOST, free_port


def program():
    if found := shutil.which("temporal"):
        return found
    cache = Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute()
    cache /= "temporal"
    cache.mkdir(parents=True, exist_ok=True)
    # The mark is made last, so that a fetch that was killed is never taken for a whole one.
    path, whole = cache / "conda/bin/temporal", cache / "conda/fetched"
    problem = "there is no micromamba to fetch it with"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = next((source for source in fetch.sources() if not source.debian), None)
        if source and not whole.exists():
            try:
                source.fetch(["temporalio-cli"], cache / "conda")
                whole.touch()
            except fetch.Failed as error:
                problem = f"conda-forge's temporalio-cli could not be fetched: {error}"
        if whole.exists():
            return str(path)
    return (pytest.fail if "CI" in os.environ else pytest.skip)(f"`temporal` is not on PATH, and {problem}")


@contextmanager
def temporal_server():
    """Gives its address. It keeps nothing on disk, has no UI, and does not look for newer releases."""
    command = [program(), "server", "start-dev", "--headless", "--ip", HOST]
    command += ["--disable-config-env", "--disable-config-file"]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    # Another process may take a free port before the server does. It finds its other ports itself.
    for _ in range(3):
        port = free_port()
        with Child([*command, "--port", str(port)], stdout=subprocess.PIPE) as server:
            # It prints its address once it answers there.
            if any(f":{port}".encode() in line for line in server.process.stdout):
                yield f"{HOST}:{port}"
                return
    pytest.fail("the Temporal server did not start")
