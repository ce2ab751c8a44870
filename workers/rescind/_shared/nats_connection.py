"""One NATS connection that outlasts any outage, for the SDK and the control plane alike."""

import asyncio
import contextlib
import logging
import os
import ssl
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.errors import MaxPayloadError, SecureConnWantedError
from nats.js import JetStreamContext

from rescind._shared import fork, fragments, nats_url, tls
from rescind._shared.nats_client import NatsClient, Server
from rescind_fence import subjects, wire
from rescind_fence.errors import Forbidden, Invalid, Unavailable
from rescind_fence.waits import until_set

log = logging.getLogger("rescind")

Handler = Callable[[Msg], Awaitable[None]]

# What a lost connection raises. Under uvloop, a write to a socket that has just closed is a RuntimeError.
FAULTS = (NatsError, OSError, RuntimeError)

_RETRY_SECONDS = 0.1
# For each subscription. Handlers do not wait, so what piles up is one message and one read of the socket.
_PENDING_BYTES = 8 * 2**20
_TLS_HINT = "Check the URL's host name, RESCIND_NATS_CA, and RESCIND_NATS_CERT if the server asks for one"


def is_no_responders(message: Msg) -> bool:
    return not message.data and (message.headers or {}).get("Status") == "503"


@contextlib.contextmanager
def propagating_cancellation() -> Iterator[None]:
    """For our own loops. On Python 3.11, nats-py drops a cancellation that comes together with an answer.

    Not for a user's task: anyio repeats its own cancellations, and would take this one for a stranger's.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    except Exception:
        if task.cancelling() <= before:
            raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


async def round_trip(client: Client, timeout: int = 10) -> None:
    """Return once the server has dealt with every publish and subscription made so far."""
    # nats-py writes its ping ahead of what it has buffered, so one `flush` proves nothing about that.
    await client.flush(timeout)
    await client.flush(timeout)


class NatsConnection:
    """It keeps its own list of subscriptions, and makes them again if nats-py closes its client for good."""

    def __init__(self, url: str) -> None:
        self._destination = destination = nats_url.parse(url)
        self._tls = tls.for_nats() if destination.tls else None
        self.user, self.address = destination.user, destination.address
        self._client = NatsClient(destination.keys)
        self._wanted: dict[str, tuple[Handler, str, bool]] = {}
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._assembler = fragments.Assembler()
        self._ready = False
        # Why waiting for a connection is of no use, and which permission the server has said is missing.
        self._denied = self._lacking = ""
        self._failed_handshakes = 0
        self._changed = asyncio.Event()
        self._problem = "no answer"
        self.pid = os.getpid()
        fork.keep_from_children(self)

    def descriptors(self) -> list[int]:
        writer = getattr(self._client._transport, "_io_writer", None)
        socket = writer.get_extra_info("socket") if writer and not writer.is_closing() else None
        return [socket.fileno()] if socket else []

    @property
    def connected(self) -> bool:
        return self._ready and self._client.is_connected

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def message_bytes(self) -> int:
        """How much fits in one message, besides its envelope."""
        return wire.message_bytes(self.max_payload)

    @property
    def server(self) -> Server:
        return self._client.server

    def jetstream(self, timeout: float) -> JetStreamContext:
        if not self.connected:
            raise self.unreachable()
        return self._client.jetstream(timeout=timeout)

    def unreachable(self) -> Unavailable:
        return Unavailable(f"NATS at {self.address} cannot be reached: {self._problem}")

    async def run(self) -> None:
        while True:
            client = self._client = NatsClient(self._destination.keys)
            closed = asyncio.Event()
            try:
                with propagating_cancellation():
                    await self._connect(client, closed)
                    # The limits of an account follow the handshake.
                    await client.flush()
                for subject in list(self._wanted):
                    await self._subscribe(subject)
                self._ready = True
                self._changed.set()
                # nats-py can fail while closing, before it says that it has.
                while not client.is_closed:
                    await until_set(closed, 1)
            except FAULTS as error:
                await self._on_error(error)
            finally:
                self._ready = False
                self._subscriptions.clear()
                with contextlib.suppress(*FAULTS):
                    async with asyncio.timeout(2):
                        await client.close()
                # On Python 3.11 a failing attempt to connect can swallow the cancellation, and try for ever.
                while (reconnecting := client._reconnection_task) and not reconnecting.done():
                    reconnecting.cancel()
                    await asyncio.wait([reconnecting], timeout=_RETRY_SECONDS)
                # It fails as it ends if it took over from another attempt, which is of no consequence now.
                if reconnecting and not reconnecting.cancelled():
                    reconnecting.exception()
                # Interrupted while closing a failed connection itself, nats-py leaves the socket open.
                if client._transport:
                    client._transport.close()  # type: ignore[no-untyped-call]
            await asyncio.sleep(_RETRY_SECONDS)

    async def wait_connected(self, timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._changed.wait()
        except TimeoutError:
            raise self.unreachable() from None
        if self._denied and not self._ready:
            raise Forbidden(f"NATS at {self.address} {self._denied}")

    async def listen(self, subject: str, handler: Handler, queue: str = "", *, inline: bool = False) -> None:
        """An `inline` handler is called as the message is read, so it must never wait."""
        fork.require_process(self.pid)
        self._wanted[subject] = handler, queue, inline
        with contextlib.suppress(*FAULTS):
            if self._ready:
                await self._subscribe(subject)

    async def ignore(self, subject: str) -> None:
        self._wanted.pop(subject, None)
        self._client.inline.pop(subject.encode(), None)
        for subscription in self._subscriptions.pop(subject, ()):
            with contextlib.suppress(*FAULTS):
                await subscription.unsubscribe()

    async def publish(self, subject: str, data: bytes, reply: str = "", *, urgent: bool = False) -> bool:
        """False while disconnected, when nats-py would buffer the message and send it who knows when.

        An `urgent` message does not wait to share a write with others, unless the socket is behind anyway.
        """
        if not self.connected:
            return False
        try:
            for to, part in self._parts(subject, data):
                if urgent and not self._client.has_backlog:
                    self._client.write(to, part, reply)
                else:
                    await self._client.publish(to, part, reply)
        except FAULTS as error:
            await self._on_error(error)
            return False
        return True

    def write(self, subject: str, data: bytes, reply: str) -> None:
        """Publish at once, for a caller that itself bounds what is on the link, and resends what is lost."""
        if self.connected:
            # Whatever is wrong with the socket, its reader will find that too.
            with contextlib.suppress(*FAULTS):
                for to, part in self._parts(subject, data):
                    self._client.write(to, part, reply)

    def _parts(self, subject: str, data: bytes) -> Iterable[tuple[str, bytes]]:
        if len(data) <= self.max_payload:
            return [(subject, data)]
        if len(data) > fragments.LARGEST:
            raise MaxPayloadError
        parts = enumerate(fragments.split(data, self.message_bytes))
        return ((subjects.rest_of(subject) if number else subject, part) for number, part in parts)

    async def flush(self) -> None:
        """Return once the server has everything published so far."""
        try:
            if self.connected:
                return await round_trip(self._client, 2)
        except FAULTS as error:
            await self._on_error(error)
        raise self.unreachable()

    async def confirm_subscriptions(self) -> None:
        await self.flush()
        self.require_permissions()

    def require_permissions(self) -> None:
        if self._lacking:
            raise Forbidden(
                f"the NATS user {self.user!r} lacks a permission ({self._lacking}); "
                "`rescind token permissions` prints those that it needs"
            )

    async def _connect(self, client: Client, closed: asyncio.Event) -> None:
        async def on_closed() -> None:
            closed.set()

        await client.connect(
            self._destination.servers,
            name="rescind",
            # With a context, nats-py sends nothing to any server in plain text, a discovered one included.
            tls=self._tls,
            error_cb=self._on_error,
            closed_cb=on_closed,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RETRY_SECONDS,  # type: ignore[arg-type]
            # A dead peer is noticed well within a lease.
            ping_interval=3,
            max_outstanding_pings=2,
            # While its flusher's queue is full, nats-py swallows cancellation. `Uplink` bounds what is sent.
            flusher_queue_size=0,
        )

    async def _subscribe(self, subject: str) -> None:
        if subject in self._wanted and subject not in self._subscriptions:
            handler, queue, inline = self._wanted[subject]
            receive = partial(self._receive, subject, handler)
            if inline:
                self._client.inline[subject.encode()] = receive
            made = self._subscriptions.setdefault(subject, [])
            subscribe = partial(self._client.subscribe, cb=receive, pending_bytes_limit=_PENDING_BYTES)
            if (rest := subjects.rest_of(subject)) != subject:
                made.append(await subscribe(rest))
            made.append(await subscribe(subject, queue))

    async def _receive(self, subscription: str, handler: Handler, message: Msg) -> None:
        """Left to nats-py, a bad message would be taken for trouble with the connection."""
        try:
            if fragments.is_fragment(message.data):
                if (whole := self._assembler.add(subscription, message.data)) is None:
                    return
                message.data = whole
            await handler(message)
        except Invalid as error:
            log.warning("a message on %s was ignored: %s", message.subject, error)
        except Exception:
            log.exception("a message on %s could not be handled", message.subject)

    async def _on_error(self, error: Exception) -> None:
        problem = str(error) or type(error).__name__
        if isinstance(error, SecureConnWantedError):
            problem = "it does not offer TLS, and a tls:// URL never goes without"
        if "authorization violation" in problem.lower():
            self._deny(f"refused {self._destination.describe_credentials()}")
            problem = f"it {self._denied}"
        if problem != self._problem and self._ready:
            log.warning("NATS at %s: %s", self.address, problem)
        self._problem = problem
        if "permissions violation" in problem.lower():
            self._lacking = problem
        elif isinstance(error, ssl.SSLCertVerificationError | SecureConnWantedError) or "_ALERT_" in problem:
            # Servers are tried in turn, and one bad certificate must not keep us from the others.
            self._failed_handshakes += 1
            if self._failed_handshakes >= len(self._destination.servers):
                self._deny(f"failed the TLS handshake: {problem}. {_TLS_HINT}")

    def _deny(self, why: str) -> None:
        self._denied = why
        self._changed.set()
