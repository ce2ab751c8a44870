"""A Temporal development server on loopback."""

import subprocess
from contextlib import contextmanager

import pytest

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import HOST, free_port
from tests.support.programs import program


@contextmanager
def temporal_server(*options):
    """Gives its address. It has no UI, does not look for newer releases, and by default keeps no file."""
    command = [program("temporal", "temporalio-cli"), "server", "start-dev", "--headless", "--ip", HOST]
    command += ["--disable-config-env", "--disable-config-file", *options]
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
