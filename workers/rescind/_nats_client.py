"""nats-py's client, with what it lacks for a NATS that somebody else runs."""

import json
from urllib.parse import unquote

from nats.aio.client import Client

from rescind._nats_url import Keys

_CONNECT = b"CONNECT "


class NatsClient(Client):
    def __init__(self, keys: Keys | None) -> None:
        super().__init__()
        self._keys = keys

    def _connect_command(self) -> bytes:
        fields = json.loads(super()._connect_command().removeprefix(_CONNECT))
        # nats-py sends these as the URL spells them.
        fields |= {name: unquote(fields[name]) for name in ("user", "pass", "auth_token") if name in fields}
        # Its own reader of credentials never returns from a file that has no JWT.
        if self._keys:
            fields |= self._keys.proof(self._server_info.get("nonce", ""))
        return _CONNECT + json.dumps(fields).encode() + b"\r\n"
