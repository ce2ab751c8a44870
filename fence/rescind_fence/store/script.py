"""The Python signature of `txn.lua`: what a call to it carries, and what comes back."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import hiredis
import msgspec
from msgspec import Raw, Struct

from rescind_fence.transactions import PartitionKeys
from rescind_fence.transactions.keys import topics_of
from rescind_fence.transactions.steps import (
    Announce,
    Append,
    GetEach,
    Guard,
    Join,
    Logged,
    Move,
    Read,
    Retime,
    Write,
)

Verdict = Literal["applied", "refused", "expired", "failed", "unverified", "closed", "unreadable"]
Result = tuple[Verdict, list[Any]]
# What the partition must be for a command to run: compared with the journal since a failover, or not.
When = Literal["verified", "unverified", "either"]
# See `transactions.pointers`.
Pointers = Mapping[int, tuple[Any, ...]]

_BODY = resources.files(__package__).joinpath("txn.lua").read_text()
# With Redis at its memory limit, only essential work (stops, reports, reads) may still run.
SOURCES = {True: "#!lua flags=allow-oom\n" + _BODY, False: "#!lua\n" + _BODY}
_DIGESTS = {
    essential: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    for essential, source in SOURCES.items()
}
_NAME_MORE_KEYS = frozenset({Announce, Append, GetEach, Join, Move, Retime})


class Command(Struct, gc=False):
    """Reads, or a transaction, packed for the script."""

    head: Raw
    # Apart, so that the script can log them as they came.
    writes: bytes
    keys: Collection[str]
    steps: int
    when: When
    # Which of its reads are `Logged`.
    log_reads: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        deadline: int,
        reads: Sequence[Read],
        guards: Sequence[Guard],
        writes: Sequence[Write],
        logged: bool = False,
        when: When = "verified",
        pointers: Pointers | None = None,
        keys: Collection[str] = (),
    ) -> "Command":
        """Pass `keys` if `named_keys` is known already."""
        return cls(
            Raw(_encode((deadline, reads, guards, logged, when, pointers))),
            _encode(writes) if writes else b"",
            keys or named_keys([*reads, *guards, *writes], pointers),
            1 + len(guards) + len(writes) + (sum(map(_steps, reads)) if reads else 0),
            when,
            [number for number, read in enumerate(reads) if type(read) is Logged] if reads else (),
        )


def _steps(read: Read) -> int:
    return len(read.tables) if type(read) is GetEach else 1


def named_keys(steps: Sequence[Any], pointers: Pointers | None) -> set[str]:
    keys = {step.key for step in steps}
    for step in [step for step in steps if type(step) in _NAME_MORE_KEYS]:
        keys.update(getattr(step, "tables", ()))
        if table := getattr(step, "table", None):
            keys.add(table)
        if outbox := step.key if type(step) is Announce else getattr(step, "outbox", None):
            keys.update((outbox, topics_of(outbox)))
    if pointers:
        keys.update([pointer[0] for pointer in pointers.values()])
    return keys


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


_Unread = tuple[int, list[tuple[int, list[Raw]]]]
_decode = msgspec.msgpack.Decoder(Reply).decode
_well_formed = msgspec.msgpack.Decoder(Raw).decode
_encode = msgspec.msgpack.Encoder().encode


def call(
    options: CallOptions, commands: Mapping[PartitionKeys, Sequence[Command]], seen: Mapping[int, int]
) -> bytes:
    """The command, ready for the socket."""
    batches, writes, keys = [], [], set[str]()
    for partition, batch in commands.items():
        heads = [command.head for command in batch]
        batches.append((partition.continuity, partition.log, seen.get(partition.number, 0), heads))
        writes += [command.writes for command in batch]
        keys.update((partition.continuity, partition.log), *[command.keys for command in batch])
    digest = _DIGESTS[options.essential]
    return pack("EVALSHA", digest, len(keys), *keys, _encode((*options, batches)), *writes)


def decode(returned: Sequence[bytes], commands: Mapping[PartitionKeys, Sequence[Command]]) -> Reply:
    reply = _unpack(returned[0])
    if len(returned) > 1:
        for batch, (_, results) in zip(commands.values(), reply.batches, strict=True):
            for number, command in enumerate(batch):
                if command.log_reads and results[number][0] == "applied":
                    results[number] = _with_entries(command, results[number][1], returned)
    return reply


def _with_entries(command: Command, values: list[Any], returned: Sequence[bytes]) -> Result:
    """A log's entries come beside the reply, and stay packed on their way to the journal."""
    try:
        for number in command.log_reads:
            values[number] = [(position, _well_formed(returned[at])) for position, at in values[number]]
    except msgspec.DecodeError as error:
        return "failed", [f"an entry of the log is damaged: {error}"]
    return "applied", values


def _unpack(packed: bytes) -> Reply:
    try:
        return _decode(packed)
    except msgspec.DecodeError:
        # One command has read a damaged value. The rest of its round, perhaps a cancel, must not fail too.
        now, batches = msgspec.msgpack.decode(packed, type=_Unread)
        return Reply(now, [(position, list(map(_result, raw))) for position, raw in batches])


def _result(raw: Raw) -> Result:
    try:
        result: Result = msgspec.msgpack.decode(raw, type=Result)
    except msgspec.DecodeError:
        return "unreadable", []
    return result


def pack(*words: str | bytes | int) -> bytes:
    """redis-py would encode each word in Python, and a round has hundreds."""
    packed: bytes = hiredis.pack_command(words)  # type: ignore[arg-type]
    return packed
