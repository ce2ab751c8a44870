"""Reads lines of JSON from a socket on a thread, so that they are seen while the event loop is blocked."""

import contextlib
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

_READ_BYTES = 256 * 1024


class LineReader(Generic[T]):
    def __init__(self, channel: socket.socket, kind: type[T], take: Callable[[T], None]) -> None:
        self._incoming, self._kind, self._take = channel.dup(), kind, take
        self._incoming.setblocking(False)
        self._unfinished = b""

    def start(self, at_end: Callable[[], object] = lambda: None) -> None:
        """The thread ends when the other side closes the channel, or this side shuts it down."""
        threading.Thread(target=self._run, args=[at_end], name="rescind-news", daemon=True).start()

    def read(self) -> bool:
        """Takes what is waiting, and says whether more may come."""
        try:
            while data := self._incoming.recv(_READ_BYTES):
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                for line in lines:
                    self._take(msgspec.json.decode(line, type=self._kind))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _run(self, at_end: Callable[[], object]) -> None:
        # The loop that the callbacks write to may have closed.
        with contextlib.suppress(RuntimeError), self._incoming:
            try:
                with selectors.DefaultSelector() as events:
                    events.register(self._incoming, selectors.EVENT_READ)
                    while self.read():
                        events.select()
            finally:
                at_end()
