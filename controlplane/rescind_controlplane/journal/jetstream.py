"""JetStream calls that the journal and the register share. Trouble with NATS raises `Unavailable`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NoStreamResponseError, ServiceUnavailableError

from rescind._shared.nats_connection import FAULTS, NatsConnection, propagating_cancellation
from rescind_fence.errors import Unavailable

log = logging.getLogger("rescind.journal")

COPIES = 3
_SECONDS = 1.5
# The description of a stream that we made with fewer copies. An operator's own choice is left alone.
_UNDER_REPLICATED = "Rescind adds copies, up to three, when it starts and NATS has room for them"

# JetStream's error codes. From 2.11, a cluster has a second one for a conditional publish that came too late.
_WRONG_LAST_SEQUENCE = (10071, 10164)
NO_STREAM, _NOT_CLUSTERED, _NO_PEERS, _NO_TIER = 10059, 10074, 10005, 10120
_TOO_MANY_COPIES = (_NOT_CLUSTERED, _NO_PEERS, _NO_TIER)
_NOT_ENABLED = (10039, 10076)
_RAISE_LIMIT = "raise it, or lower --journal-megabytes"
_SERVER_FULL = f"NATS has reached its storage limit, max_file_store; {_RAISE_LIMIT}"
_CAUSES = {
    10002: f"the NATS account has reached its storage limit; {_RAISE_LIMIT}",
    10023: _SERVER_FULL,
    10027: "the NATS account has reached its limit on streams, and Rescind needs two, and a third to erase",
    10047: f"NATS or the account has reached its storage limit; {_RAISE_LIMIT}",
    10054: "the stream's max_msg_size is below the server's max_payload; remove it",
    10077: "NATS could not write to its disk, which may be full",
    10122: f"the NATS account has a storage limit for each stream; {_RAISE_LIMIT}",
}
# A server whose disk is full says so only in its own log.
SILENT = "NATS is connected and JetStream is silent, as when its disk is full or most of its servers are down"
ENABLE = "start nats-server with -js, and enable it for this account. If its disk was full, restart it"


class WriteConflict(Exception):
    """A conditional publish failed, because someone else had written to the subject first."""


@contextmanager
def context(bus: NatsConnection) -> Iterator[JetStreamContext]:
    try:
        with propagating_cancellation():
            yield bus.jetstream(_SECONDS)
    except FAULTS as error:
        if isinstance(error, APIError) and error.err_code in _WRONG_LAST_SEQUENCE:
            raise WriteConflict from None
        why = cause(error) if bus.connected else bus.unreachable()
        raise Unavailable(f"the journal cannot be used: {why}") from None


def is_absent(error: Exception) -> bool:
    """The server, or the account, has no JetStream."""
    return isinstance(error, ServiceUnavailableError) and error.err_code in (None, *_NOT_ENABLED)


def cause(error: Exception) -> str:
    """Describe a JetStream error in words that an operator can act on."""
    if isinstance(error, TimeoutError):
        return SILENT
    if isinstance(error, NoStreamResponseError) or is_absent(error):
        return "the stream is not there, or JetStream is off, as it may be after its disk has been full"
    if not isinstance(error, APIError):
        return str(error) or type(error).__name__
    known = _SERVER_FULL if _lacks_storage(error) else _CAUSES.get(error.err_code or 0)
    said = f"{error.description}, error {error.err_code}"
    return f"{known} ({said})" if known else said


async def publish(
    bus: NatsConnection, subject: str, message: bytes, headers: dict[str, str] | None = None
) -> api.PubAck:
    with context(bus) as js:
        # The server would close the connection.
        if len(message) > bus.message_bytes:
            raise Unavailable(
                f"a message of {len(message)} bytes for {subject} does not fit in NATS's max_payload of "
                f"{bus.max_payload}; raise it"
            )
        return await js.publish(subject, message, headers=headers)


async def publish_after(
    bus: NatsConnection, subject: str, seq: int, message: bytes, progress: int = 0
) -> int:
    """Publish if the subject's last message is at `seq`, else raise `WriteConflict`. Returns the new one.

    `progress` is the same for all writers that follow that message, and rises from one message to the next.
    """
    headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(seq)}
    # A 2.9 cluster checks any sequence but 0 before it orders the writes, so racing writes all pass.
    # It does find duplicate ids afterwards, which lets only one write follow each sequence.
    # Its copies can differ in their sequences, so under a new leader one may come round again.
    if seq and bus.server.clustered and bus.server.version < (2, 10):
        headers[api.Header.MSG_ID.value] = f"{subject} {seq} {progress}"
    stored = await publish(bus, subject, message, headers)
    if stored.duplicate:
        raise WriteConflict
    return stored.seq


async def create(js: JetStreamContext, config: api.StreamConfig) -> None:
    """Create a stream with three copies, or as many as NATS has servers for and the account may have."""
    for copies in range(COPIES, 0, -1):
        try:
            await js.add_stream(_with_copies(config, copies))
            return
        except APIError as error:
            # If the journal is too large, report that instead of making fewer copies.
            if copies == 1 or error.err_code not in _TOO_MANY_COPIES or _lacks_storage(error):
                raise


async def add_copies(js: JetStreamContext, info: api.StreamInfo) -> None:
    """Add copies to a stream that was made while the cluster had fewer servers, or fewer of them up."""
    config = info.config
    if config.description != _UNDER_REPLICATED or not (info.cluster and info.cluster.name):
        return
    for copies in range(COPIES, config.num_replicas or 1, -1):
        with suppress(APIError):
            await js.update_stream(_with_copies(config, copies))
            log.info("the stream %s now has %d copies", config.name, copies)
            return


def _with_copies(config: api.StreamConfig, copies: int) -> api.StreamConfig:
    return config.evolve(num_replicas=copies, description=_UNDER_REPLICATED if copies < COPIES else None)


def _lacks_storage(error: APIError) -> bool:
    return error.err_code == _NO_PEERS and "insufficient storage" in (error.description or "")
