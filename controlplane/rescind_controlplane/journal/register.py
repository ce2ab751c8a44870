"""The register: one JetStream message that says which primary each partition has, and who may admit on it.

Every change replaces the whole message on condition that it is the latest, so changes have one order.
"""

import contextlib
import zlib

import msgspec
from msgspec import Struct, field
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal import jetstream
from rescind_fence import subjects
from rescind_fence.errors import RescindError

NAME = "RESCIND_REGISTER"
FORMAT = 1
# A placeholder member, for any replica that may hold a lease under a register that was lost.
UNKNOWN = ""

STREAM_BYTES = 4 * 2**20


class Partition(Struct, array_like=True):
    # Identities: of the primary that has claimed it, and of the last few that were replaced.
    primary: str = ""
    replaced: tuple[str, ...] = ()
    # No lease on an earlier primary is left.
    alone: bool = False
    # The revision at which a replica last said that it reaches that primary.
    reached: int = 0
    # What replicas have reported: the highest position, the latest stamp and the latest unjournalled stop.
    position: int = 0
    stamped: int = 0
    stop: tuple[int, str] = (0, "")


class Member(Struct, array_like=True):
    """A replica of the control plane."""

    # The revision that its last renewal made.
    renewed: int = 0
    # It was the last replica to shut down, and had reported everything.
    left: bool = False


class Register(Struct):
    format: int = FORMAT
    revision: int = 0
    partitions: dict[int, Partition] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=lambda: {UNKNOWN: Member()})

    def of(self, partition: int) -> Partition:
        return self.partitions.get(partition) or self.partitions.setdefault(partition, Partition())


async def declare(js: JetStreamContext) -> None:
    try:
        await jetstream.add_copies(js, await js.stream_info(NAME))
    except NotFoundError:
        config = api.StreamConfig(NAME, subjects=[subjects.REGISTER], max_bytes=STREAM_BYTES)
        await jetstream.create(js, config.evolve(max_msgs_per_subject=1))


async def read(bus: NatsConnection) -> tuple[int, bytes]:
    """Return the latest message's sequence and content. The stream is created if it is missing."""
    with jetstream.context(bus) as js:
        try:
            message = await js.get_last_msg(NAME, subjects.REGISTER)
        except NotFoundError as error:
            if error.err_code == jetstream.NO_STREAM:
                await declare(js)
            return 0, b""
    return message.seq or 0, message.data or b""


async def write(bus: NatsConnection, seq: int, register: Register) -> tuple[int, bytes]:
    message = zlib.compress(msgspec.msgpack.encode(register), 1)
    return await jetstream.publish_after(bus, subjects.REGISTER, seq, message, register.revision), message


def parse(message: bytes) -> Register:
    """Decode the register. A missing or damaged one starts empty, which is safe once its leases expire."""
    found = Register()
    with contextlib.suppress(zlib.error, msgspec.DecodeError):
        packed = zlib.decompressobj().decompress(message, STREAM_BYTES)
        found = msgspec.msgpack.decode(packed, type=Register)
    if found.format != FORMAT:
        raise RescindError(f"the register is in format {found.format}; was it written by a later release?")
    return found
