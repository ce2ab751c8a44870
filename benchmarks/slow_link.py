"""A loopback proxy that carries so many bytes a second each way, and counts them."""

import asyncio
import contextlib
from dataclasses import dataclass

from rescind_controlplane.local.servers import HOST


@dataclass
class Link:
    port: int = 0
    up: int = 0
    down: int = 0


@contextlib.asynccontextmanager
async def slow_link(upstream, rate):
    link, carrying = Link(), set()

    async def pump(source, destination, way):
        with contextlib.suppress(OSError), contextlib.closing(destination):
            while data := await source.read(65536):
                await asyncio.sleep(len(data) / rate)
                setattr(link, way, getattr(link, way) + len(data))
                destination.write(data)

    async def accept(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, upstream)
        for ends in ((from_client, to_server, "up"), (from_server, to_client, "down")):
            carrying.add(asyncio.create_task(pump(*ends)))

    async with await asyncio.start_server(accept, HOST, 0) as server:
        link.port = server.sockets[0].getsockname()[1]
        try:
            yield link
        finally:
            for task in carrying:
                task.cancel()
            await asyncio.gather(*carrying, return_exceptions=True)
