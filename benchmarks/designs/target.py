"""The demo's bank as every design's target: slower, losing some replies, and noting when a payment lands.

Usage: target.py DATABASE SHARE_OF_REPLIES_LOST
"""

import contextlib
import json
import random
import sqlite3
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rescind_controlplane.devtools.demo import bank

# Before a charge commits, and again before its reply.
EACH_WAY = 0.05


def main(path: str, lost_replies: float) -> None:
    database, lock, seen = sqlite3.connect(path, check_same_thread=False), threading.Lock(), set()
    database.executescript(f"{bank._SCHEMA} PRAGMA synchronous = OFF;")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            key, charging, lose = request["key"], self.path == "/charges", False
            time.sleep(EACH_WAY)
            with lock, database:
                if charging:
                    # For the judge alone. The bank decides nothing by it.
                    order = json.dumps(request["stamp"] | {"key": key, "landed": time.monotonic()})
                    request |= {"order": order, "cents": 1}
                    lose = key not in seen and random.Random(key).random() < lost_replies
                    seen.add(key)
                status, payment = bank.transact(database, self.path, request)
            time.sleep(EACH_WAY)
            if not lose:
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(payment).encode())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request: Any, client_address: Any) -> None:
            # A worker that is killed while it sends leaves half a request.
            if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):
                super().handle_error(request, client_address)

    with Server(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
