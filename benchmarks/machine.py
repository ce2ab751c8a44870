"""What a benchmark ran on."""

import os
import platform
import statistics
import tempfile
import time

from rescind_controlplane.devtools.local import programs


def describe() -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), load {os.getloadavg()[0]:.1f} at the start, "
        f"fsync {_fsync_seconds() * 1000:.2f} ms, Python {platform.python_version()}"
    )


def servers() -> str:
    redis, nats = (programs.find(need).version() for need in (programs.REDIS, programs.NATS))
    return "Redis {}.{}, NATS {}.{}".format(*redis, *nats)


def _fsync_seconds() -> float:
    """In the temporary folder, where every server keeps its data. Near zero, that folder is in memory."""
    took = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(50):
            began = time.monotonic()
            file.write(bytes(100))
            os.fsync(file.fileno())
            took.append(time.monotonic() - began)
    return statistics.median(took)
