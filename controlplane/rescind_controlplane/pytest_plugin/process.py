"""A user's worker in its own process, as the test sees it. `freezing_worker.py` runs in that process."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec

from rescind import Effect, Invalid, RescindError
from rescind._effects.effect import names_of
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import write_private
from rescind_controlplane.pytest_plugin import freezing_worker
from rescind_controlplane.pytest_plugin.waiting import TIMEOUT, until, until_async

# Its imports may be a whole agent framework's.
_START_SECONDS = 120


class WorkerProcess:
    """A running `rescind worker` that a test can freeze, thaw and kill. `rescind_worker` starts one."""

    def __init__(self, target: str, profile: Profile, folder: Path, owned: ExitStack) -> None:
        if not isinstance(target, str):
            raise Invalid(f"name the worker as module:name, as in shop:worker, not {type(target).__name__}")
        self._target, self._trigger, self._log = target, folder / "freeze-before", folder / "output"
        env = os.environ | {
            "RESCIND_URL": profile.url,
            "RESCIND_TOKEN": profile.token,
            # Whatever the test can import, the worker can.
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        }
        # By its path, so that the worker does not load pytest along with this package.
        command = [sys.executable, "-u", "-P", freezing_worker.__file__, str(self._trigger), target]
        with self._log.open("wb") as log:
            self._child = Child(command, env=env, stdout=log, stderr=subprocess.STDOUT)
        # pytest shows this beside a failure.
        owned.callback(lambda: print(self.output, end=""))
        # Not drained: a frozen worker would have to be thawed for that, and would then act.
        owned.callback(self.kill)
        until(self._started, _START_SECONDS, lambda: f"{target} has not started:\n{self.output}")

    @property
    def pid(self) -> int:
        """The worker's process id."""
        return self._child.process.pid

    @property
    def output(self) -> str:
        """All that it has written to standard output and standard error."""
        return self._log.read_text(errors="replace")

    def freeze(self) -> None:
        """Suspend the process. Once this returns it runs no further, and sends no heartbeat."""
        self._require_alive()
        self._child.freeze()

    def freeze_before(self, *effects: Effect[..., object] | str) -> None:
        """Have it freeze once, when one of these effects (or any) is admitted and about to be called."""
        self._require_alive()
        write_private(self._trigger, msgspec.json.encode(names_of("freeze_before", effects)).decode())

    def wait_frozen(self, *, timeout: float = TIMEOUT) -> None:
        """Wait until the process is frozen, as after `freeze_before`, or raise `TimeoutError`."""
        until(self._frozen, timeout, self._not_frozen)

    async def wait_frozen_async(self, *, timeout: float = TIMEOUT) -> None:
        """The same as `wait_frozen`, for async tests."""
        await until_async(self._frozen, timeout, self._not_frozen)

    def thaw(self) -> None:
        """Let a frozen process continue."""
        self._require_alive()
        self._child.thaw()

    def kill(self) -> None:
        """End it as a crash would: nothing is drained or reported."""
        self._child.kill()

    def _started(self) -> bool:
        self._require_alive()
        return "rescind worker is running" in self.output

    def _frozen(self) -> bool:
        self._require_alive()
        state = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return state is not None and state.si_code == os.CLD_STOPPED

    def _not_frozen(self) -> str:
        why = "no such effect was admitted in it" if self._trigger.exists() else "call freeze_before first"
        return f"{self._target} has not frozen: {why}"

    def _require_alive(self) -> None:
        if not self._child.alive:
            raise RescindError(
                f"{self._target} has ended, with status {self._child.process.returncode}:\n{self.output}"
            )
