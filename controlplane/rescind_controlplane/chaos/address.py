"""A loopback port that stands for a DNS name or a virtual address, and can be pointed at another Redis."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rescind_controlplane.local.servers import HOST


class Address:
    port: int

    def __init__(self, upstream: int) -> None:
        self.upstream = upstream
        self._connections: set[asyncio.Task[None]] = set()

    def point_at(self, upstream: int) -> None:
        """Its connections are closed too."""
        self.upstream = upstream
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(task := asyncio.create_task(self._carry(reader, writer)))
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _carry(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection(HOST, self.upstream)
            with contextlib.closing(to_server):
                await asyncio.gather(_pump(from_client, to_server), _pump(from_server, to_client))


async def _pump(source: asyncio.StreamReader, destination: asyncio.StreamWriter) -> None:
    with contextlib.closing(destination), contextlib.suppress(OSError):
        while (data := await source.read(2**16)) and not destination.is_closing():
            destination.write(data)
            await destination.drain()


@contextlib.asynccontextmanager
async def address_of(upstream: int) -> AsyncIterator[Address]:
    address = Address(upstream)
    server = await asyncio.start_server(address._accept, HOST, 0)
    address.port = server.sockets[0].getsockname()[1]
    try:
        yield address
    finally:
        server.close()
        address.point_at(upstream)
        await asyncio.gather(*address._connections, return_exceptions=True)
