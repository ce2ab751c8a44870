"""Where a sealable service keeps its records."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Protocol, runtime_checkable

import anyio.to_thread

from rescind_fence.errors import Invalid


@runtime_checkable
class Store(Protocol):
    """Where `Sealable` keeps its records, shared by every replica. Losing one can make a seal untrue."""

    async def read(self, key: str) -> bytes | None:
        """Return the latest durable record, or None. It must never come from a cache or a lagging replica."""

    async def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Atomically write `new` if the record is still `old`. True means durable; in doubt, raise."""


class SQLiteStore:
    """A `Store` in the SQLite file at `path`, which the processes of one machine may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise Invalid("SQLiteStore needs a file: a seal that a restart forgets proves nothing")
        self._uri = Path(path).absolute().as_uri()
        try:
            with self._open("rwc") as database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS rescind_requests (key TEXT PRIMARY KEY, record BLOB NOT NULL)"
                )
        except sqlite3.Error as error:
            raise Invalid(f"{os.fspath(path)!r} cannot be used as a SQLite store: {error}") from None

    async def read(self, key: str) -> bytes | None:
        """Return the record with this key, or None."""
        return await anyio.to_thread.run_sync(self._read, key)

    async def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Write `new` durably if the record is still `old`, and return whether it was."""
        return await anyio.to_thread.run_sync(self._swap, key, old, new)

    def _read(self, key: str) -> bytes | None:
        with self._open() as database:
            rows = database.execute("SELECT record FROM rescind_requests WHERE key = ?", [key]).fetchall()
        return rows[0][0] if rows else None

    def _swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        statement = (
            "INSERT INTO rescind_requests VALUES (:key, :new) ON CONFLICT DO NOTHING"
            if old is None
            else "UPDATE rescind_requests SET record = :new WHERE key = :key AND record = :old"
        )
        with self._open() as database:
            # FULL leaves the journal's removal unsynced, so a power cut could roll a commit back.
            database.execute("PRAGMA synchronous = EXTRA")
            return database.execute(statement, {"key": key, "old": old, "new": new}).rowcount == 1

    def _open(self, mode: str = "rw") -> closing[sqlite3.Connection]:
        # A file that goes missing must be an error, and not a fresh store in which all is absent.
        uri = f"{self._uri}?mode={mode}"
        return closing(sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None))
