"""Runs, leases and heartbeats."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, field

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.budgets import Pot
from rescind_fence.model.intents import Intent, Level, Revocation
from rescind_fence.model.refusals import Decision
from rescind_fence.requests import WORKERS, Priority, Request


class Channel(StrEnum):
    """How a run came to know that it was stopped."""

    EVENT = "event"
    HEARTBEAT = "heartbeat"
    GATE = "gate"
    # Nothing was heard for a whole lease.
    TIMER = "timer"
    # Its own process ended it: a drain or a handoff.
    LOCAL = "local"


class Mandate(Struct, frozen=True, omit_defaults=True):
    """What restricts a run's authority, besides its scope and its ceiling."""

    task: str = ""
    speculative: bool = False
    # The names of the effects that it may use; None for any.
    effects: tuple[str, ...] | None = None
    # The tasks, this one and those above it, that have budgets of their own. Each is charged.
    accounts: tuple[str, ...] = ()
    # This is no run, but permission to perform one registered clean-up.
    cleanup: bool = False
    # With `cleanup`: it is the compensation of the operation with this key, which an owner has asked for.
    undoes: str = ""
    # Its intent is observe-only. The gate notes what it would have refused, and lets it through.
    observed: bool = False

    def check(self) -> None:
        limits.name("task id", self.task or "none")
        limits.name("key", self.undoes or "none")
        limits.names("effect name", self.effects or (), limits.EFFECTS)
        limits.names("budget", self.accounts, limits.TASK_DEPTH)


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
    mandate: Mandate = Mandate()
    # Its holder's, pinned here so that it goes with the run to a gateway.
    worker_class: str | None = None

    def check(self, working_in: str, on: str | None = None) -> None:
        if on not in (None, self.intent):
            raise Invalid("a run works on its own intent and no other")
        self.mandate.check()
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
    roles = WORKERS
    needs_sole_primary = True

    intent: str
    version: int
    scope: str
    session: str
    lease_seconds: float
    labels: tuple[str, ...] = ()
    # The run of an earlier version that this one carries on from.
    continues: str | None = None

    def check(self) -> None:
        if self.continues is not None:
            limits.identifier("run id", self.continues)
        limits.names("label", self.labels, limits.LABELS)
        super().check()
        _check_lease(self.session, self.lease_seconds)


class GetRun(Request[Authority], frozen=True):
    """What one of the caller's own runs was issued. It says nothing of whether that still holds."""

    method = "run.get"
    roles = WORKERS

    intent: str
    run: str

    def check(self) -> None:
        RunName(self.intent, self.run).check()


class CheckRun(Request[Decision | None], frozen=True):
    method = "run.check"
    roles = WORKERS
    needs_sole_primary = True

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


class Ending(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    # For the gate, a person or an outside job, which is no fault of the task's.
    WAITED = "waited"
    # It outlasted its stop window, and its process group was killed.
    KILLED = "killed"
    DRAINED = "drained"
    HANDED_OFF = "handed_off"
    LEASE_LOST = "lease_lost"
    # It outlasted its stop window, could not be killed, and was left.
    ABANDONED = "abandoned"


class TaskCall(Struct, frozen=True):
    """A task function's name and arguments. Nothing is queued until it is submitted or spawned."""

    name: str
    arguments: dict[str, Any]

    def check(self) -> None:
        """Raise `Invalid` if the name or the arguments are past a limit."""
        limits.name("task name", self.name)
        limits.document("the arguments", self.arguments, limits.ARGUMENTS_BYTES)


class RunOutcome(Struct, frozen=True, omit_defaults=True):
    """How a run ended, as its process saw it. `result` to `awaits` are for a task's run."""

    ending: Ending
    # With `finished`, why there is no result.
    error: str = ""
    result: Any = None
    # Seconds until the task should run again: after a failure that is worth a retry, or a handoff.
    again_in: float | None = None
    # What a handoff carries on as.
    successor: TaskCall | None = None
    # What must be decided or replaced before it runs again: a request to a person, or a policy.
    awaits: str = ""
    # For a turn that finished: its model has yet to learn how something ended, so the next is briefed.
    owes_briefing: bool = False

    def check(self) -> None:
        if not re.fullmatch("[0-9a-z-]{0,32}", self.awaits):
            raise Invalid("a task can await a request in the inbox, or a policy, and nothing else")
        limits.count("characters in the error", len(self.error), limits.DETAIL_LENGTH)
        limits.document("the result", self.result, limits.RESULT_BYTES)
        limits.between("the delay, in seconds,", self.again_in, 0, limits.DELAY_SECONDS)
        if self.successor:
            self.successor.check()


class RunNews(Struct, frozen=True, omit_defaults=True):
    """A run has heard of a revocation (its own, or one beneath its scope), or has ended, or both."""

    name: RunName
    learned: Learned | None = None
    # For its own: how much longer it may take to stop before it counts as blocked.
    window_seconds: float | None = None
    run_outcome: RunOutcome | None = field(default=None, name="last_word")

    def check(self) -> None:
        self.name.check()
        limits.between("window_seconds", self.window_seconds, 0, 2 * limits.EFFECT_SECONDS)
        for part in (self.learned, self.run_outcome):
            if part:
                part.check()


class TellRuns(Request[list[Revocation | None]], frozen=True):
    """Answers, for each run that has ended, with the revocation that had fenced it by then."""

    method = "run.tell"
    changes = True
    roles = WORKERS
    priority = Priority.REPORT

    news: list[RunNews]

    def check(self) -> None:
        limits.count("runs", len(self.news), limits.BATCH)
        if len({item.name for item in self.news}) < len(self.news):
            raise Invalid("a run may appear once in a batch")
        for item in self.news:
            item.check()


class Spend(Request[Decision | None], frozen=True):
    method = "budget.spend"
    changes = True
    roles = WORKERS

    authority: Authority
    scope: str
    pot: Pot
    amount: float
    # The cost has been incurred already, so it is recorded even if it overdraws the pot.
    incurred: bool = False

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.between("the amount", self.amount, 0, limits.AMOUNT)


# The epoch of a watch that is there to renew its lease, and wants no news.
NO_REVOCATIONS = limits.LARGEST_NUMBER


class Watch(Struct, frozen=True, array_like=True):
    intent: str
    lease: str
    # The process knows of every revocation up to this one.
    epoch: int


class Cursor(NamedTuple):
    """How far a lease's partition had come. See `records/changes.py`."""

    generation: int
    announced: int
    noted: int
    groups_changed_at: int


class Since(Struct, frozen=True, array_like=True):
    """Asks which intents may have been stopped since a cursor, and for the next cursor."""

    cursor: Cursor | None
    # After more events than this, it is cheaper for the process to list its intents.
    most: int


class Changes(NamedTuple):
    cursor: Cursor | None
    # None if any may have been stopped.
    intents: list[str] | None


class HeartbeatReply(Struct, frozen=True):
    lost_leases: list[str]
    missed: list[tuple[str, Revocation]]
    # Not all that was missed would fit; ask again at once.
    more: bool
    # Their partitions did not answer, so they are neither renewed nor known to be lost.
    unheard: tuple[str, ...] = ()
    # By lease. Without it, as from release 0.1, a process goes on listing its intents.
    changes: dict[str, Changes] | None = None


class Heartbeat(Request[HeartbeatReply], frozen=True):
    method = "heartbeat"
    changes = True
    roles = WORKERS
    priority = Priority.REPORT

    session: str
    lease_seconds: float
    watches: list[Watch]
    # By the lease of a watch.
    since: dict[str, Since] = field(default_factory=dict)
    # False for the rest of a list, whose leases have just been renewed.
    renews: bool = True

    def check(self) -> None:
        _check_lease(self.session, self.lease_seconds)
        limits.count("watches", len(self.watches), limits.WATCHES)
        for watch in self.watches:
            limits.name("intent id", watch.intent)
            limits.identifier("lease", watch.lease)
            limits.between("epoch", watch.epoch, 1)
        limits.count("cursors", len(self.since), len(self.watches))
        for since in self.since.values():
            limits.between("most", since.most, 0, limits.WATCHES)


def _check_lease(session: str, seconds: float) -> None:
    limits.identifier("session", session)
    limits.between("the lease, in seconds,", seconds, 0.1, 2 * limits.LEASE_SECONDS)
