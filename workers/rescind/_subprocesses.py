"""Running a program that is stopped as its run is: asked first, and killed with its group when time is up."""

import asyncio
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from tempfile import TemporaryFile

from rescind._invoke import in_thread
from rescind._tether import Command, Tethered
from rescind._underway import to_the_end
from rescind._window import Window

Folder = str | os.PathLike[str] | None


async def supervise(
    command: Command, input: bytes | None, cwd: Folder, env: Mapping[str, str] | None, window: Window
) -> subprocess.CompletedProcess[bytes]:
    """However this ends, the program has ended, and what it left in its group has been killed."""
    _require_program(os.fspath(command[0]), cwd, env)
    # Files rather than pipes, which something that the program left running could hold open.
    with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
        given.write(input or b"")
        given.seek(0)
        program = Tethered(command, stdin=given, stdout=output, stderr=errors, cwd=cwd, env=env)
        exited = asyncio.ensure_future(in_thread(program.process.wait))
        try:
            await asyncio.wait([exited])
        except asyncio.CancelledError:
            await to_the_end(asyncio.ensure_future(_stop(program, exited, window)))
            raise
        finally:
            program.kill_group()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(list(command), exited.result(), output.read(), errors.read())


def _require_program(name: str, cwd: Folder, env: Mapping[str, str] | None) -> None:
    """The shell that starts it would say so with nothing but an exit status."""
    located = os.path.join(cwd or "", name) if "/" in name else name
    if not shutil.which(located, path=os.pathsep.join(os.get_exec_path(env))):
        raise FileNotFoundError(errno.ENOENT, "there is no such program", name)


async def _stop(program: Tethered, exited: asyncio.Future[int], window: Window) -> None:
    program.signal_group(signal.SIGTERM)
    # The run itself may be going on, if it was only the caller that gave up.
    overdue = asyncio.ensure_future((window if window.is_open else Window(window.seconds)).passed())
    await asyncio.wait([exited, overdue], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    overdue.cancel()
    program.kill_group()
    await asyncio.wait([exited])
