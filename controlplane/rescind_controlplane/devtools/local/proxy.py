"""A loopback proxy that speaks the NATS protocol, and loses, holds or repeats chosen messages.

Faults are made here, on the wire, so that the code under test has no switch for them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rescind_controlplane.devtools.local.forwarder import Forwarder
from rescind_fence import subjects

_WITH_PAYLOAD = (b"PUB", b"HPUB", b"MSG", b"HMSG")


@dataclass(frozen=True)
class Message:
    to_server: bool
    subject: str
    payload: bytes
    _frame: bytes = field(repr=False)
    _destination: asyncio.StreamWriter = field(repr=False)

    def deliver(self) -> None:
        """Pass it on now. May be called late, out of order, or more than once."""
        if not self._destination.is_closing():
            self._destination.write(self._frame)

    def saying(self, payload: bytes) -> "Message":
        """The same message with another payload. Any headers are part of that, and must keep their length."""
        line = self._frame.partition(b"\r\n")[0].rsplit(maxsplit=1)[0]
        return replace(self, payload=payload, _frame=b"%b %d\r\n%b\r\n" % (line, len(payload), payload))


Match = Callable[[Message], bool]


def events(message: Message) -> bool:
    return message.subject.startswith(f"{subjects.EVENTS}.")


class Trap:
    """Messages that were taken off the wire. They are lost unless delivered."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.caught: list[Message] = []
        self._caught_one = asyncio.Event()

    def catch(self, message: Message) -> None:
        self.caught.append(message)
        self._caught_one.set()

    async def first(self, timeout: float = 30) -> Message:
        async with asyncio.timeout(timeout):
            await self._caught_one.wait()
        return self.caught[0]


class Proxy(Forwarder):
    def __init__(self, upstream: int) -> None:
        super().__init__(upstream)
        self._diversions: list[tuple[Match, Callable[[Message], None]]] = []

    @contextmanager
    def trap(self, match: Match) -> Iterator[Trap]:
        trap = Trap(match)
        with self.divert(match, trap.catch):
            yield trap

    @contextmanager
    def divert(self, match: Match, take: Callable[[Message], None]) -> Iterator[None]:
        """Hand matching messages to `take`, in place of delivering them."""
        self._diversions.append((match, take))
        try:
            yield
        finally:
            self._diversions.remove((match, take))

    async def pump(
        self, source: asyncio.StreamReader, destination: asyncio.StreamWriter, to_server: bool
    ) -> None:
        while True:
            line = await source.readuntil(b"\r\n")
            words = line.split()
            if not words or words[0].upper() not in _WITH_PAYLOAD:
                destination.write(line)
                continue
            payload = await source.readexactly(int(words[-1]) + 2)
            message = Message(to_server, words[1].decode(), payload[:-2], line + payload, destination)
            if take := next((take for match, take in self._diversions if match(message)), None):
                take(message)
            else:
                message.deliver()
                await destination.drain()
