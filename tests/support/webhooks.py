"""A webhook's receiving end, on loopback. It checks signatures with Standard Webhooks' own library."""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest
import standardwebhooks

from tests.support.harness import Deployment, until

# For `start_plane`. The shared deployment refuses loopback, as any does by default.
ALLOW = ("--webhook-allow", "127.0.0.1")


@pytest.fixture(scope="module", name="deployment")
def notifying_deployment(tmp_path_factory):
    """Import this into a module, and its `world` is on two replicas that may send to a `Receiver`."""
    with Deployment(tmp_path_factory.mktemp("notifying")) as private:
        private.start_servers()
        planes = [private.start_plane("--partitions", "4", *ALLOW) for _ in range(2)]
        private.consoles = [plane.http for plane in planes]
        yield private
        assert all(plane.alive for plane in planes)


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["webhook-id"]

    def verified(self, secret):
        return standardwebhooks.Webhook(secret).verify(self.body, self.headers)


class Receiver:
    """`answer` gives a status, or a status and headers; or bytes, or None to say nothing. It may be async."""

    def __init__(self, answer=lambda received: 204, tls=None):
        self.answer, self.received, self.secret = answer, [], None
        self._tls, self._handlers = tls, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle, "127.0.0.1", 0, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/hook/s3cr3t-path"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        # A connection that has just been accepted takes a few turns of the loop to reach its handler.
        for _ in range(5):
            await asyncio.sleep(0)
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    async def _handle(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        ended = asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError
        with contextlib.ExitStack() as stack, contextlib.suppress(*ended):
            # Not `close`, which over TLS may still be under way when the test ends.
            stack.callback(writer.transport.abort)
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            self.received.append(received := Received(first.split()[1], headers, body))
            answer = self.answer(received)
            answer = await answer if asyncio.iscoroutine(answer) else answer
            if isinstance(answer, int | tuple):
                status, more = answer if isinstance(answer, tuple) else (answer, {})
                fields = "".join(f"{name}: {value}\r\n" for name, value in more.items())
                answer = f"HTTP/1.1 {status} X\r\n{fields}content-length: 0\r\n\r\n".encode()
            writer.write(answer or b"")
            await reader.read()

    def messages(self, type=None):
        """Each message once, as it first came. Raises if any signature is wrong."""
        first = {}
        for received in self.received:
            first.setdefault(received.id, received.verified(self.secret))
        return [message for message in first.values() if type in (None, message.get("type"))]

    async def message(self, type, **data):
        """The `data` of the first message of a type that has these values, once there is one."""

        def matching():
            return [m["data"] for m in self.messages(type) if data.items() <= m["data"].items()]

        return (await until(matching))[0]

    def types(self):
        return [message["type"] for message in self.messages()]


async def subscribe(world, answer=lambda received: 204, *, admin=None, **options):
    """A receiver that has been added as a webhook of the world's tenant. It has `id` and `secret`."""
    receiver = await world.enter_async_context(Receiver(answer))
    admin = admin or await world.connect("admin")
    made = await admin.add_webhook(receiver.url, **options)
    receiver.id, receiver.secret = made.id, made.secret
    # Or retries would go to whatever has its port next.
    world.push_async_callback(_remove, admin, made.id)
    return receiver


async def _remove(admin, id):
    if id in [webhook.id for webhook in await admin.list_webhooks()]:
        await admin.remove_webhook(id)
