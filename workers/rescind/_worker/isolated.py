"""The process that runs one isolated task. `isolation.py` starts it."""

import asyncio
import functools
import importlib
import importlib.machinery
import os
import signal
import socket
import sys
import types

import msgspec

from rescind._connection.session import open_session
from rescind._run.state import RunState
from rescind._shared import discovery, fork
from rescind._worker import attempts, isolation
from rescind._worker.line_reader import LineReader
from rescind._worker.task_functions import TaskFunction
from rescind_fence.model.intents import StopKind
from rescind_fence.model.runs import Channel


def _take_notice(state: RunState, notice: isolation.StopNotice) -> None:
    """On a thread, so that a task which blocks the loop still sees its token fire."""
    state.session.loop.call_soon_threadsafe(isolation.apply_notice, state, notice)
    if not notice.revocation or state.is_stopped_by(notice.revocation):
        state.token._fire_from_thread(notice.revocation, notice.via, notice.kind)


async def _run(
    channel: socket.socket, assignment: isolation.TaskAssignment, function: TaskFunction[...]
) -> None:
    writer = await isolation.writer_of(channel)
    started, authority = assignment.started, assignment.started.authority
    assert authority is not None
    async with open_session(
        assignment.profile, (), assignment.timeout, 30, assignment.stop_window, authority.labels, None
    ) as session:
        state = RunState(session, authority.intent, authority.run)
        state.attach(started)
        state.task = started.task
        state.window.on_busy = lambda seconds: isolation.send(writer, isolation.ChildReport(busy_for=seconds))
        state.on_idle = lambda idle: isolation.send(writer, isolation.ChildReport(idle=idle))
        state.on_stop.add(
            lambda: isolation.send(
                writer, isolation.ChildReport(stopped=isolation.notice_of(state), handoff=state.handoff)
            )
        )

        # A service manager may send SIGTERM to every process, not just to the worker.
        drain = functools.partial(state.stop, None, Channel.LOCAL, StopKind.DRAINED)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
        fork.reset_signals_in_children(signal.SIGTERM)

        listener = LineReader(channel, isolation.StopNotice, functools.partial(_take_notice, state))
        # Stop notices that came while this process was starting.
        listener.read()
        await asyncio.sleep(0)
        listener.start()
        outcome = await attempts.attempt(state, function, started.failures)
        state.conclude(outcome)
        await state.wait_for_work()
        state.ended()
        isolation.send(writer, isolation.ChildReport(outcome=outcome))
        writer.transport.set_write_buffer_limits(0)
        await writer.drain()


def _find(source: isolation.Source) -> TaskFunction[...]:
    sys.path[:] = source.path
    module = _run_script(source.script) if source.script else importlib.import_module(source.module)
    found = functools.reduce(getattr, source.name.split("."), module)
    if not isinstance(found, TaskFunction):
        raise SystemExit(f"{source.name} in {source.module} is not a task; declare it with @worker.task")
    return found


def _run_script(path: str) -> types.ModuleType:
    """Under another name, so that what its `__main__` guard protects is not done again."""
    loader = importlib.machinery.SourceFileLoader("__rescind_task__", path)
    module = sys.modules[loader.name] = types.ModuleType(loader.name)
    module.__file__, discovery.loading_script = path, path
    loader.exec_module(module)
    discovery.loading_script = None
    return module


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    assignment = msgspec.json.decode(_first_line(channel), type=isolation.TaskAssignment)
    # Before there is an event loop, as the module would be imported anywhere else.
    asyncio.run(_run(channel, assignment, _find(assignment.source)))
    sys.stdout.flush()
    sys.stderr.flush()
    # Without waiting for threads that the task left behind.
    os._exit(0)


def _first_line(channel: socket.socket) -> bytes:
    """Leaves whatever follows it in the socket."""
    channel.setblocking(True)
    line = b""
    while not line.endswith(b"\n") and (waiting := channel.recv(65536, socket.MSG_PEEK)):
        line += channel.recv(waiting.find(b"\n") + 1 or len(waiting))
    return line


if __name__ == "__main__":
    main()
