"""A server that the proxy starts. It runs under a supervisor, which ends it if the proxy dies."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from rescind._cancellation.stop_window import StopWindow
from rescind._processes.process_tree import ProcessTree

MESSAGE_BYTES = 64 << 20
# After its input closes, and again after SIGTERM.
_EXIT_SECONDS = 2
# The server gets the pipes themselves. A supervisor that copied its output could be held up by the reader.
_LAUNCH = """
import os, signal, sys
for stream in (0, 1):
    os.dup2(pipe := int(sys.argv[1 + stream]), stream)
    os.close(pipe)
for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored, signal.SIG_DFL)
os.execvp(sys.argv[3], sys.argv[3:])
"""


@contextlib.asynccontextmanager
async def started(command: Sequence[str], env: Mapping[str, str]) -> AsyncIterator[tuple[Any, Any]]:
    """Gives the streams of messages from the server and to it."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"there is no program {command[0]!r}")
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MESSAGE_BYTES)
    async with contextlib.AsyncExitStack() as stack:
        (its_input, writing), (reading, its_output) = os.pipe(), os.pipe()
        source, sink = (stack.enter_context(os.fdopen(*end, 0)) for end in ((reading, "rb"), (writing, "wb")))
        try:
            launch = [sys.executable, "-I", "-S", "-c", _LAUNCH, str(its_input), str(its_output), *command]
            tree = ProcessTree(launch, env=env, pass_fds=[its_input, its_output])
        finally:
            os.close(its_input)
            os.close(its_output)
        stack.callback(tree.kill)
        # What it leaves behind could hold its output open.
        tree.exited.add_done_callback(lambda _: tree.kill())
        output, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
        stack.callback(output.close)
        pipe, flow = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), sink
        )
        writer = asyncio.StreamWriter(pipe, flow, None, loop)
        heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, said = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [asyncio.create_task(_read(reader, heard)), asyncio.create_task(_write(said, writer))]
        try:
            with incoming, outgoing:
                yield incoming, outgoing
        finally:
            await asyncio.wait(pumps[1:], timeout=_EXIT_SECONDS)
            writer.close()
            await asyncio.wait([tree.exited], timeout=_EXIT_SECONDS)
            window = StopWindow(_EXIT_SECONDS)
            window.open()
            await tree.stop(window)
            for pump in pumps:
                pump.cancel()


async def _read(
    reader: asyncio.StreamReader, heard: MemoryObjectSendStream[SessionMessage | Exception]
) -> None:
    with heard, contextlib.suppress(anyio.BrokenResourceError):
        try:
            while line := await reader.readline():
                await heard.send(_parsed(line))
        except ValueError:
            # The call that it answered would wait for ever, so the connection ends.
            await heard.send(ValueError(f"a message of more than {MESSAGE_BYTES >> 20} MiB"))


def _parsed(line: bytes) -> SessionMessage | Exception:
    try:
        return SessionMessage(types.jsonrpc_message_adapter.validate_json(line, by_name=False))
    except ValueError as error:
        unreadable = error
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        if "method" not in (answer := json.loads(line.decode(errors="replace"))):
            why = types.ErrorData(code=types.INTERNAL_ERROR, message="the server's answer could not be read")
            return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=answer["id"], error=why))
    return unreadable


async def _write(said: MemoryObjectReceiveStream[SessionMessage], writer: asyncio.StreamWriter) -> None:
    with said, contextlib.suppress(OSError):
        async for each in said:
            writer.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            await writer.drain()
