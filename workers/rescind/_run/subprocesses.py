"""Running a program that is stopped as its scope is: asked first, then killed, with all that it started."""

import asyncio
import os
import subprocess
from collections.abc import Mapping
from tempfile import TemporaryFile

from rescind._cancellation.activities import to_the_end
from rescind._errors import Revoked
from rescind._processes.process_tree import Folder, ProcessTree
from rescind._run import unfenced
from rescind._run.owned_process import Custody, window_for
from rescind._run.state import Holder
from rescind._shared.process_group import Command
from rescind_fence import scopes
from rescind_fence.model.runs import CheckRun


async def clear(command: Command, holder: Holder, scope: str) -> None:
    """Every command asks the control plane, since the news of a stop may still be on its way."""
    # Its arguments may hold secrets.
    names = [f"the command {os.path.basename(os.fsdecode(command[0]))}"]
    await (
        unfenced.declare(holder, scope, names)
        if unfenced.undeclared(holder, scope, names)
        else _check(holder, scope)
    )


async def supervise(
    command: Command,
    input: bytes | None,
    cwd: Folder,
    env: Mapping[str, str] | None,
    holder: Holder,
    scope: str,
    may_finish: bool,
) -> subprocess.CompletedProcess[bytes]:
    """If this is cancelled or its scope is stopped, it ends once the program and every descendant have."""
    # Nothing is awaited between this and the custody, so no stop falls between them.
    await _raise_if_stopped(holder, scope)
    with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
        given.write(input or b"")
        given.seek(0)
        tree = ProcessTree(command, cwd=cwd, env=env, streams=(given, output, errors))
        custody = Custody(tree, holder, scope, may_finish=may_finish)
        try:
            await asyncio.wait([tree.exited])
            if custody.cut_short:
                await asyncio.wait([tree.ended])
        except asyncio.CancelledError:
            # The run itself may be going on, if it was only the caller that gave up.
            await to_the_end(asyncio.ensure_future(tree.stop(window_for(holder))))
            raise
        if custody.cut_short:
            # Whatever its status, since it may have exited because it was asked to.
            await _raise_if_stopped(holder, scope)
        if isinstance(status := tree.exited.result(), Exception):
            raise status
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(list(command), status, output.read(), errors.read())


async def _check(holder: Holder, scope: str) -> None:
    holder.require()
    if refusal := await holder.ask(CheckRun(holder.authority, scope)):
        holder.refuse(refusal)


async def _raise_if_stopped(holder: Holder, scope: str) -> None:
    holder.require()
    for above in scopes.path(scope):
        if cause := holder.beneath.get(above):
            # For the refusal that any other work in the scope gets.
            await _check(holder, scope)
            raise Revoked(holder.intent, cause)
