"""A slow bank that pays whatever it is asked to. Run it as `python bank.py DATABASE SECONDS`."""

import contextlib
import http.client
import json
import sqlite3
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def pay(port: int, order: str, cents: int) -> str:
    """Ask the bank on this port for a payment, and return the payment's id."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/", json.dumps([order, cents]))
        return json.load(connection.getresponse())


def serve(path: str, seconds: float) -> None:
    def execute(statement, values=()):
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
            return database.execute(statement, values).fetchall()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(seconds)
            [[number]] = execute("INSERT INTO payments VALUES (?, ?) RETURNING rowid", payment)
            self.reply(f"payment-{number}")

        def do_GET(self):
            self.reply([{"order": row[0], "cents": row[1]} for row in execute("SELECT * FROM payments")])

        def reply(self, value):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    execute('CREATE TABLE IF NOT EXISTS payments ("order" TEXT, cents INTEGER)')
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], float(sys.argv[2]))
