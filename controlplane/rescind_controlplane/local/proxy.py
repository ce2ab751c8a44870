"""A loopback proxy that speaks the NATS protocol, and loses, holds or repeats chosen messages.

Faults are made here, on the wire, so that the code under test has no switch for them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace

from rescind_controlplane.local.servers import HOST
from rescind_fence import subjects

_WITH_PAYLOAD = (b"PUB", b"HPUB", b"MSG", b"HMSG")


@dataclass(frozen=True)
class Message:
    to_server: bool
    subject: str
    payload: bytes
    _frame: bytes = field(repr=False)
    _destination: asyncio.StreamWriter = field(repr=False)

    def deliver(self) -> None:
        """Pass it on now. May be called late, out of order, or more than once."""
        if not self._destination.is_closing():
            self._destination.write(self._frame)

    def saying(self, payload: bytes) -> "Message":
        """The same message with another payload. Any headers are part of that, and must keep their length."""
        line = self._frame.partition(b"\r\n")[0].rsplit(maxsplit=1)[0]
        return replace(self, payload=payload, _frame=b"%b %d\r\n%b\r\n" % (line, len(payload), payload))


Match = Callable[[Message], bool]


def events(message: Message) -> bool:
    return message.subject.startswith(f"{subjects.EVENTS}.")


class Trap:
    """Messages that were taken off the wire. They are lost unless delivered."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.caught: list[Message] = []
        self._sprung = asyncio.Event()

    def catch(self, message: Message) -> None:
        self.caught.append(message)
        self._sprung.set()

    async def first(self, timeout: float = 30) -> Message:
        async with asyncio.timeout(timeout):
            await self._sprung.wait()
        return self.caught[0]


class Proxy:
    port: int

    def __init__(self, upstream: int) -> None:
        self._upstream = upstream
        self._diversions: list[tuple[Match, Callable[[Message], None]]] = []
        self._connections: set[asyncio.Task[None]] = set()
        self._severed = False

    @contextmanager
    def trap(self, match: Match) -> Iterator[Trap]:
        trap = Trap(match)
        with self.divert(match, trap.catch):
            yield trap

    @contextmanager
    def divert(self, match: Match, take: Callable[[Message], None]) -> Iterator[None]:
        """Hand matching messages to `take`, in place of delivering them."""
        self._diversions.append((match, take))
        try:
            yield
        finally:
            self._diversions.remove((match, take))

    @contextmanager
    def severed(self) -> Iterator[None]:
        """Close every connection, and turn new ones away."""
        self._severed = True
        for connection in self._connections:
            connection.cancel()
        try:
            yield
        finally:
            self._severed = False

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._severed:
            writer.close()
            return
        task = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _carry(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ExceptionGroup):
            from_server, to_server = await asyncio.open_connection(HOST, self._upstream)
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(self._pump(from_client, to_server, to_server=True))
                    pumps.create_task(self._pump(from_server, to_client, to_server=False))

    async def _pump(
        self, source: asyncio.StreamReader, destination: asyncio.StreamWriter, to_server: bool
    ) -> None:
        """Ends by raising when its source closes, which ends the other direction too."""
        while True:
            line = await source.readuntil(b"\r\n")
            words = line.split()
            if not words or words[0].upper() not in _WITH_PAYLOAD:
                destination.write(line)
                continue
            payload = await source.readexactly(int(words[-1]) + 2)
            message = Message(to_server, words[1].decode(), payload[:-2], line + payload, destination)
            if take := next((take for match, take in self._diversions if match(message)), None):
                take(message)
            else:
                message.deliver()
                await destination.drain()


@asynccontextmanager
async def nats_proxy(upstream: int) -> AsyncIterator[Proxy]:
    """A proxy on a free port, in front of the NATS server on this loopback port."""
    proxy = Proxy(upstream)
    server = await asyncio.start_server(proxy._accept, HOST, 0)
    proxy.port = server.sockets[0].getsockname()[1]
    try:
        yield proxy
    finally:
        server.close()
        with proxy.severed():
            await asyncio.gather(*proxy._connections, return_exceptions=True)
            await server.wait_closed()
