"""The JetStream stream that holds the journal. Any trouble with NATS is raised as `Unavailable`."""

import hashlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from nats.js import api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal import jetstream, pages, register
from rescind_fence import subjects, wire
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.transactions.steps import Write

log = logging.getLogger("rescind.journal")

NAME = "RESCIND"


class Bounds(Struct, frozen=True):
    """The journal's limits, past which its oldest pages go. A backup is usable while it reaches that far."""

    megabytes: int = 1024
    days: float = 7


class Tip(NamedTuple):
    """How far the journal goes for one partition, and the stream sequence of its last message."""

    position: int
    seq: int


class Page(NamedTuple):
    after: int
    last: int
    seq: int
    entries: list[tuple[int, list[Write]]]


class WaitingCancel(NamedTuple):
    text: str
    # Its stream sequence and its digest.
    cursor: str


class Stream:
    def __init__(self, bus: NatsConnection, bounds: Bounds, partitions: int) -> None:
        self.bus, self.bounds, self._partitions = bus, bounds, partitions
        self._last_error = ""

    async def declare(self) -> None:
        """Make the stream, or bring its bounds and its copies up to date. The register's too."""
        bounds = {"max_bytes": self.bounds.megabytes * 2**20, "max_age": self.bounds.days * 86400}
        with jetstream.context(self.bus) as js:
            if (limit := self.bus.max_payload) < wire.LEAST_PAYLOAD:
                raise Invalid(
                    f"NATS has a max_payload of {limit} bytes; raise it to {wire.LEAST_PAYLOAD} or more"
                )
            try:
                info = await js.stream_info(NAME)
            except NotFoundError:
                await jetstream.create(
                    js, api.StreamConfig(NAME, subjects=[f"{subjects.JOURNAL}.>"]).evolve(**bounds)
                )
            except ServiceUnavailableError as error:
                if jetstream.is_absent(error):
                    raise Invalid(
                        f"NATS has no JetStream, which the journal needs; {jetstream.ENABLE}"
                    ) from None
                raise
            else:
                if any(getattr(info.config, name) != value for name, value in bounds.items()):
                    info = await js.update_stream(info.config.evolve(**bounds))
                await jetstream.add_copies(js, info)
            await register.declare(js)

    async def tip(self, partition: int) -> Tip:
        if (message := await self._message(subjects.journal(partition), None)) is None:
            return Tip(0, 0)
        last = pages.part(message[1])
        if last.partitions != self._partitions:
            raise Invalid(
                f"the journal is of a store with {last.partitions} partitions, and this one has "
                f"{self._partitions}; empty Redis and start with --partitions {last.partitions}"
            )
        return Tip(last.reaches, message[0])

    async def append(self, partition: int, tip: Tip, after: int, last: int, entries: Sequence[Any]) -> Tip:
        """Append a page only if `tip` is still the last, so that pages stay in order whoever writes them."""
        subject, seq, reached = subjects.journal(partition), tip.seq, tip.position
        try:
            for part in pages.parts(self._partitions, after, last, entries, self.bus.message_bytes):
                seq = await jetstream.publish_after(self.bus, subject, seq, part, reached)
                # As the tip reads while a page is unfinished.
                reached = after
        except Unavailable as error:
            # Work goes on meanwhile, so nothing else would say why stops are unjournalled.
            if self.bus.connected and self._last_error != str(error):
                self._last_error = str(error)
                log.warning("%s", error)
            raise
        self._last_error = ""
        return Tip(last, seq)

    async def pages(self, partition: int, seq: int) -> AsyncGenerator[Page, None]:
        """Yield a partition's pages, starting at a stream sequence."""
        data = b""
        async for at, message in self._messages(subjects.journal(partition), seq):
            part = pages.part(message)
            data = data + part.data if data and part.number else b"" if part.number else part.data
            if part.final and data:
                yield Page(part.after, part.last, at, pages.entries(data))

    async def add_cancel(self, partition: int, cancel: str) -> None:
        await jetstream.publish(self.bus, subjects.waiting_cancels(partition), cancel.encode())

    async def cancels(self, partition: int, after: str | None) -> list[WaitingCancel]:
        """The waiting cancels after the one with this cursor, or all if that one is not where it was.

        None is deleted. A cluster's copies can come to differ in their sequences, and deleting one
        sequence would then take pages from some of them.
        """
        subject, seq = subjects.waiting_cancels(partition), int(after.split()[0]) if after else 0
        there = await self._message(subject, seq) if seq else None
        start = seq + 1 if there and _waiting(*there).cursor == after else 1
        return [_waiting(*message) async for message in self._messages(subject, start)]

    async def _messages(self, subject: str, seq: int) -> AsyncIterator[tuple[int, bytes]]:
        while found := await self._message(subject, seq):
            yield found
            seq = found[0] + 1

    async def _message(self, subject: str, seq: int | None) -> tuple[int, bytes] | None:
        """Get the subject's first message at or after `seq`, or its last if `seq` is None."""
        with jetstream.context(self.bus) as js:
            try:
                message = await js.get_msg(NAME, seq, subject, next=seq is not None)
            except NotFoundError as error:
                if error.err_code == jetstream.NO_STREAM:
                    await self.declare()
                return None
        return message.seq or 0, message.data or b""


def _waiting(seq: int, message: bytes) -> WaitingCancel:
    return WaitingCancel(pages.cancel(message), f"{seq} {hashlib.sha256(message).hexdigest()[:32]}")
