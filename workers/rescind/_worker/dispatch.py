"""A worker's loop: ask for as many tasks as there is room for, run each, and drain."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from nats.aio.msg import Msg

from rescind._connection.session import Session
from rescind._connection.wakeups import wait_or_poll
from rescind._effects.invoke import describe
from rescind._errors import Refused, Revoked
from rescind._run.state import RunState
from rescind._shared.background import Tasks
from rescind._shared.discovery import Profile
from rescind._worker import attempts, isolation
from rescind._worker.task_functions import TaskFunction
from rescind_fence import limits, subjects
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.intents import StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome
from rescind_fence.model.tasks import Offer, Reserve, Started, StartTask, YieldSlot

log = logging.getLogger("rescind.worker")

_AT_A_TIME = 64
_RESEND_SECONDS = 3
# Between rounds that found nothing but dead or contested work.
_EMPTY_ROUND_SECONDS = 0.2
# Time for a kill, and for reporting the outcome, once the stop window has passed.
_LAST_SECONDS = 1.0


class Dispatcher:
    def __init__(
        self, session: Session, profile: Profile, functions: Mapping[str, TaskFunction[...]], concurrency: int
    ) -> None:
        self._session, self._profile = session, profile
        self._functions, self._concurrency = functions, concurrency
        self._subjects = [subjects.work(session.principal.tenant, name) for name in functions]
        self._attempts: dict[RunState, asyncio.Task[None]] = {}
        # Those that wait for other work, and so take up no room.
        self._idle: set[RunState] = set()
        self._tasks, self._wake = Tasks(), asyncio.Event()
        self._listening = False

    @property
    def busy(self) -> int:
        return len(self._attempts) - len(self._idle)

    @property
    def _free_slots(self) -> int:
        return self._concurrency - self.busy

    async def run(self) -> None:
        """Runs until cancelled, which must come before a drain."""
        last_error = ""
        while True:
            try:
                if self._free_slots > 0 and await self._take_some():
                    continue
                last_error = ""
            except RescindError as error:
                if last_error != (last_error := str(error)):
                    level = logging.INFO if isinstance(error, Unavailable) else logging.ERROR
                    log.log(level, "no tasks could be had: %s", error)
            await wait_or_poll(self._wake)

    async def drain(self) -> None:
        """Effects and steps finish, and each task goes back to the queue. Nothing is cancelled."""
        await self._listen(False)
        for state in self._attempts:
            state.stop(None, Channel.LOCAL, StopKind.DRAINED)
        await asyncio.gather(*(self._wait_or_abandon(*attempt) for attempt in self._attempts.items()))
        await self._tasks.cancel(timeout=0)

    async def _take_some(self) -> bool:
        """Says whether to ask again at once."""
        await self._listen(True)
        self._wake.clear()
        caller = self._session.caller
        request = Reserve(list(self._functions), min(self._free_slots, _AT_A_TIME), self._session.labels)
        # Slow to resend, since what a second copy is offered would be lost until the offer lapsed.
        found = await caller.call(request, resend_after=_RESEND_SECONDS)
        opening = asyncio.Semaphore(0)
        for offer in found.offers:
            state = RunState(self._session, offer.intent)
            self._attempts[state] = self._tasks.spawn(self._attempt(state, offer, opening))
        # Offers lapse, so no more are taken than the control plane is starting.
        for _ in found.offers:
            await opening.acquire()
        if found.more and not found.offers:
            await asyncio.sleep(_EMPTY_ROUND_SECONDS)
        return found.more

    async def _attempt(self, state: RunState, offer: Offer, opening: asyncio.Semaphore) -> None:
        try:
            try:
                request = StartTask(state.opening(offer.version, offer.scope), offer.task, offer.slot_until)
                started = await state.open(request)
            except (Revoked, Refused, Unavailable):
                return
            finally:
                opening.release()
            state.task = started.task
            state.on_idle = partial(self._set_idle, state, asyncio.Lock() if offer.slot_until else None)
            outcome = await self._execute(state, started)
            if not state.closed:
                await state.wait_for_work()
                await asyncio.wait([state.close(outcome)])
            if outcome.again_in:
                asyncio.get_running_loop().call_later(outcome.again_in + 0.01, self._wake.set)
        finally:
            if state.task and not state.closed:
                state.close(RunOutcome(Ending.STOPPED))
            del self._attempts[state]
            self._idle.discard(state)
            self._wake.set()

    async def _execute(self, state: RunState, started: Started) -> RunOutcome:
        assert started.task is not None
        # A handoff may have renamed it since it was offered.
        if (function := self._functions.get(started.task.name)) is None:
            return RunOutcome(Ending.STOPPED)
        try:
            if function._isolated:
                return await isolation.attempt(state, function, started, self._profile)
            return await attempts.attempt(state, function, started.failures)
        except Exception as error:
            # Out of processes or descriptors, say. A run that is left open would hold its task for good.
            log.exception("task %r could not be run", started.task.id)
            again_in = function._again_in(ConnectionError(), started.failures)
            return RunOutcome(Ending.FAILED, limits.clip(describe(error)), again_in=again_in)

    def _set_idle(self, state: RunState, has_slot: asyncio.Lock | None, idle: bool) -> None:
        async def tell(in_order: asyncio.Lock) -> None:
            async with in_order:
                await self._session.caller.call_until_answered(YieldSlot(state.authority, idle))

        (self._idle.add if idle else self._idle.discard)(state)
        told = self._tasks.spawn(tell(has_slot)) if has_slot else None
        if idle:
            self._wake.set()
            if told:
                told.add_done_callback(lambda _: self._wake.set())

    async def _wait_or_abandon(self, state: RunState, attempt: asyncio.Task[None]) -> None:
        while not attempt.done() and state.window.left:
            await asyncio.wait([attempt], timeout=min(state.window.left, _LAST_SECONDS))
        await asyncio.wait([attempt], timeout=_LAST_SECONDS)
        if not attempt.done() and not state.closed and state.lease:
            log.warning(
                "a task of intent %r did not stop within its window, and is left behind", state.intent
            )
            state.close(RunOutcome(Ending.ABANDONED))

    async def _listen(self, wanted: bool) -> None:
        if self._listening != wanted:
            self._listening, bus = wanted, self._session.caller.bus
            for subject in self._subjects:
                await (
                    bus.listen(subject, self._on_wakeup, subjects.WORK_QUEUE)
                    if wanted
                    else bus.ignore(subject)
                )

    async def _on_wakeup(self, message: Msg) -> None:
        self._wake.set()
        if self._free_slots <= 0:
            # So that the next goes to a worker that has room.
            self._tasks.spawn(self._listen(False))
