"""The private socket on which a session answers its host's hooks, and the client that a hook command runs.

A request is its length in decimal, a newline, and a JSON object. The reply is one line of JSON. A client must
take anything else for a failure, and keep its end open while it waits: closing it withdraws the call.
"""

import asyncio
import contextlib
import json
import logging
import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from rescind._hooks.host import Answer
from rescind._shared.background import Tasks

log = logging.getLogger("rescind")

# Names the folder that has `socket`, and the shell script `hook`.
VARIABLE = "RESCIND_HOOKS"
# The client gives up after the session does, and a host must be set to give up later still.
CLIENT_SECONDS, HOST_SECONDS = 90, 120
_REQUEST_BYTES = 64 * 2**20
# A socket's path can have 103 bytes on macOS.
_FOLDER_BYTES = 70

# Perl starts several times faster than Python. Loading its Socket module would double that time.
_PERL = r"""
alarm $ARGV[1]; binmode STDIN; binmode STDOUT; undef $/; $request = <STDIN>;
$address = $^O eq "linux" ? pack("S Z*", 1, $ARGV[0])
    : do { require Socket; Socket::pack_sockaddr_un($ARGV[0]) };
socket(S, 1, 1, 0) && connect(S, $address) or exit 1;
binmode S; select S; $| = 1; print length($request), "\n", $request; $reply = <S>;
$reply =~ /\n\z/ && print(STDOUT $reply) && close(STDOUT) or exit 1;
"""
_PYTHON = r"""
import _signal, _socket, sys
_signal.alarm(int(sys.argv[2]))
request, session, reply = sys.stdin.buffer.read(), _socket.socket(_socket.AF_UNIX), b""
try:
    session.connect(sys.argv[1])
    session.sendall(b"%d\n%b" % (len(request), request))
    while part := session.recv(65536):
        reply += part
except OSError:
    sys.exit(1)
sys.exit(not (reply.endswith(b"\n") and sys.stdout.buffer.write(reply)))
"""


@contextlib.asynccontextmanager
async def serve(answer: Answer, *, seconds: int = CLIENT_SECONDS) -> AsyncIterator[Path]:
    """Give the folder to name in `VARIABLE`. No other user can enter it."""
    requests = Tasks()
    parent = None if len(tempfile.gettempdir().encode()) <= _FOLDER_BYTES else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rescind-", dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "hook").write_text(_script(folder / "socket", seconds))

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            requests.spawn(_answer(answer, reader, writer, seconds))

        server = await asyncio.start_unix_server(accept, folder / "socket")
        try:
            yield folder
        finally:
            server.close()
            await requests.cancel()


def _script(socket: Path, seconds: int) -> str:
    perl = shutil.which("perl")
    client = [perl, "-e", _PERL] if perl else [sys.executable, "-I", "-S", "-c", _PYTHON]
    return (
        f"unset PERL5OPT PERLIO; export LC_ALL=C; exec {shlex.join([*client, str(socket), str(seconds)])}\n"
    )


async def _answer(
    answer: Answer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: int
) -> None:
    waits = Tasks()
    try:
        async with asyncio.timeout(seconds):
            if not 0 < (length := int(await reader.readline())) <= _REQUEST_BYTES:
                raise ValueError(f"it has {length} bytes, and may have from 1 to {_REQUEST_BYTES}")
            if not isinstance(event := json.loads(await reader.readexactly(length)), dict):
                raise ValueError("it is not a JSON object")

        async def reply() -> None:
            writer.write(json.dumps(await answer(event)).encode() + b"\n")
            await writer.drain()

        async def left() -> None:
            with contextlib.suppress(OSError):
                await reader.read(1)

        await asyncio.wait([waits.spawn(reply()), waits.spawn(left())], return_when=asyncio.FIRST_COMPLETED)
    except (ValueError, RecursionError, EOFError, OSError) as error:
        log.info("a hook's request could not be read: %s", error)
    finally:
        writer.close()
        await waits.cancel()
