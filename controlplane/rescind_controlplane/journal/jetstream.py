"""What the journal and the register have in common. Trouble with NATS is raised as `Unavailable`."""

from collections.abc import Iterator
from contextlib import contextmanager

from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NoStreamResponseError

from rescind._bus import FAULTS, Bus, heeding_cancellation
from rescind_fence.errors import Unavailable

_SECONDS = 1.5
# JetStream's error codes. From 2.11, a cluster has a second one for a conditional publish that came too late.
_WRONG_LAST_SEQUENCE = (10071, 10164)
_NOT_CLUSTERED, NO_STREAM = 10074, 10059


class Overtaken(Exception):
    """Someone else has written since that tip was read."""


@contextmanager
def context(bus: Bus) -> Iterator[JetStreamContext]:
    try:
        with heeding_cancellation():
            yield bus.jetstream(_SECONDS)
    except FAULTS as error:
        if isinstance(error, APIError) and error.err_code in _WRONG_LAST_SEQUENCE:
            raise Overtaken from None
        why = "the stream is not there" if isinstance(error, NoStreamResponseError) else str(error)
        raise Unavailable(f"the journal did not answer: {why or 'timed out'}") from None


async def publish_after(bus: Bus, subject: str, place: int, message: bytes) -> int:
    """Raises `Overtaken` unless the subject's last message is at that place. Gives the new one's."""
    expected = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(place)}
    with context(bus) as js:
        return (await js.publish(subject, message, headers=expected)).seq


async def create(js: JetStreamContext, config: api.StreamConfig) -> None:
    """On three servers if NATS is a cluster."""
    try:
        await js.add_stream(config.evolve(num_replicas=3))
    except APIError as error:
        if error.err_code != _NOT_CLUSTERED:
            raise
        await js.add_stream(config)
