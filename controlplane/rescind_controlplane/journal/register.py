"""The register: one JetStream message that says which primary each partition has, and who may admit on it.

Every change replaces the whole message on condition that it is the latest, so changes have one order.
"""

import contextlib
import zlib

import msgspec
from msgspec import Struct, field
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from rescind._shared.nats_connection import Bus
from rescind_controlplane.journal import jetstream
from rescind_fence import subjects
from rescind_fence.errors import RescindError

NAME = "RESCIND_REGISTER"
FORMAT = 1
# Stands for whoever may hold a lease under a register that has been lost.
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
    # As in `Witnessed`.
    position: int = 0
    stamped: int = 0
    stop: tuple[int, str] = (0, "")


class Member(Struct, array_like=True):
    """A replica of the control plane."""

    # The revision that its last renewal made.
    renewed: int = 0
    # It was the last to shut down, with nothing left to say.
    left: bool = False


class Register(Struct):
    format: int = FORMAT
    revision: int = 0
    partitions: dict[int, Partition] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=lambda: {UNKNOWN: Member()})

    def of(self, partition: int) -> Partition:
        return self.partitions.setdefault(partition, Partition())


async def declare(js: JetStreamContext) -> None:
    try:
        await jetstream.add_copies(js, await js.stream_info(NAME))
    except NotFoundError:
        config = api.StreamConfig(NAME, subjects=[subjects.REGISTER], max_bytes=STREAM_BYTES)
        await jetstream.create(js, config.evolve(max_msgs_per_subject=1))


async def read(bus: Bus) -> tuple[int, bytes]:
    """The latest message and its place. The stream is made if it is not there."""
    with jetstream.context(bus) as js:
        try:
            message = await js.get_last_msg(NAME, subjects.REGISTER)
        except NotFoundError as error:
            if error.err_code == jetstream.NO_STREAM:
                await declare(js)
            return 0, b""
    return message.seq or 0, message.data or b""


async def write(bus: Bus, seq: int, register: Register) -> tuple[int, bytes]:
    message = zlib.compress(msgspec.msgpack.encode(register), 1)
    return await jetstream.publish_after(bus, subjects.REGISTER, seq, message), message


def parse(message: bytes) -> Register:
    """One that is missing or damaged is begun again, which is safe once its leases have been waited out."""
    found = Register()
    with contextlib.suppress(zlib.error, msgspec.DecodeError):
        packed = zlib.decompressobj().decompress(message, STREAM_BYTES)
        found = msgspec.msgpack.decode(packed, type=Register)
    if found.format != FORMAT:
        raise RescindError(f"the register is in format {found.format}; was it written by a later release?")
    return found
