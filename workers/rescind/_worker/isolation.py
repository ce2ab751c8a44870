"""Running a task in a process of its own, which can be killed. This is the worker's side.

The worker keeps the lease, receives stops and reports the run's end. The child has its own connection, for
effects and steps. They exchange lines of JSON over a socket pair.
"""

import asyncio
import contextlib
import functools
import socket
import sys
from typing import Any

import msgspec
from msgspec import Struct, field

from rescind._processes.process_tree import ProcessTree
from rescind._run.ending import stopped
from rescind._run.owned_process import OwnedProcess, window_for
from rescind._run.state import RunState
from rescind._shared.discovery import Profile
from rescind._worker.task_functions import TaskFunction
from rescind_fence import wire
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome
from rescind_fence.model.tasks import Started

LINE_BYTES = 4 * wire.MESSAGE_BYTES
# How long a child that has sent its outcome may take to deliver its reports and exit.
_EXIT_SECONDS = 10


class Source(Struct):
    """Where the child finds the function: a module, or the script that the worker was started as."""

    path: list[str]
    module: str
    script: str | None
    name: str


class TaskAssignment(Struct):
    source: Source
    profile: Profile
    timeout: float
    stop_window: float
    started: Started


class StopNotice(Struct):
    """A revocation that may apply to the run or, without one, a local stop of this kind."""

    revocation: Revocation | None
    via: Channel
    kind: StopKind = StopKind.LEASE_LOST


class ChildReport(Struct, omit_defaults=True):
    busy_for: float | None = None
    # When that was said, on the monotonic clock, which the processes share.
    at: float = 0
    idle: bool | None = field(default=None, name="resting")
    # A stop that the child came to know of by itself: from the gate, or by handing off.
    stopped: StopNotice | None = None
    handoff: RunOutcome | None = None
    outcome: RunOutcome | None = field(default=None, name="word")


def send(writer: asyncio.StreamWriter, message: Struct) -> None:
    if not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")


def apply_notice(state: RunState, notice: StopNotice) -> None:
    if notice.revocation:
        state.hear(notice.revocation, notice.via)
    else:
        state.stop(None, notice.via, notice.kind)


def notice_of(state: RunState) -> StopNotice:
    stop = state.token._error()
    return StopNotice(stop.cause, state.token.via or Channel.LOCAL, stop.kind)


async def attempt(
    state: RunState, function: TaskFunction[...], started: Started, profile: Profile
) -> RunOutcome:
    ours, theirs = socket.socketpair()
    with ours, contextlib.ExitStack() as stack, contextlib.ExitStack() as unless_kept:
        with theirs:
            command = [sys.executable, "-P", "-m", "rescind._worker.isolated", str(theirs.fileno())]
            child = ProcessTree(command, pass_fds=[theirs.fileno()])
        unless_kept.callback(child.kill)
        reader, writer = await asyncio.open_connection(sock=ours, limit=LINE_BYTES)
        stack.callback(writer.close)
        state.window.peek = functools.partial(_unread_busy_until, ours)
        stack.callback(setattr, state.window, "peek", None)
        session = state.session
        send(
            writer,
            TaskAssignment(_source(function), profile, session.caller.timeout, session.stop_window, started),
        )
        outcome = await _supervise(state, child.exited, reader, writer)
        # Before the wait for descendants, which may use up the window of a task that stopped in time.
        overdue = not state.window.left and not child.exited.done()
        if outcome and state.is_success(outcome):
            # Its own group holds the likes of a process pool, which nothing would ever shut down.
            child.kill_group()
            # A stop may yet come before the control plane has heard of the success.
            OwnedProcess(child, state, state.authority.scope)
            unless_kept.pop_all()
            return outcome
        if outcome or state.token.revoked:
            await child.stop(window_for(state))
    await asyncio.wait([child.ended])
    if isinstance(status := child.exited.result(), Exception):
        raise status
    if outcome:
        return outcome
    if state.token.revoked:
        outcome = stopped(state)
        return RunOutcome(Ending.KILLED) if outcome.ending is Ending.STOPPED and overdue else outcome
    crash = ConnectionError(f"its process ended with status {status}")
    return RunOutcome(
        Ending.FAILED, f"ProcessExited: {crash}", again_in=function._again_in(crash, started.failures)
    )


async def _supervise(
    state: RunState, exited: asyncio.Future[Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> RunOutcome | None:
    """Returns once the child has exited, or should be killed."""
    state.on_hear = lambda revocation, via: send(writer, StopNotice(revocation, via))
    state.on_stop.add(lambda: send(writer, notice_of(state)))
    for revocation in state.revoked_scopes.values():
        send(writer, StopNotice(revocation, Channel.EVENT))
    if state.token.revoked:
        send(writer, notice_of(state))

    async def overdue() -> None:
        await state.token.wait()
        await state.window.passed()

    listening, late = asyncio.create_task(_listen(state, reader)), asyncio.create_task(overdue())
    try:
        await asyncio.wait([listening, late, exited], return_when=asyncio.FIRST_COMPLETED)
        # Its last line may still be unread, and a process that it forked may hold the socket open.
        await asyncio.wait([listening], timeout=1 if exited.done() else 0)
        await asyncio.wait([late, exited], timeout=_EXIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return listening.result() if listening.done() else None
    finally:
        listening.cancel()
        late.cancel()


async def _listen(state: RunState, reader: asyncio.StreamReader) -> RunOutcome | None:
    with contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            report = msgspec.json.decode(line, type=ChildReport)
            state.handoff = report.handoff or state.handoff
            if report.busy_for is not None:
                state.window.busy_for(report.busy_for)
            if report.idle is not None and state.on_idle:
                state.on_idle(report.idle)
            if report.stopped:
                apply_notice(state, report.stopped)
            if report.outcome:
                return report.outcome
    return None


def _unread_busy_until(channel: socket.socket) -> float | None:
    """From the child's latest report of its effects, which is left in the socket for the loop."""
    # Nothing may be waiting, and the loop may have read a part of the first line.
    with contextlib.suppress(OSError, msgspec.DecodeError):
        *lines, _ = channel.recv(LINE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT).split(b"\n")
        for line in reversed(lines):
            report = msgspec.json.decode(line, type=ChildReport)
            if report.busy_for is not None:
                return report.at + report.busy_for
    return None


def _source(function: TaskFunction[...]) -> Source:
    module, script = function._function.__module__, None
    if module == "__main__":
        main = sys.modules[module]
        module, script = (main.__spec__.name, None) if main.__spec__ else (module, main.__file__)
    return Source(sys.path, module, script, function._function.__qualname__)
