"""A loopback port that passes its connections on to another. A subclass changes what is passed."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Self

from rescind_controlplane.devtools.local.servers import HOST


class Forwarder:
    """Listens on a free `port` inside `async with`."""

    port: int

    def __init__(self, upstream: int) -> None:
        self.upstream = upstream
        self._connections: set[asyncio.Task[None]] = set()
        self._severed = False

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        with self.severed():
            await asyncio.gather(*self._connections, return_exceptions=True)
            await self._server.wait_closed()

    def point_at(self, upstream: int) -> None:
        """As a DNS name or a virtual address is moved. Open connections are closed."""
        with self.severed():
            self.upstream = upstream

    @contextlib.contextmanager
    def severed(self) -> Iterator[None]:
        """Close every connection, and turn new ones away."""
        self._severed = True
        for connection in self._connections:
            connection.cancel()
        try:
            yield
        finally:
            self._severed = False

    async def pump(
        self, source: asyncio.StreamReader, destination: asyncio.StreamWriter, to_server: bool
    ) -> None:
        """Carry one direction until its source closes, which ends the other direction too."""
        while data := await source.read(2**16):
            destination.write(data)
            await destination.drain()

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
            from_server, to_server = await asyncio.open_connection(HOST, self.upstream)
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(self._until_closed(from_client, to_server, to_server=True))
                    pumps.create_task(self._until_closed(from_server, to_client, to_server=False))

    async def _until_closed(
        self, source: asyncio.StreamReader, destination: asyncio.StreamWriter, to_server: bool
    ) -> None:
        await self.pump(source, destination, to_server)
        raise EOFError
