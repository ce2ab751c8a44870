"""The life of one run in this process: it is opened, learns of stops, fires its token, and is closed."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

import anyio

from rescind._cancellation.activities import Activities
from rescind._cancellation.stop_window import StopWindow
from rescind._cancellation.token import Lease, Token
from rescind._connection.calls import encode, may_have_applied, new_id
from rescind._connection.run_reporter import RunReporter
from rescind._connection.session import Session
from rescind._errors import Refused, Revoked, error_for
from rescind._run.briefing import BriefingUse
from rescind._shared.background import Tasks
from rescind_fence import scopes, tracing
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model import runs
from rescind_fence.model.intents import SUSPENSIONS, Intent, Revocation, StopKind
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.model.runs import Authority, Channel, Opened, OpenRun, RunNews, RunOutcome
from rescind_fence.model.tasks import Task
from rescind_fence.requests import Request

T = TypeVar("T")
Answer = TypeVar("Answer", bound=Opened)
Refusable = TypeVar("Refusable", bound="_MayRefuse")

# Added to the window that the control plane is told, so that a kill at its end comes before "blocked".
_KILL_SECONDS = 1.0
_GONE = (ReasonCode.LEASE_LOST, ReasonCode.RUN_ENDED, ReasonCode.INTENT_MISSING)
# After these the work goes on, so a step under way is worth finishing.
GENTLE = (*SUSPENSIONS, StopKind.DRAINED, StopKind.HANDED_OFF, StopKind.PARKED)


@dataclass(slots=True)
class RunProgress:
    """What a run's body has done so far, shared by every `Run` that `within` makes of it."""

    # Committed predecessors that it has acknowledged, most recent last.
    acknowledged: dict[str, None] = field(default_factory=dict)
    # How often it has spawned each call, and how far it has read each mailbox.
    spawned: Counter[str] = field(default_factory=Counter)
    read: dict[str, int] = field(default_factory=dict)
    # By scope and name: its steps, each with a digest of its result once it has one; and its plan's.
    steps: dict[tuple[str, str], str | None] = field(default_factory=dict)
    planned: set[tuple[str, str]] = field(default_factory=set)
    # The texts of the secrets that its effects were given, to keep out of its errors.
    secrets: set[str] = field(default_factory=set)
    # The frames of the steps under way; and whether a blocking run has been made of it.
    open_steps: list[Any] = field(default_factory=list)
    threaded: bool = False
    # By scope and name: the abilities outside the gate that the ledger has been told of.
    unfenced: set[tuple[str, str]] = field(default_factory=set)


class _MayRefuse(Protocol):
    @property
    def refusal(self) -> Decision | None: ...


class RunState:
    """The state behind a `Run`, shared by every `Run` that `within` makes from it."""

    authority: Authority
    opened: Intent

    def __init__(self, session: Session, intent: str, run: str | None = None) -> None:
        session.require_same_process()
        self.session, self.intent = session, intent
        self.name = runs.RunName(intent, run or new_id())
        self.token = Token(intent)
        self.lease: Lease | None = None
        self.task: Task | None = None
        # Every revocation up to this epoch has been seen.
        self.heard_through = 0
        # The latest revocation of each scope beneath this run's.
        self.revoked_scopes: dict[str, Revocation] = {}
        self.progress = RunProgress()
        # For a turn: what its model is to be told of earlier work.
        self.briefing: BriefingUse | None = None

        self.effects = Tasks()
        self.window = StopWindow(session.stop_window)
        self.activities = Activities(self.window)
        # Called when the token fires.
        self.on_stop: set[Callable[[], None]] = set()
        self.on_lease_lost: set[Callable[[], None]] = set()
        # Given the scope and the kind of every stop that reaches any of its work, later ones too.
        self.on_revocation: set[Callable[[str, StopKind], None]] = set()
        # Called when the run is about to end in any way but success, before the control plane is told.
        self.on_no_success: set[Callable[[], None]] = set()
        # Called once the control plane has been told of the run's end, or never will be.
        self.on_end: list[Callable[[], None]] = []
        # Given every revocation, for a process that relays them to another.
        self.on_hear: Callable[[Revocation, Channel], None] | None = None
        # Told when the run begins, and when it ceases, to do nothing but wait for other work.
        self.on_idle: Callable[[bool], None] | None = None
        self.waits = 0
        # The user's own, run after a stop.
        self.stop_hooks: list[Callable[[Revoked], Awaitable[object]]] = []
        self.handoff: RunOutcome | None = None
        # How its body ended, once that is known.
        self.outcome: RunOutcome | None = None

        # Revocations that came while the run was opening. None once it is open.
        self._early: list[tuple[Revocation, Channel]] | None = []
        self._learned: runs.Learned | None = None
        self._learned_by_thread: runs.Learned | None = None
        self._drained_at: float | None = None
        self._owned = False
        # Nothing more may start; and the control plane has been, or is being, told of the end.
        self.closed = self._left = False
        # It completed the intent, which no later stop applies to.
        self.completed = False

    def opening(self, version: int, scope: str, continues: str | None = None) -> OpenRun:
        """Build the request that opens this run."""
        watcher = self.session.watcher
        return OpenRun(
            self.intent,
            version,
            scope,
            watcher.session,
            watcher.lease_seconds,
            self.session.labels,
            continues,
        )

    async def open(self, request: Request[Answer]) -> Answer:
        session, watcher = self.session, self.session.watcher
        body, may_exist, unused = encode(request), True, RunOutcome(runs.Ending.STOPPED)
        try:
            await watcher.add(self)
            asked_at, stalled = time.monotonic(), session.stalled
            try:
                opened = await session.caller.send(request, body, self.name.run)
            except RescindError as error:
                may_exist = may_have_applied(error)
                raise
            if refusal := opened.refusal:
                may_exist = opened.authority is not None
                raise error_for(self.intent, refusal)
            assert opened.authority is not None
            if session.stalled > stalled:
                asked_at = await watcher.confirm(opened.authority, asked_at)
        except BaseException:
            session.reports.spawn(self._leave(unused) if may_exist else watcher.remove(self))
            raise
        self._owned = True
        self.lease = self.token._lease = watcher.lease(opened.authority.lease, asked_at)
        self.window.on_busy = self._busy
        self.attach(opened)
        if self.token.revoked:
            self.close(unused)
            raise self.token._error()
        return opened

    def attach(self, opened: Opened) -> None:
        """Without `open`, this works under a run that another process keeps alive and speaks for."""
        assert opened.authority is not None
        assert opened.intent is not None
        self.authority, self.opened = opened.authority, opened.intent
        self.heard_through = opened.authority.epoch
        early, self._early = self._early or [], None
        for news in early:
            self.hear(*news)

    def close(self, outcome: RunOutcome) -> asyncio.Task[None]:
        """End the run, once its effects and steps have ended."""
        self.outcome = self.outcome or outcome
        self.conclude(outcome)
        return self.session.reports.spawn(self._leave(outcome))

    def conclude(self, outcome: RunOutcome) -> None:
        """Nothing more may start. Without `close`, another process speaks for the run."""
        self.closed = True
        if self.on_no_success and not self.is_success(outcome):
            for callback in self.on_no_success:
                callback()

    def is_success(self, outcome: RunOutcome) -> bool:
        if outcome.ending is not runs.Ending.FINISHED or self.token.revoked:
            return False
        return not (self.task and self.task.terms.lacking(outcome.result))

    async def wait_for_work(self) -> None:
        if self.effects or self.activities:
            with anyio.CancelScope(shield=True):
                await self.activities.wait()
                await self.effects.wait()

    def require(self) -> None:
        """Raise if the run has been stopped or has ended."""
        self.token.raise_if_revoked()
        self.require_open()

    def require_open(self) -> None:
        self.session.require_same_process()
        if self.closed:
            raise Invalid("this run has ended; use it inside its `with` block")

    async def ask(self, request: Request[T]) -> T:
        """Send a request, and resend it through an outage for as long as the run lasts."""
        return await self.session.caller.call_until_answered(request, self.require)

    async def ask_or_raise(self, request: Request[Refusable]) -> Refusable:
        """As `ask`, for an answer that may hold a refusal, which is raised."""
        answer = await self.ask(request)
        if answer.refusal:
            self.refuse(answer.refusal)
        return answer

    def is_scope_revoked(self, scope: str) -> bool:
        return any(above in self.revoked_scopes for above in scopes.path(scope))

    def raise_if_fatal(self, refusal: Decision) -> None:
        """If a refusal means that the whole run is over, stop it and raise `Revoked`."""
        if refusal.revocation:
            self.hear(refusal.revocation, Channel.GATE)
        elif refusal.reason_code in _GONE:
            self.stop(None, Channel.GATE)
        self.token.raise_if_revoked()

    def refuse(self, refusal: Decision) -> NoReturn:
        self.raise_if_fatal(refusal)
        raise Refused(refusal)

    def hear(self, revocation: Revocation, via: Channel) -> None:
        """Take in a revocation of the intent. It may stop the run, or a scope beneath it, or not apply."""
        if self._early is not None:
            self._early.append((revocation, via))
            return
        if self.on_hear:
            self.on_hear(revocation, via)
        self._count(revocation)
        if self.is_stopped_by(revocation):
            self.stop(revocation, via)
        elif (
            self._is_newer(revocation)
            and scopes.covers(self.authority.scope, revocation.scope)
            and not self.token.revoked
        ):
            known = self.revoked_scopes.get(revocation.scope)
            if known is None or known.epoch < revocation.epoch:
                self.revoked_scopes[revocation.scope] = revocation
                self._report(RunNews(self.name, self._learn(revocation, via)))
                self._pass_on(revocation.scope, revocation.kind)

    def hear_from_thread(self, revocation: Revocation) -> None:
        """As `hear`, while the loop is blocked."""
        if self._early is not None or 0 < revocation.epoch <= self.heard_through:
            return
        stops = self.is_stopped_by(revocation)
        if revocation.epoch or stops:
            self.session.loop.call_soon_threadsafe(self.hear, revocation, Channel.HEARTBEAT)
        self._count(revocation)
        if stops:
            self.token._fire_from_thread(revocation, Channel.HEARTBEAT)
            self.window.open()
            self._learned_by_thread = self._learned_by_thread or self._learn(revocation, Channel.HEARTBEAT)

    def news_from_thread(self) -> RunNews | None:
        """What the blocked loop should have reported of the run's stop by now."""
        if learned := self._learned or self._learned_by_thread:
            return self._acknowledgement(learned)
        drained = self._drained_at
        if drained is None or time.monotonic() < max(drained, self.window.end) + _KILL_SECONDS:
            return None
        # A drain fences nothing, so its task is held until the run's end is reported.
        outcome = None if self.effects or self.activities else self.outcome
        return RunNews(self.name, run_outcome=outcome or RunOutcome(runs.Ending.ABANDONED))

    def _count(self, revocation: Revocation) -> None:
        # Assignments that bear repeating, since two threads may count the same one.
        if revocation.run == self.name.run:
            self.completed = True
        if revocation.epoch == self.heard_through + 1:
            self.heard_through = revocation.epoch

    def _is_newer(self, revocation: Revocation) -> bool:
        # Epochs decide, never the order of arrival, so a late or repeated event stops nothing newer.
        newer = revocation.epoch > self.authority.epoch and revocation.run != self.name.run
        return newer and not self.authority.mandate.observed

    def is_stopped_by(self, revocation: Revocation) -> bool:
        if revocation.epoch:
            return self._is_newer(revocation) and scopes.covers(revocation.scope, self.authority.scope)
        exempt = self.completed or revocation.run == self.name.run or self.authority.mandate.observed
        return not exempt and any(
            group == revocation.group and seen < revocation.generation
            for group, seen in self.authority.groups
        )

    def stop(self, cause: Revocation | None, via: Channel, kind: StopKind = StopKind.LEASE_LOST) -> None:
        """Fire the token and stop the run's work.

        `kind` is for a stop that no change to the intent caused.
        """
        fired = self.token._fire(cause, via, kind)
        while cause is None and via is not Channel.LOCAL and self.on_lease_lost:
            self.on_lease_lost.pop()()
        self.window.open()
        if kind is StopKind.DRAINED:
            self._drained_at = time.monotonic()
        # Not only the first time: a cancel that follows a pause ends what the pause had let finish.
        if self.activities:
            gently = (cause.kind if cause else kind) in GENTLE and not self.authority.mandate.speculative
            self.activities.stop(gently=gently)
        if cause and not self._learned:
            self._learned = self._learn(cause, via)
            self.session.acknowledgements.add(self.acknowledge)
        if fired:
            with self._span(cause, via):
                for callback in self.on_stop:
                    callback()
        # A drain can stop a run that is still opening, which has no scope yet, and no work.
        if self._early is None:
            self._pass_on(self.authority.scope, cause.kind if cause else kind)

    def _pass_on(self, scope: str, kind: StopKind) -> None:
        for callback in tuple(self.on_revocation):
            callback(scope, kind)

    def _span(self, cause: Revocation | None, via: Channel) -> AbstractContextManager[object]:
        if not (cause and cause.traceparent):
            return tracing.NO_SPAN
        # Under the event's span, if that is what brought it.
        here = tracing.current()
        parent = (
            here if via is Channel.EVENT and tracing.trace_id(here) == cause.trace_id else cause.traceparent
        )
        return tracing.span(
            "fire token", parent, intent=self.intent, run=self.name.run, via=via, stop=cause.kind
        )

    def requeue(self, outcome: RunOutcome, kind: StopKind) -> NoReturn:
        """End this attempt, and have its task queued again as `outcome` says."""
        self.require()
        self.handoff = outcome
        self.stop(None, Channel.LOCAL, kind)
        raise self.token._error()

    def _learn(self, revocation: Revocation, via: Channel) -> runs.Learned:
        return runs.Learned(revocation.epoch, via, self.session.caller.clock.earliest())

    def acknowledge(self) -> asyncio.Task[object] | None:
        """Report that the run has learned of its stop, and how long its stop window has left."""
        return self._report(self._acknowledgement(self._learned)) if self._learned else None

    def _acknowledgement(self, learned: runs.Learned) -> RunNews:
        return RunNews(self.name, learned, self.window.left + _KILL_SECONDS)

    def _busy(self, seconds: float) -> None:
        """For an isolated task, this is called on a thread."""
        if self._learned and not seconds:
            self.session.loop.call_soon_threadsafe(self.session.acknowledgements.add, self.acknowledge)

    @property
    def _reporter(self) -> RunReporter:
        return self.session.stop_reporter if self._learned else self.session.run_reporter

    def _report(self, news: RunNews) -> asyncio.Task[object] | None:
        return (
            self.session.reports.spawn(self._reporter.report(news))
            if self._owned and not self._left
            else None
        )

    def ended(self) -> None:
        for callback in self.on_end:
            callback()

    async def _leave(self, outcome: RunOutcome) -> None:
        try:
            await self._report_end(outcome)
        finally:
            self.ended()

    async def _report_end(self, outcome: RunOutcome) -> None:
        if outcome.ending is not runs.Ending.ABANDONED:
            await self.wait_for_work()
        self._left = True
        with self.session.watcher.leaving(self):
            await self.session.watcher.remove(self)
            # From here the lease may lapse, and that no longer says anything about this run.
            self.token._lease = None
            cause = await self._reporter.report(RunNews(self.name, self._learned, run_outcome=outcome))
        if cause and self.lease and cause.run != self.name.run and not self.authority.mandate.observed:
            self.token._fire(cause, Channel.GATE)
