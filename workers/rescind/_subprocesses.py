"""Running a program that is stopped as its run is: asked first, then killed, with all that it has started."""

import asyncio
import subprocess
from collections.abc import Mapping
from tempfile import TemporaryFile

from rescind._holder import GENTLE, Holder
from rescind._process_tree import Folder, ProcessTree
from rescind._tether import Command
from rescind._underway import to_the_end
from rescind._window import Window
from rescind_fence.intents.model import StopKind

# The task ended its own attempt, so nobody has stopped it.
_OWN_CHOICE = (StopKind.HANDED_OFF, StopKind.PARKED)


async def supervise(
    command: Command, input: bytes | None, cwd: Folder, env: Mapping[str, str] | None, holder: Holder
) -> subprocess.CompletedProcess[bytes]:
    """If this is cancelled, it ends once the program and every descendant have."""
    with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
        given.write(input or b"")
        given.seek(0)
        tree = ProcessTree(command, cwd=cwd, env=env, streams=(given, output, errors))
        try:
            await asyncio.wait([tree.exited])
        except asyncio.CancelledError:
            # The run itself may be going on, if it was only the caller that gave up.
            window = holder.window if holder.window.is_open else Window(holder.window.seconds)
            await to_the_end(asyncio.ensure_future(tree.stop(window)))
            raise
        _tie_to_run(tree, holder)
        if isinstance(status := tree.exited.result(), Exception):
            raise status
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(list(command), status, output.read(), errors.read())


def was_stopped(holder: Holder) -> bool:
    return holder.token.revoked and holder.token.kind not in _OWN_CHOICE


async def _stop_what_is_left(tree: ProcessTree, holder: Holder) -> None:
    if holder.token.kind in GENTLE:
        # A step that may finish may need it, as tests need the server that was started for them.
        waits = [asyncio.ensure_future(wait) for wait in (holder.underway.wait(), holder.window.passed())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
    await tree.stop(holder.window)


def _tie_to_run(tree: ProcessTree, holder: Holder) -> None:
    """What a program leaves running is stopped if the run is, and goes on if the run simply ends."""

    def stop() -> None:
        if was_stopped(holder):
            # As with an effect under way, the run has not stopped until this has ended.
            holder.effects.adopt(holder.session.effects.spawn(_stop_what_is_left(tree, holder)))

    def let_go() -> None:
        if holder.session.inherited:
            return
        if was_stopped(holder):
            tree.kill()
        else:
            tree.release()

    def forget(_: object) -> None:
        holder.on_stop.discard(stop)
        holder.on_end.remove(let_go)

    holder.on_stop.add(stop)
    holder.on_end.append(let_go)
    tree.ended.add_done_callback(forget)
    stop()
