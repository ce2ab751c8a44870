"""Running `rescind dev` as a throwaway stack, the way a user would."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.stack import Addresses
from rescind_fence.errors import Unavailable

RESCIND = (sys.executable, "-m", "rescind_controlplane")


@contextmanager
def temporary_stack(env: Mapping[str, str] | None = None) -> Iterator[Addresses]:
    with tempfile.TemporaryDirectory(prefix="rescind-") as data, stack_in(data, env) as addresses:
        yield addresses


@contextmanager
def stack_in(data: str, env: Mapping[str, str] | None = None) -> Iterator[Addresses]:
    with Child([*RESCIND, "dev", "--data", data, "--json"], env=env, stdout=subprocess.PIPE) as dev:
        assert dev.process.stdout is not None
        if not (line := dev.process.stdout.readline()):
            raise Unavailable("the local stack did not start")
        yield msgspec.json.decode(line, type=Addresses)
