"""The Python signature of `txn.lua`: what a call to it carries, and what comes back."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import hiredis
import msgspec

from rescind_fence.transactions import PartitionKeys
from rescind_fence.transactions.keys import topics_of
from rescind_fence.transactions.steps import Announce, Append, GetEach, Guard, Join, Move, Read, Retime, Write

Verdict = Literal["applied", "refused", "expired", "failed", "unverified", "closed", "unreadable"]
Result = tuple[Verdict, list[Any]]
# What the partition must be for a command to run: compared with the journal since a failover, or not.
When = Literal["verified", "unverified", "either"]

_BODY = resources.files(__package__).joinpath("txn.lua").read_text()
# With Redis at its memory limit, only essential work (stops, reports, reads) may still run.
SOURCES = {True: "#!lua flags=allow-oom\n" + _BODY, False: "#!lua\n" + _BODY}
_DIGESTS = {
    essential: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    for essential, source in SOURCES.items()
}
_NAME_MORE_KEYS = frozenset({Announce, Append, Join, Move, Retime})


class Command(NamedTuple):
    deadline: int
    reads: Sequence[Read]
    guards: Sequence[Guard]
    writes: Sequence[Write]
    logged: bool = False
    when: When = "verified"
    # See `transactions.pointers`.
    pointers: Mapping[int, tuple[Any, ...]] | None = None


class CallOptions(NamedTuple):
    watched: bool
    essential: bool
    # Whether a wait for replicas follows.
    confirming: bool
    # As in `Replication`, from just before. The caller looks again afterwards.
    identity: str
    replication_id: str


class Reply(NamedTuple):
    now: int
    # For each partition, its position (0 while it is unverified) and a result for each command.
    batches: list[tuple[int, list[Result]]]


_Unread = tuple[int, list[tuple[int, list[msgspec.Raw]]]]
_decode = msgspec.msgpack.Decoder(Reply).decode
_encode = msgspec.msgpack.Encoder().encode


def call(
    options: CallOptions, commands: Mapping[PartitionKeys, Sequence[Command]], seen: Mapping[int, int]
) -> bytes:
    """The command, ready for the socket."""
    batches = [(p.continuity, p.log, seen.get(p.number, 0), batch) for p, batch in commands.items()]
    steps: list[Any] = []
    keys: set[str] = set()
    for batch in commands.values():
        for command in batch:
            steps += (*command.reads, *command.guards, *command.writes)
            for read in command.reads:
                if type(read) is GetEach:
                    keys.update(read.tables)
            if command.pointers:
                keys.update([pointer[0] for pointer in command.pointers.values()])
    keys.update([step.key for step in steps])
    for step in [step for step in steps if type(step) in _NAME_MORE_KEYS]:
        if table := getattr(step, "table", None):
            keys.add(table)
        if outbox := step.key if type(step) is Announce else getattr(step, "outbox", None):
            keys.update((outbox, topics_of(outbox)))
    for partition in commands:
        keys.update((partition.continuity, partition.log))
    return pack("EVALSHA", _DIGESTS[options.essential], len(keys), *keys, _encode((*options, batches)))


def decode(packed: bytes) -> Reply:
    try:
        return _decode(packed)
    except msgspec.DecodeError:
        # One command has read a damaged value. The rest of its round, perhaps a cancel, must not fail too.
        now, batches = msgspec.msgpack.decode(packed, type=_Unread)
        return Reply(now, [(position, list(map(_result, raw))) for position, raw in batches])


def _result(raw: msgspec.Raw) -> Result:
    try:
        result: Result = msgspec.msgpack.decode(raw, type=Result)
    except msgspec.DecodeError:
        return "unreadable", []
    return result


def pack(*words: str | bytes | int) -> bytes:
    """redis-py would encode each word in Python, and a round has hundreds."""
    packed: bytes = hiredis.pack_command(words)  # type: ignore[arg-type]
    return packed
