"""nats-py's client, with what it lacks for a NATS that somebody else runs."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol.command import pub_cmd

from rescind._shared.nats_url import Keys

_CONNECT = b"CONNECT "


class Server(NamedTuple):
    version: tuple[int, ...]
    clustered: bool


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


class NatsClient(Client):
    def __init__(self, keys: Keys | None) -> None:
        super().__init__()
        self._keys = keys
        # By subject: handlers that the socket's reader calls itself, with no queue or task between.
        self.inline: dict[bytes, Callable[[Msg], Awaitable[None]]] = {}

    @property
    def server(self) -> Server:
        """The one that it is connected to."""
        return Server(version_of(self._server_info.get("version", "")), "cluster" in self._server_info)

    @property
    def has_backlog(self) -> bool:
        """Whether the socket has yet to take something that was written to it."""
        writer = getattr(self._transport, "_io_writer", None)
        return writer is None or writer.is_closing() or writer.transport.get_write_buffer_size() > 0

    def write(self, subject: str, data: bytes, reply: str) -> None:
        """Publish while connected, with no wait for nats-py's flusher, and no limit on what is buffered."""
        assert self._transport is not None
        # Behind whatever it has yet to flush, such as the subscription for the reply.
        commands, self._pending = [*self._pending, pub_cmd(subject, reply, data)], []
        self._pending_data_size = 0
        # On Python 3.12, `writelines` to a socket that has just failed leaves its descriptor in the loop's
        # selector, which breaks whichever socket gets that number next.
        self._transport.write(b"".join(commands))

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if headers or (handler := self.inline.get(bytes(subject))) is None:
            await super()._process_msg(sid, subject, reply, data, headers)
        else:
            await handler(Msg(self, subject.decode(), reply.decode(), data))

    def _connect_command(self) -> bytes:
        fields = json.loads(super()._connect_command().removeprefix(_CONNECT))
        # nats-py sends these as the URL spells them.
        fields |= {name: unquote(fields[name]) for name in ("user", "pass", "auth_token") if name in fields}
        # Its own reader of credentials never returns from a file that has no JWT.
        if self._keys:
            fields |= self._keys.proof(self._server_info.get("nonce", ""))
        return _CONNECT + json.dumps(fields).encode() + b"\r\n"

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # nats-py reads only the server's limit. That of an account or a user comes in a later INFO.
        if isinstance(limit := info.get("max_payload"), int) and limit > 0:
            self._max_payload = limit
        await super()._process_info(info, initial_connection)
