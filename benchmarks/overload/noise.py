"""A tenant that keeps a replica busy, in a process of its own. Its addresses and token come on stdin."""

import asyncio
import itertools
import json
import secrets
import sys
from urllib.parse import urlsplit

import uvloop

import rescind

KINDS = ("contended cancels", "large intents", "large listings", "oversized bodies")

_BODY = json.dumps({"objective": "x", "parameters": {"a": [{}] * 280_000}}, separators=(",", ":")).encode()


async def post(http: str, token: str) -> int:
    """A body that is within the limit, swells when it is decoded, and is then refused.

    Gives the status, or 0 if the connection was closed first.
    """
    address = urlsplit(http)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = (
        f"POST /v1/intents HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n"
        f"Idempotency-Key: {secrets.token_hex(8)}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(_BODY)}\r\n\r\n"
    )
    writer.writelines([head.encode(), _BODY])
    try:
        line = await reader.readline()
        return int(line.split()[1]) if line else 0
    except ConnectionError:
        return 0
    finally:
        writer.transport.abort()


async def main(kind: str, url: str, http: str, token: str) -> None:
    objective, numbers = secrets.token_hex(30_000), itertools.count()
    async with rescind.connect(url, token, timeout=60) as client:
        intent = (await client.create("Pay")).id
        if kind == "large listings":
            await asyncio.gather(*(client.create(objective) for _ in range(50)))
        at_once, request = {
            "contended cancels": (200, lambda: client.cancel(intent, scope=str(next(numbers)), wait=0)),
            "large intents": (64, lambda: client.create(objective)),
            "large listings": (12, lambda: client.list(status="active")),
            "oversized bodies": (16, lambda: post(http, token)),
        }[kind]

        async def again_and_again() -> None:
            while True:
                await request()

        await request()
        print("started", flush=True)
        # It is ended sooner by whoever started it.
        async with asyncio.timeout(120):
            await asyncio.gather(*(again_and_again() for _ in range(at_once)))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], *input().split()))
