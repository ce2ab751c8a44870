"""A loopback proxy that carries so many bytes a second each way, and counts them."""

import asyncio

from rescind_controlplane.devtools.local.forwarder import Forwarder


class SlowLink(Forwarder):
    def __init__(self, upstream, rate):
        super().__init__(upstream)
        self._rate, self.up, self.down = rate, 0, 0

    async def pump(self, source, destination, to_server):
        while data := await source.read(2**16):
            await asyncio.sleep(len(data) / self._rate)
            if to_server:
                self.up += len(data)
            else:
                self.down += len(data)
            destination.write(data)
