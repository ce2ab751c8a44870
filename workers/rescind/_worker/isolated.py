"""The process that runs one isolated task. `_isolation` starts it."""

import asyncio
import contextlib
import functools
import importlib
import importlib.machinery
import os
import selectors
import signal
import socket
import sys
import threading
import types
from typing import cast

import msgspec

from rescind._connection.session import open_session
from rescind._run.state import Holder
from rescind._shared import discovery, fork
from rescind._worker import attempts
from rescind._worker.isolation import LINE_BYTES, Brief, News, Report, Source, news_of, send, take
from rescind._worker.task_functions import TaskFunction
from rescind_fence.model.intents import StopKind
from rescind_fence.model.runs import Channel


class _Listener:
    """Reads the worker's news on a thread, so that a task which blocks the loop still sees its token fire."""

    def __init__(self, holder: Holder, incoming: socket.socket) -> None:
        self._holder, self._incoming, self._unfinished = holder, incoming, b""
        incoming.setblocking(False)

    def run(self) -> None:
        # The loop may have closed, and the worker may have gone.
        with selectors.DefaultSelector() as events, contextlib.suppress(RuntimeError, ConnectionError):
            events.register(self._incoming, selectors.EVENT_READ)
            while self.read():
                events.select()

    def read(self) -> bool:
        """Takes what is waiting, and says whether more may come."""
        try:
            data = self._incoming.recv(LINE_BYTES)
        except BlockingIOError:
            return True
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            news = msgspec.json.decode(line, type=News)
            self._holder.session.loop.call_soon_threadsafe(take, self._holder, news)
            if not news.revocation or self._holder.is_stopped_by(news.revocation):
                self._holder.token._fire_from_thread(news.revocation, news.via, news.kind)
        return bool(data)


async def _run(
    channel: socket.socket, incoming: socket.socket, brief: Brief, function: TaskFunction[...]
) -> None:
    _, writer = await asyncio.open_connection(sock=channel)
    cast(asyncio.Transport, writer.transport).pause_reading()
    started, authority = brief.started, brief.started.authority
    assert authority is not None
    async with open_session(
        brief.profile, (), brief.timeout, 30, brief.stop_window, authority.labels, None
    ) as session:
        holder = Holder(session, authority.intent, authority.run)
        holder.attach(started)
        holder.task = started.task
        holder.window.on_busy = lambda seconds: send(writer, Report(busy_for=seconds))
        holder.on_rest = lambda resting: send(writer, Report(resting=resting))
        holder.on_stop.add(lambda: send(writer, Report(stopped=news_of(holder), handoff=holder.handoff)))

        # A service manager may send SIGTERM to every process, not just to the worker.
        drain = functools.partial(holder.stop, None, Channel.LOCAL, StopKind.DRAINED)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
        fork.reset_signals_in_children(signal.SIGTERM)

        listener = _Listener(holder, incoming)
        # News that came while this process was starting.
        listener.read()
        await asyncio.sleep(0)
        threading.Thread(target=listener.run, name="rescind-news", daemon=True).start()
        word = await attempts.attempt(holder, function, started.failures)
        holder.conclude(word)
        await holder.quiet()
        holder.ended()
        send(writer, Report(word=word))
        writer.transport.set_write_buffer_limits(0)
        await writer.drain()


def _find(source: Source) -> TaskFunction[...]:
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
    brief = msgspec.json.decode(_first_line(channel), type=Brief)
    # Before there is an event loop, as the module would be imported anywhere else.
    incoming = channel.dup()
    asyncio.run(_run(channel, incoming, brief, _find(brief.source)))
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
