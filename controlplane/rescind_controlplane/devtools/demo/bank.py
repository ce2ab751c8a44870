"""A small bank: its own process, its own SQLite database, and no knowledge of Rescind.

    POST /charges  {key, attempt, order, cents}   pays once for a key, unless that attempt is void
    POST /find     {key}                          the payment's id, or null
    POST /void     {key, attempt}                 the same, and if null, voids attempts up to this one

With `"lose_reply": true`, a charge commits and the connection is then dropped.
"""

import contextlib
import json
import sqlite3
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS payments (id INTEGER PRIMARY KEY, key TEXT UNIQUE, "order" TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS voided (key TEXT, through INTEGER, PRIMARY KEY (key, through));
"""


def transact(database: sqlite3.Connection, path: str, request: dict[str, Any]) -> tuple[int, str | None]:
    # The write lock comes first, so a charge and a void of one key cannot interleave.
    database.execute("BEGIN IMMEDIATE")
    # Ahead of the replay, or a late attempt would claim its retry's payment.
    void = "SELECT 1 FROM voided WHERE key = :key AND through >= :attempt"
    if path == "/charges" and database.execute(void, request).fetchone():
        return 409, None
    if paid := database.execute("SELECT id FROM payments WHERE key = :key", request).fetchone():
        return 200, f"payment-{paid[0]}"
    if path == "/void":
        database.execute("INSERT OR IGNORE INTO voided VALUES (:key, :attempt)", request)
    if path != "/charges":
        return 200, None
    row = database.execute(
        'INSERT INTO payments (key, "order", cents) VALUES (:key, :order, :cents)', request
    )
    return 200, f"payment-{row.lastrowid}"


def main(path: str) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
                status, payment = transact(database, self.path, request)
            if not request.get("lose_reply"):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(payment).encode())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with contextlib.closing(sqlite3.connect(path)) as database, Server(("127.0.0.1", 0), Handler) as server:
        database.executescript(_SCHEMA)
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
