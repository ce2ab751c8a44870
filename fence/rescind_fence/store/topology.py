"""Which Redis is the primary for a key: the one there is, the one that Sentinel names, or a Cluster's."""

import asyncio
import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, RedisError
from redis.exceptions import ConnectionError as RedisConnectionError

from rescind_fence.errors import Invalid

Address = tuple[str, int]

_URL = re.compile(r"(rediss?)\+(sentinel|cluster)://(?:(.*)@)?([^/?@]+)(?:/([^/?]*))?(/[0-9]+)?(?:\?(.*))?")
_ADDRESS = re.compile(r"\[?(.+?)\]?:([0-9]{1,5})")
_ASK_SECONDS = 0.7
# Whatever the URL says, since it may have been written for another application.
_OURS = {
    # A resend is the caller's decision: redis-py's own could run a script twice unseen.
    "retry": Retry(NoBackoff(), 0),
    "socket_timeout": None,
    "protocol": 2,
    "decode_responses": False,
}


class Topology:
    def __init__(self, url: str) -> None:
        self.kind, self._seeds, self._name = "alone", list[Address](), ""
        self._sentinel_login: dict[str, str | None] = {}
        if url.partition("://")[0].partition("+")[2]:
            url = self._take_apart(url)
        _require_whole(url)
        try:
            options: dict[str, Any] = {**parse_url(url), **_OURS}
            pool = ConnectionPool(**options)
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise Invalid(f"the Redis URL is not usable: {error}") from None
        self._class, self._options = pool.connection_class, pool.connection_kwargs
        for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
            if (file := self._options.get(option)) and not os.access(file, os.R_OK):
                raise Invalid(f"{option} in the Redis URL names {file}, which cannot be read")

    def connection(self, address: Address | None = None, **options: Any) -> AbstractConnection:
        """Not yet connected."""
        where: dict[str, Any] = {"host": address[0], "port": address[1]} if address else {}
        made: AbstractConnection = self._class(**self._options | where | options)
        return made

    async def primary(self, key: str) -> Address | None:
        """None where the URL itself says."""
        if self.kind == "alone":
            return None
        problem = "none of them knows"
        for seed in list(self._seeds):
            try:
                async with asyncio.timeout(_ASK_SECONDS):
                    if found := await (self._ask_sentinel(seed) if self._name else self._ask_node(seed, key)):
                        return found
            except AuthenticationError:
                raise
            except (RedisError, OSError) as error:
                problem = str(error) or "timed out"
            finally:
                # Next time another is asked first, in case this one's word was out of date.
                if self._seeds[0] == seed:
                    self._seeds.append(self._seeds.pop(0))
        raise RedisConnectionError(f"no {self.kind} node named a primary: {problem}")

    async def _ask_sentinel(self, seed: Address) -> Address | None:
        connection = self.connection(seed, db=0, **self._sentinel_login)
        found = await ask(connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        return (found[0].decode(), int(found[1])) if found else None

    async def _ask_node(self, seed: Address, key: str) -> Address | None:
        ranges, slot = await ask(self.connection(seed), "CLUSTER", "SLOTS"), key_slot(key.encode())
        for low, high, (host, port, *_), *_ in ranges:
            # A null or empty endpoint is the host that was asked, and "?" is a node with no name.
            if low <= slot <= high and host != b"?":
                return host.decode() if host else seed[0], port
        return None

    def _take_apart(self, url: str) -> str:
        """Gives the URL of its first node, for redis-py to read the options from."""
        found = _URL.fullmatch(url)
        seeds = [_ADDRESS.fullmatch(seed) for seed in found[4].split(",")] if found else []
        usable = all(seed and 0 < int(seed[2]) < 2**16 for seed in seeds)
        if not found or not usable or bool(found[5]) != (found[2] == "sentinel"):
            raise Invalid(
                "the Redis URL must look like redis+sentinel://:password@host:26379,host:26379/NAME "
                "or redis+cluster://:password@host:6379,host:6379"
            )
        scheme, self.kind, user, hosts, name, database, query = found.groups("")
        self._seeds, self._name = [(seed[1], int(seed[2])) for seed in seeds if seed], name
        options = dict(parse_qsl(query))
        self._sentinel_login = {
            part: options.pop(f"sentinel_{part}", None) for part in ("username", "password")
        }
        return f"{scheme}://{user}@{hosts.partition(',')[0]}{database}?{urlencode(options)}"


def _require_whole(url: str) -> None:
    """Of a URL that its password cuts short, redis-py would quote the password, or go to localhost."""
    try:
        parts = urlsplit(url)
        rest = parts.path + parts.query.partition("=")[0] + parts.fragment
        usable = parts.scheme == "unix" or (parts.port != 0 and "@" not in rest)
    except ValueError:
        usable = False
    if not usable:
        raise Invalid(
            "the Redis URL must look like redis://:password@host:6379/0, "
            "with any / ? # [ or ] in the password percent-encoded"
        )


async def ask(connection: AbstractConnection, *command: str) -> Any:
    """One command on a connection of its own."""
    try:
        await connection.send_command(*command)
        return await connection.read_response()
    finally:
        await connection.disconnect(nowait=True)
