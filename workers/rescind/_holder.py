"""The life of one run in this process: opened, told of revocations, stopped, closed."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import anyio

from rescind._calls import encode, may_have_applied, new_id
from rescind._errors import Refused, Revoked
from rescind._session import Session
from rescind._tasks import Tasks
from rescind._token import Lease, Token
from rescind_fence import scopes
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.intents.model import Intent, Revocation
from rescind_fence.refusals import Decision, ReasonCode
from rescind_fence.runs.model import Authority, Channel, CloseRun, Learned, NoteLearned, OpenRun, RunName
from rescind_fence.wire import Request

# A run that stops within this says so, and when it learned, in one request.
_PROMPT_SECONDS = 0.05
# A stopped run's caller has nothing to learn from the close, so an outage need not hold it for long.
_STOPPED_CLOSE_SECONDS = 1.0
_GONE = (ReasonCode.LEASE_LOST, ReasonCode.RUN_ENDED, ReasonCode.INTENT_MISSING)


class Holder:
    authority: Authority
    opened: Intent

    def __init__(self, session: Session, intent: str) -> None:
        self.session, self.intent = session, intent
        self.name = RunName(intent, new_id())
        self.token = Token(intent)
        self.lease: Lease | None = None
        self.heard_through = 0
        self.on_stop: Callable[[], None] = lambda: None
        # The latest revocation of each scope beneath this run's.
        self.beneath: dict[str, Revocation] = {}
        # Committed predecessors that this run has acknowledged, most recent last.
        self.acknowledged: dict[str, None] = {}
        self.effects = Tasks()
        self.busy_until = 0.0
        self._early: list[tuple[Revocation, Channel]] = []
        self._learned: Learned | None = None
        self.closed = False
        # It completed the intent, which no later stop applies to.
        self.completed = False

    async def open(self, version: int, scope: str) -> None:
        session, watcher = self.session, self.session.watcher
        request = OpenRun(self.intent, version, scope, watcher.session, watcher.lease_seconds, session.labels)
        body, may_exist = encode(request), True
        try:
            await watcher.add(self)
            asked_at = time.monotonic()
            try:
                opened = await session.caller.send(request, body, self.name.run)
            except RescindError as error:
                may_exist = may_have_applied(error)
                raise
            if refusal := opened.refusal:
                may_exist = opened.authority is not None
                raise Revoked(self.intent, refusal.revocation) if refusal.revocation else Refused(refusal)
        except BaseException:
            session.owed.spawn(self._leave() if may_exist else watcher.remove(self))
            raise
        assert opened.authority is not None
        assert opened.intent is not None
        self.authority, self.opened, self.heard_through = (
            opened.authority,
            opened.intent,
            opened.authority.epoch,
        )
        self.lease = self.token._lease = watcher.lease(opened.authority.lease, asked_at)
        while self._early:
            self.hear(*self._early.pop(0))
        if self.token.revoked:
            await self.close(None)

    async def close(self, error: BaseException | None) -> None:
        """End the run, and raise `Revoked` if it was. `error` is how its body ended."""
        self.closed = True
        if self.lease and self.lease.expired:
            self.stop(None, Channel.TIMER)
        leaving = self.session.owed.spawn(self._leave())
        if error is not None and not isinstance(error, Exception):
            return
        with anyio.CancelScope(shield=True):
            await self.effects.wait()
        patience = _STOPPED_CLOSE_SECONDS if self.token.revoked else self.session.caller.timeout
        await asyncio.wait([leaving], timeout=patience)
        if self.token.revoked:
            raise self.token._error() from (None if isinstance(error, Revoked) else error)

    def require(self) -> None:
        self.token.raise_if_revoked()
        if self.closed:
            raise Invalid("this run has ended; use it inside its `with` block")

    def fenced_beneath(self, scope: str) -> bool:
        return any(above in self.beneath for above in scopes.path(scope))

    def heed(self, refusal: Decision) -> None:
        """If a refusal means that the whole run is over, stop it and raise `Revoked`."""
        if refusal.revocation:
            self.hear(refusal.revocation, Channel.GATE)
        elif refusal.reason_code in _GONE:
            self.stop(None, Channel.GATE)
        self.token.raise_if_revoked()

    def refuse(self, refusal: Decision) -> NoReturn:
        self.heed(refusal)
        raise Refused(refusal)

    def hear(self, revocation: Revocation, via: Channel) -> None:
        if self.lease is None:
            self._early.append((revocation, via))
            return
        self.completed |= revocation.run == self.name.run
        if not revocation.epoch:
            if not self.completed and any(
                group == revocation.group and seen < revocation.generation
                for group, seen in self.authority.groups
            ):
                self.stop(revocation, via)
            return
        if revocation.epoch == self.heard_through + 1:
            self.heard_through += 1
        # Epochs decide, never the order of arrival, so a late or repeated event stops nothing newer.
        if revocation.epoch <= self.authority.epoch or revocation.run == self.name.run:
            return
        if scopes.covers(revocation.scope, self.authority.scope):
            self.stop(revocation, via)
        elif scopes.covers(self.authority.scope, revocation.scope) and not self.token.revoked:
            known = self.beneath.get(revocation.scope)
            if known is None or known.epoch < revocation.epoch:
                self.beneath[revocation.scope] = revocation
                self._tell(NoteLearned(self.name, self._learn(revocation, via)))

    def stop(self, cause: Revocation | None, via: Channel) -> None:
        if self.token._fire(cause, via):
            self.on_stop()
            if cause:
                self._learned = self._learn(cause, via)
                asyncio.get_running_loop().call_later(_PROMPT_SECONDS, self._acknowledge, self._learned)

    def _learn(self, revocation: Revocation, via: Channel) -> Learned:
        return Learned(revocation.epoch, via, self.session.caller.clock.earliest())

    def _acknowledge(self, learned: Learned) -> None:
        if not self.closed or self.effects:
            busy = max(self.busy_until - time.monotonic(), 0)
            self._tell(NoteLearned(self.name, learned, busy + self.session.stop_window))

    def _tell(self, request: Request[None]) -> None:
        self.session.owed.spawn(self.session.caller.insist(request))

    async def _leave(self) -> None:
        await self.effects.wait()
        await self.session.watcher.remove(self)
        # From here the lease may lapse, and that no longer says anything about this run.
        self.token._lease = None
        cause = await self.session.caller.insist(CloseRun(self.name, self._learned))
        if cause and self.lease and cause.run != self.name.run:
            self.token._fire(cause, Channel.GATE)
