"""Runs, leases and heartbeats."""

from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.intents.model import Intent, Level, Revocation
from rescind_fence.refusals import Decision
from rescind_fence.wire import Request


class Channel(StrEnum):
    """How a run came to know that it was stopped."""

    EVENT = "event"
    HEARTBEAT = "heartbeat"
    GATE = "gate"
    # Nothing was heard for a whole lease.
    TIMER = "timer"


class Authority(Struct, frozen=True):
    """What a run may do. Its holder presents this, and the gate compares it with what it issued."""

    intent: str
    run: str
    version: int
    epoch: int
    scope: str
    ceiling: Level
    session: str
    lease: str
    # The generation of each group above the intent when the run opened. A later stop fences it.
    groups: tuple[tuple[str, int], ...] = ()
    labels: tuple[str, ...] = ()

    def check(self, working_in: str) -> None:
        limits.name("intent id", self.intent)
        for what, value in (("run id", self.run), ("session", self.session), ("lease", self.lease)):
            limits.identifier(what, value)
        limits.between("version", self.version, 1)
        limits.between("epoch", self.epoch, 1, limits.LARGEST_NUMBER - 1)
        limits.count("groups", len(self.groups), limits.GROUPS + 1)
        for group, generation in self.groups:
            limits.name("group", group or "tenant")
            limits.between("generation", generation, 0)
        limits.names("label", self.labels, limits.LABELS)
        scopes.check(working_in)
        if not scopes.covers(self.scope, working_in):
            raise Invalid(f"a run in scope {self.scope[:80]!r} cannot work in {working_in[:80]!r}")


class Opened(Struct, frozen=True):
    """A run with both `authority` and `refusal` was opened by an earlier copy of the request; close it."""

    authority: Authority | None = None
    intent: Intent | None = None
    refusal: Decision | None = None


class OpenRun(Request[Opened], frozen=True):
    """The run takes the id of this request, so its opener can close it even if no answer comes."""

    method = "run.open"
    changes = True

    intent: str
    version: int
    scope: str
    session: str
    lease_seconds: float
    labels: tuple[str, ...] = ()

    def check(self) -> None:
        limits.names("label", self.labels, limits.LABELS)
        limits.name("intent id", self.intent)
        limits.between("version", self.version, 1)
        scopes.check(self.scope)
        _check_lease(self.session, self.lease_seconds)


class CheckRun(Request[Decision | None], frozen=True):
    method = "run.check"

    authority: Authority
    scope: str

    def check(self) -> None:
        self.authority.check(self.scope)


class Learned(Struct, frozen=True):
    # 0 for a group's stop, which had no epoch when it was heard.
    epoch: int
    via: Channel
    # On the store's clock, as the worker estimates it.
    at: int

    def check(self) -> None:
        limits.between("epoch", self.epoch, 0)
        limits.between("at", self.at, 0, 2**44)


class RunName(Struct, frozen=True):
    intent: str
    run: str

    def check(self) -> None:
        limits.name("intent id", self.intent)
        limits.identifier("run id", self.run)


class NoteLearned(Request[None], frozen=True):
    """A run that is still going has heard of a revocation: its own, or one beneath its scope."""

    method = "run.learned"
    changes = True

    name: RunName
    learned: Learned
    # For its own: how long it may take to stop before it counts as blocked.
    window_seconds: float | None = None

    def check(self) -> None:
        self.name.check()
        self.learned.check()
        limits.between("window_seconds", self.window_seconds, 0, 2 * limits.EFFECT_SECONDS)


class CloseRun(Request[Revocation | None], frozen=True):
    """Answers with the revocation that had fenced the run by the time it closed, if one had."""

    method = "run.close"
    changes = True

    name: RunName
    learned: Learned | None = None

    def check(self) -> None:
        self.name.check()
        if self.learned:
            self.learned.check()


class Watch(Struct, frozen=True, array_like=True):
    intent: str
    lease: str
    # The process knows of every revocation up to this one.
    epoch: int


class Pulse(Struct, frozen=True):
    lost_leases: list[str]
    missed: list[tuple[str, Revocation]]
    # Not all that was missed would fit; ask again at once.
    more: bool


class Heartbeat(Request[Pulse], frozen=True):
    method = "heartbeat"
    changes = True

    session: str
    lease_seconds: float
    watches: list[Watch]

    def check(self) -> None:
        _check_lease(self.session, self.lease_seconds)
        limits.count("watches", len(self.watches), limits.WATCHES)
        for watch in self.watches:
            limits.name("intent id", watch.intent)
            limits.identifier("lease", watch.lease)
            limits.between("epoch", watch.epoch, 1)


def _check_lease(session: str, seconds: float) -> None:
    limits.identifier("session", session)
    limits.between("the lease, in seconds,", seconds, 0.1, 2 * limits.LEASE_SECONDS)
