"""What the effects act on: its own process and SQLite database, with no knowledge of Rescind.

It applies every write that it is sent, however often it has seen the key, so a second admission shows as a
second row. Only a seal makes it refuse. A request is a line of JSON, and so is its answer.
"""

import asyncio
import contextlib
import json
import sqlite3
import sys
import time
from functools import partial
from typing import Any

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE writes (call TEXT, intent TEXT, key TEXT, at REAL);
CREATE INDEX by_key ON writes (intent, key);
CREATE TABLE seals (intent TEXT, key TEXT, through INTEGER, PRIMARY KEY (intent, key, through));
"""
_KEY = "intent = :intent AND key = :key"


def transact(database: sqlite3.Connection, request: dict[str, Any]) -> str | None:
    """The call that wrote the key, if any. For a write, None means that it was sealed out."""
    if request["verb"] == "write":
        if database.execute(f"SELECT 1 FROM seals WHERE {_KEY} AND through >= :attempt", request).fetchone():
            return None
        at = time.clock_gettime(time.CLOCK_MONOTONIC)
        database.execute("INSERT INTO writes VALUES (:call, :intent, :key, :at)", request | {"at": at})
        return str(request["call"])
    if found := database.execute(f"SELECT call FROM writes WHERE {_KEY}", request).fetchone():
        return str(found[0])
    if request["verb"] == "seal":
        database.execute("INSERT OR IGNORE INTO seals VALUES (:intent, :key, :attempt)", request)
    return None


async def _serve(
    database: sqlite3.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    def answer(request: dict[str, Any]) -> None:
        found = transact(database, request)
        if not writer.is_closing():
            writer.write(json.dumps([request["id"], found]).encode() + b"\n")

    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        while True:
            request = json.loads(await reader.readuntil())
            # A delayed write lands even if its sender has given up or died.
            asyncio.get_running_loop().call_later(request.get("delay", 0), answer, request)


async def _main(path: str) -> None:
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(SCHEMA)
    server = await asyncio.start_server(partial(_serve, database), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
