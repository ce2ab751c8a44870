"""The requests that find out how a model's tool call ended, and that record that the model has been told."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.briefings import Told
from rescind_fence.model.runs import Authority
from rescind_fence.requests import WORKERS, Reads, Request

# How many calls, and how many keys, one request may ask about.
CALLS = 16
KEYS = 24


class LinkCall(Request[None], frozen=True):
    """Stores a `CallLink` by itself, before a call goes to a gateway."""

    method = "call.link"
    changes = True
    roles = WORKERS

    authority: Authority
    scope: str
    call: str
    key: str
    fingerprint: str
    response: str = ""

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.name("key", self.key)
        for digest in (self.call, self.fingerprint, self.response or self.call):
            limits.identifier("a call's digest", digest)


def unlinked(tool: str) -> str:
    """What stands for all the calls of a tool that came with no id or no position."""
    return limits.digest("unlinked", ascii(tool))


def note_unlinked(authority: Authority, scope: str, tool: str) -> LinkCall:
    """Sent in the place of such a call's link. It is the same for each, so once in a run is enough."""
    digest = unlinked(tool)
    return LinkCall(authority, scope, digest, digest, digest)


class Dangling(Struct, frozen=True):
    """A call that has no result in a message history."""

    call: str
    tool: str
    # The run whose model made it. Empty if that is not known, or if the call may have gone round the gate.
    run: str = ""
    version: int = 0


class Status(StrEnum):
    DONE = "done"
    # Its tool answered with an error, and may have changed something first.
    ERROR = "error"
    NO_EFFECT = "failed"
    UNDONE = "undone"
    UNKNOWN = "unknown"


class Description(Struct, frozen=True):
    """An operation, in a line for a model."""

    told: Told
    status: Status
    text: str
    # It is the call that was asked about, and not just one with its key or its id.
    same: bool = True
    # As the ledger stores it, for a call that was asked about.
    result: tuple[Any] | None = None


class Outcome(Struct, frozen=True):
    # Those that the call made, replayed or retried.
    operations: tuple[Description, ...] = ()
    # It is proven that the call has no other, and never will.
    complete: bool = False
    # Asking later may tell more; and that may be at any moment.
    open: bool = False
    settling: bool = False


class ReadOutcomes(Request[list[Outcome]], frozen=True):
    """Answers for the first of the calls, and for as many more as fit."""

    method = "call.outcomes"
    roles = WORKERS
    reads = Reads.PAGE

    authority: Authority
    scope: str
    calls: tuple[Dangling, ...]

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.count("calls", len(self.calls), CALLS)
        for call in self.calls:
            limits.identifier("a call's digest", call.call)
            limits.identifier("run id", call.run or call.call)


class DescribeOperations(Request[list[Description]], frozen=True):
    method = "call.describe"
    roles = WORKERS
    reads = Reads.PAGE

    authority: Authority
    scope: str
    keys: tuple[str, ...]

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.names("key", self.keys, KEYS)


class MarkTold(Request[None], frozen=True):
    """A model has read of these operations. Each that is still in that state is acknowledged and heard."""

    method = "call.told"
    changes = True
    roles = WORKERS

    authority: Authority
    scope: str
    operations: tuple[Told, ...]

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.names("key", [told.key for told in self.operations], KEYS)
