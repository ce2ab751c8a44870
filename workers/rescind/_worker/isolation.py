"""Running a task in a process of its own, which can be killed. This is the worker's side.

The worker keeps the lease, receives stops and reports the run's end. The child has its own connection, for
effects and steps. They exchange lines of JSON over a socket pair.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Iterator
from typing import Any, cast

import msgspec
from msgspec import Struct, field

from rescind._processes.process_tree import ProcessTree
from rescind._run.ending import stopped
from rescind._run.owned_process import OwnedProcess, window_for
from rescind._run.state import RunState
from rescind._shared.discovery import Profile
from rescind._worker.line_reader import LineReader
from rescind._worker.task_functions import TaskFunction
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome
from rescind_fence.model.tasks import Started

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
    idle: bool | None = field(default=None, name="resting")
    # A stop that the child came to know of by itself: from the gate, or by handing off.
    stopped: StopNotice | None = None
    handoff: RunOutcome | None = None
    outcome: RunOutcome | None = field(default=None, name="word")


# None comes last.
_Reports = asyncio.Queue[ChildReport | None]


async def writer_of(channel: socket.socket) -> asyncio.StreamWriter:
    """Reading is left to a `LineReader`."""
    _, writer = await asyncio.open_connection(sock=channel)
    cast(asyncio.Transport, writer.transport).pause_reading()
    return writer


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
        writer = await writer_of(ours)
        stack.callback(writer.close)
        reports = stack.enter_context(_reports(state, ours))
        session = state.session
        send(
            writer,
            TaskAssignment(_source(function), profile, session.caller.timeout, session.stop_window, started),
        )
        outcome = await _supervise(state, child.exited, reports, writer)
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
    state: RunState, exited: asyncio.Future[Any], reports: _Reports, writer: asyncio.StreamWriter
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

    listening, late = asyncio.create_task(_listen(state, reports)), asyncio.create_task(overdue())
    try:
        await asyncio.wait([listening, late, exited], return_when=asyncio.FIRST_COMPLETED)
        # Its last line may still be unread, and a process that it forked may hold the socket open.
        await asyncio.wait([listening], timeout=1 if exited.done() else 0)
        await asyncio.wait([late, exited], timeout=_EXIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return listening.result() if listening.done() else None
    finally:
        listening.cancel()
        late.cancel()


@contextlib.contextmanager
def _reports(state: RunState, channel: socket.socket) -> Iterator[_Reports]:
    reports, later = _Reports(), state.session.loop.call_soon_threadsafe

    def take(report: ChildReport) -> None:
        # The standby thread needs these two, while another task blocks the loop.
        if report.busy_for is not None:
            state.window.busy_for(report.busy_for)
        state.outcome = state.outcome or report.outcome
        later(reports.put_nowait, report)

    LineReader(channel, ChildReport, take).start(lambda: later(reports.put_nowait, None))
    try:
        yield reports
    finally:
        # A process that the child forked may hold the other end open.
        with contextlib.suppress(OSError):
            channel.shutdown(socket.SHUT_RD)


async def _listen(state: RunState, reports: _Reports) -> RunOutcome | None:
    while report := await reports.get():
        state.handoff = report.handoff or state.handoff
        if report.idle is not None and state.on_idle:
            state.on_idle(report.idle)
        if report.stopped:
            apply_notice(state, report.stopped)
        if report.outcome:
            return report.outcome
    return None


def _source(function: TaskFunction[...]) -> Source:
    module, script = function._function.__module__, None
    if module == "__main__":
        main = sys.modules[module]
        module, script = (main.__spec__.name, None) if main.__spec__ else (module, main.__file__)
    return Source(sys.path, module, script, function._function.__qualname__)
