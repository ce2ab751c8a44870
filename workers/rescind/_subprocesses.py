"""Running a program that is stopped as its run is: asked first, and killed with its group when time is up."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping

from rescind._tether import Command, Tether
from rescind._underway import to_the_end
from rescind._window import Window


async def supervise(
    command: Command,
    input: bytes | None,
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str] | None,
    window: Window,
) -> subprocess.CompletedProcess[bytes]:
    """However this ends, the program has ended, and what it left in its group has been killed."""
    tether = Tether(command)
    try:
        process = await asyncio.create_subprocess_exec(
            *tether.command,
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            pass_fds=[tether.watched],
            start_new_session=True,
        )
        output = asyncio.ensure_future(process.communicate(input))
        try:
            await asyncio.wait([output])
        except asyncio.CancelledError:
            await to_the_end(asyncio.ensure_future(_stop(tether, process.pid, output, window)))
            raise
        tether.signal(process.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(list(command), await process.wait(), *output.result())
    finally:
        tether.cut()


async def _stop(
    tether: Tether, leader: int, ended: asyncio.Future[tuple[bytes, bytes]], window: Window
) -> None:
    tether.signal(leader, signal.SIGTERM)
    # The run itself may be going on, if it was only the caller that gave up.
    overdue = asyncio.ensure_future((window if window.is_open else Window(window.seconds)).passed())
    await asyncio.wait([ended, overdue], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    overdue.cancel()
    tether.signal(leader, signal.SIGKILL)
    await asyncio.wait([ended])
