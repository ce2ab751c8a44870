"""Running a program that is stopped as its scope is: asked first, then killed, with all that it started."""

import asyncio
import os
import subprocess
from collections.abc import Mapping
from tempfile import TemporaryFile

from rescind._cancellation.activities import wait_uninterrupted
from rescind._errors import Revoked
from rescind._processes.front import Front
from rescind._processes.process_tree import Folder, ProcessTree
from rescind._run import unfenced
from rescind._run.owned_process import OwnedProcess, window_for
from rescind._run.state import RunState
from rescind._shared.process_group import Command
from rescind_fence import scopes
from rescind_fence.model.runs import CheckRun


async def authorize(command: Command, state: RunState, scope: str) -> None:
    """Every command asks the control plane, since the news of a stop may still be on its way."""
    # Its arguments may hold secrets.
    names = [f"the command {os.path.basename(os.fsdecode(command[0]))}"]
    if unfenced.undeclared(state, scope, names):
        await unfenced.declare(state, scope, names)
    else:
        await _check(state, scope)


async def supervise(
    command: Command,
    input: bytes | None,
    cwd: Folder,
    env: Mapping[str, str] | None,
    state: RunState,
    scope: str,
    may_finish: bool,
) -> subprocess.CompletedProcess[bytes]:
    """If this is cancelled or its scope is stopped, it ends once the program and every descendant have."""
    # Nothing is awaited between this and `OwnedProcess`, so no stop falls between them.
    await _raise_if_stopped(state, scope)
    with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
        given.write(input or b"")
        given.seek(0)
        tree = ProcessTree(command, cwd=cwd, env=env, streams=(given, output, errors))
        owned = OwnedProcess(tree, state, scope, may_finish=may_finish)
        try:
            await asyncio.wait([tree.exited])
            if owned.cut_short:
                await asyncio.wait([tree.ended])
        except asyncio.CancelledError:
            # The run itself may be going on, if it was only the caller that gave up.
            await wait_uninterrupted(asyncio.ensure_future(tree.stop(window_for(state))))
            raise
        if owned.cut_short:
            # Whatever its status, since it may have exited because it was asked to.
            await _raise_if_stopped(state, scope)
        if isinstance(status := tree.exited.result(), Exception):
            raise status
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(list(command), status, output.read(), errors.read())


async def supervise_attached(
    command: Command, env: Mapping[str, str], front: Front, state: RunState, scope: str
) -> None:
    """Run a program in the place of `front`. However this ends, the program and every descendant have."""
    await authorize(command, state, scope)
    await _raise_if_stopped(state, scope)
    tree = front.start(command, env)
    owned = OwnedProcess(tree, state, scope)
    try:
        await asyncio.wait([tree.exited])
        if not owned.cut_short and not state.token.revoked and tree.has_survivors():
            # The caller need not wait for them, but the run stays open, so that a stop reaches them.
            front.finish(_exit_status(tree))
        await asyncio.wait([tree.ended])
    except asyncio.CancelledError:
        await wait_uninterrupted(asyncio.ensure_future(tree.stop(window_for(state))))
        raise
    finally:
        if tree.exited.done() and not owned.cut_short:
            front.status = _exit_status(tree)


def _exit_status(tree: ProcessTree) -> int:
    if isinstance(status := tree.exited.result(), Exception):
        raise status
    return status


async def _check(state: RunState, scope: str) -> None:
    state.require()
    if refusal := await state.ask(CheckRun(state.authority, scope)):
        state.refuse(refusal)


async def _raise_if_stopped(state: RunState, scope: str) -> None:
    state.require()
    for above in scopes.path(scope):
        if cause := state.revoked_scopes.get(above):
            # For the refusal that any other work in the scope gets.
            await _check(state, scope)
            raise Revoked(state.intent, cause)
