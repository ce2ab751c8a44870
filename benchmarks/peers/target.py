"""The outside world: a payment that has been sent lands, whatever becomes of its sender."""

import contextlib
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from rescind_controlplane.devtools.local.servers import HOST

PAYMENT_SECONDS = 0.02


class Target(socketserver.ThreadingTCPServer):
    def __init__(self) -> None:
        super().__init__((HOST, 0), _Payment)
        # By job: when each of its payments landed, and which were turned away.
        self.landed: dict[str, dict[int, float]] = defaultdict(dict)
        self.refused: dict[str, set[int]] = defaultdict(set)
        self._sealed: set[tuple[str, int]] = set()
        self._lock = threading.Lock()

    def pay(self, job: str, number: int) -> bool:
        with self._lock:
            if (job, number) in self._sealed:
                self.refused[job].add(number)
                return False
            self.landed[job].setdefault(number, time.monotonic())
            return True

    def seal(self, job: str, number: int) -> bool:
        """Says whether the payment has landed. If it has not, it never will."""
        with self._lock:
            self._sealed.add((job, number))
            return number in self.landed[job]


class _Payment(socketserver.StreamRequestHandler):
    server: Target

    def handle(self) -> None:
        # Its sender may be killed at any point.
        with contextlib.suppress(ConnectionError):
            if request := self.rfile.readline().decode():
                job, number = request.split()
                time.sleep(PAYMENT_SECONDS)
                self.wfile.write(b"paid" if self.server.pay(job, int(number)) else b"refused")


@contextlib.contextmanager
def serving() -> Iterator[Target]:
    """In threads, so that a client that blocks the director does not hold a payment up."""
    with Target() as target:
        threading.Thread(target=target.serve_forever, args=[0.1]).start()
        try:
            yield target
        finally:
            target.shutdown()
