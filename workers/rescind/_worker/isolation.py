"""Running a task in a process of its own, which can be killed. This is the worker's side.

The worker keeps the lease, hears the news and speaks for the run. The child has its own connection, for
effects and steps. They talk in lines of JSON over a socket pair.
"""

import asyncio
import contextlib
import socket
import sys
from typing import Any

import msgspec
from msgspec import Struct

from rescind._processes.process_tree import ProcessTree
from rescind._run.ending import stopped
from rescind._run.owned_process import Custody, window_for
from rescind._run.state import Holder
from rescind._shared.discovery import Profile
from rescind._worker.task_functions import TaskFunction
from rescind_fence import wire
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome
from rescind_fence.model.tasks import Started

LINE_BYTES = 4 * wire.MESSAGE_BYTES
# How long a child that has had its say may take to deliver its reports and exit.
_EXIT_SECONDS = 10


class Source(Struct):
    """Where the child finds the function: a module, or the script that the worker was started as."""

    path: list[str]
    module: str
    script: str | None
    name: str


class Brief(Struct):
    source: Source
    profile: Profile
    timeout: float
    stop_window: float
    started: Started


class News(Struct):
    """A revocation to weigh, or without one, a stop of this kind."""

    revocation: Revocation | None
    via: Channel
    kind: StopKind = StopKind.LEASE_LOST


class Report(Struct, omit_defaults=True):
    busy_for: float | None = None
    resting: bool | None = None
    # A stop that the child came to know of by itself: from the gate, or by handing off.
    stopped: News | None = None
    handoff: RunOutcome | None = None
    word: RunOutcome | None = None


def send(writer: asyncio.StreamWriter, message: Struct) -> None:
    if not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")


def take(holder: Holder, news: News) -> None:
    if news.revocation:
        holder.hear(news.revocation, news.via)
    else:
        holder.stop(None, news.via, news.kind)


def news_of(holder: Holder) -> News:
    stop = holder.token._error()
    return News(stop.cause, holder.token.via or Channel.LOCAL, stop.kind)


async def attempt(
    holder: Holder, function: TaskFunction[...], started: Started, profile: Profile
) -> RunOutcome:
    ours, theirs = socket.socketpair()
    with ours, contextlib.ExitStack() as stack, contextlib.ExitStack() as unless_kept:
        with theirs:
            command = [sys.executable, "-P", "-m", "rescind._worker.isolated", str(theirs.fileno())]
            child = ProcessTree(command, pass_fds=[theirs.fileno()])
        unless_kept.callback(child.kill)
        reader, writer = await asyncio.open_connection(sock=ours, limit=LINE_BYTES)
        stack.callback(writer.close)
        session = holder.session
        send(writer, Brief(_source(function), profile, session.caller.timeout, session.stop_window, started))
        word = await _supervise(holder, child.exited, reader, writer)
        # Before the wait for descendants, which may use up the window of a task that stopped in time.
        overdue = not holder.window.left and not child.exited.done()
        if word and holder.is_success(word):
            # Its own group holds the likes of a process pool, which nothing would ever shut down.
            child.kill_group()
            # A stop may yet come before the control plane has heard of the success.
            Custody(child, holder, holder.authority.scope)
            unless_kept.pop_all()
            return word
        if word or holder.token.revoked:
            await child.stop(window_for(holder))
    await asyncio.wait([child.ended])
    if isinstance(status := child.exited.result(), Exception):
        raise status
    if word:
        return word
    if holder.token.revoked:
        word = stopped(holder)
        return RunOutcome(Ending.KILLED) if word.ending is Ending.STOPPED and overdue else word
    crash = ConnectionError(f"its process ended with status {status}")
    return RunOutcome(
        Ending.FAILED, f"ProcessExited: {crash}", again_in=function._again_in(crash, started.failures)
    )


async def _supervise(
    holder: Holder,
    exited: asyncio.Future[Any],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> RunOutcome | None:
    """Returns once the child has exited, or should be killed."""
    holder.on_hear = lambda revocation, via: send(writer, News(revocation, via))
    holder.on_stop.add(lambda: send(writer, news_of(holder)))
    for revocation in holder.beneath.values():
        send(writer, News(revocation, Channel.EVENT))
    if holder.token.revoked:
        send(writer, news_of(holder))

    async def overdue() -> None:
        await holder.token.wait()
        await holder.window.passed()

    listening, late = asyncio.create_task(_listen(holder, reader)), asyncio.create_task(overdue())
    try:
        await asyncio.wait([listening, late, exited], return_when=asyncio.FIRST_COMPLETED)
        # Its last line may still be unread, and a process that it forked may hold the socket open.
        await asyncio.wait([listening], timeout=1 if exited.done() else 0)
        await asyncio.wait([late, exited], timeout=_EXIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return listening.result() if listening.done() else None
    finally:
        listening.cancel()
        late.cancel()


async def _listen(holder: Holder, reader: asyncio.StreamReader) -> RunOutcome | None:
    with contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            report = msgspec.json.decode(line, type=Report)
            holder.handoff = report.handoff or holder.handoff
            if report.busy_for is not None:
                holder.window.busy_for(report.busy_for)
            if report.resting is not None and holder.on_rest:
                holder.on_rest(report.resting)
            if report.stopped:
                take(holder, report.stopped)
            if report.word:
                return report.word
    return None


def _source(function: TaskFunction[...]) -> Source:
    module, script = function._function.__module__, None
    if module == "__main__":
        main = sys.modules[module]
        module, script = (main.__spec__.name, None) if main.__spec__ else (module, main.__file__)
    return Source(sys.path, module, script, function._function.__qualname__)
