"""Running a host's program in the place of this process, with a session that answers its hooks."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rescind._cancellation.activities import wait_uninterrupted
from rescind._cancellation.stop_window import StopWindow
from rescind._client.client import Client
from rescind._hooks import server
from rescind._hooks.host import Host
from rescind._hooks.runs import Runs
from rescind._hooks.session import Session
from rescind._processes.front import Front
from rescind._run.subprocesses import _exit_status


async def run_agent(
    client: Client,
    intent: str,
    version: int,
    scope: str,
    host: Host,
    command: Sequence[str],
    env: Mapping[str, str],
    front: Front,
) -> None:
    """However this ends, the program and every descendant have. It raises `Revoked` if a stop ended them."""
    runs = Runs(client, intent, scope, [f"the command {os.path.basename(command[0])}"])
    await runs.open(version)
    session, failure = Session(runs), None
    try:
        async with server.serve(host.protocol(session)) as folder:
            start = host.start(command, folder)
            variables = {**env, **start.env, "RESCIND_INTENT": intent, server.VARIABLE: str(folder)}
            await runs.live()
            await _supervise(runs, session, start.command, variables, front)
    except Exception as error:
        failure = error
        raise
    finally:
        await wait_uninterrupted(asyncio.ensure_future(_close(runs, session, failure)))


async def _supervise(
    runs: Runs, session: Session, command: Sequence[str], env: Mapping[str, str], front: Front
) -> None:
    tree = front.start(command, env)
    stop: asyncio.Future[Any] = asyncio.ensure_future(runs.until_ended())
    try:
        await asyncio.wait([tree.exited, stop], return_when=asyncio.FIRST_COMPLETED)
        if not stop.done():
            await session.close()
            front.status = _exit_status(tree)
            if tree.has_survivors():
                # The caller need not wait for them, but a run stays open, so that a stop reaches them.
                front.finish(front.status)
            await asyncio.wait([tree.ended, stop], return_when=asyncio.FIRST_COMPLETED)
        if stop.done():
            stop.result()
    finally:
        stop.cancel()
        if not tree.ended.done():
            # The run's own window may have been opened by a pause, and have passed long ago.
            window = StopWindow(runs.run._state.window.seconds)
            await wait_uninterrupted(asyncio.ensure_future(tree.stop(window)))


async def _close(runs: Runs, session: Session, failure: Exception | None) -> None:
    await session.close()
    await runs.close(failure)
