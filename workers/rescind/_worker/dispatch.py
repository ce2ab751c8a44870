"""A worker's loop: ask for as many tasks as there is room for, run each, and drain."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from nats.aio.msg import Msg

from rescind._connection.session import Session
from rescind._connection.wakeups import doze
from rescind._effects.invoke import describe
from rescind._errors import Refused, Revoked
from rescind._run.state import Holder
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
_BREATH_SECONDS = 0.2
# Time for a kill, and for a last word, once the stop window has passed.
_LAST_SECONDS = 1.0


class Dispatcher:
    def __init__(
        self, session: Session, profile: Profile, functions: Mapping[str, TaskFunction[...]], concurrency: int
    ) -> None:
        self._session, self._profile, self._functions, self._concurrency = (
            session,
            profile,
            functions,
            concurrency,
        )
        self._subjects = [subjects.work(session.principal.tenant, name) for name in functions]
        self._attempts: dict[Holder, asyncio.Task[None]] = {}
        # Those that wait for other work, and so take up no room.
        self._resting: set[Holder] = set()
        self._tasks, self._wake = Tasks(), asyncio.Event()
        self._listening = False

    @property
    def busy(self) -> int:
        return len(self._attempts) - len(self._resting)

    @property
    def _room(self) -> int:
        return self._concurrency - self.busy

    async def run(self) -> None:
        """Runs until cancelled, which must come before a drain."""
        complaint = ""
        while True:
            try:
                if self._room > 0 and await self._take_some():
                    continue
                complaint = ""
            except RescindError as error:
                if complaint != (complaint := str(error)):
                    log.log(
                        logging.INFO if isinstance(error, Unavailable) else logging.ERROR,
                        "no tasks could be had: %s",
                        error,
                    )
            await doze(self._wake)

    async def drain(self) -> None:
        """Effects and steps finish, and each task goes back to the queue. Nothing is cancelled."""
        await self._listen(False)
        for holder in self._attempts:
            holder.stop(None, Channel.LOCAL, StopKind.DRAINED)
        await asyncio.gather(*(self._see_out(*attempt) for attempt in self._attempts.items()))
        await self._tasks.cancel(timeout=0)

    async def _take_some(self) -> bool:
        """Says whether to ask again at once."""
        await self._listen(True)
        self._wake.clear()
        caller = self._session.caller
        request = Reserve(list(self._functions), min(self._room, _AT_A_TIME), self._session.labels)
        # Slow to resend, since what a second copy is offered would be lost until the offer lapsed.
        found = await caller.call(request, resend_after=_RESEND_SECONDS)
        opening = asyncio.Semaphore(0)
        for offer in found.offers:
            holder = Holder(self._session, offer.intent)
            self._attempts[holder] = self._tasks.spawn(self._attempt(holder, offer, opening))
        # Offers lapse, so no more are taken than the control plane is starting.
        for _ in found.offers:
            await opening.acquire()
        if found.more and not found.offers:
            await asyncio.sleep(_BREATH_SECONDS)
        return found.more

    async def _attempt(self, holder: Holder, offer: Offer, opening: asyncio.Semaphore) -> None:
        try:
            try:
                request = StartTask(holder.opening(offer.version, offer.scope), offer.task, offer.slot_until)
                started = await holder.open(request)
            except (Revoked, Refused, Unavailable):
                return
            finally:
                opening.release()
            holder.task = started.task
            holder.on_rest = partial(self._rest, holder, asyncio.Lock() if offer.slot_until else None)
            word = await self._carry_out(holder, started)
            if not holder.closed:
                await holder.quiet()
                await asyncio.wait([holder.close(word)])
            if word.again_in:
                asyncio.get_running_loop().call_later(word.again_in + 0.01, self._wake.set)
        finally:
            if holder.task and not holder.closed:
                holder.close(RunOutcome(Ending.STOPPED))
            del self._attempts[holder]
            self._resting.discard(holder)
            self._wake.set()

    async def _carry_out(self, holder: Holder, started: Started) -> RunOutcome:
        assert started.task is not None
        # A handoff may have renamed it since it was offered.
        if (function := self._functions.get(started.task.name)) is None:
            return RunOutcome(Ending.STOPPED)
        try:
            if function._isolated:
                return await isolation.attempt(holder, function, started, self._profile)
            return await attempts.attempt(holder, function, started.failures)
        except Exception as error:
            # Out of processes or descriptors, say. A run that is left open would hold its task for good.
            log.exception("task %r could not be run", started.task.id)
            again_in = function._again_in(ConnectionError(), started.failures)
            return RunOutcome(Ending.FAILED, limits.clip(describe(error)), again_in=again_in)

    def _rest(self, holder: Holder, has_slot: asyncio.Lock | None, resting: bool) -> None:
        async def tell(in_order: asyncio.Lock) -> None:
            async with in_order:
                await self._session.caller.insist(YieldSlot(holder.authority, resting))

        (self._resting.add if resting else self._resting.discard)(holder)
        told = self._tasks.spawn(tell(has_slot)) if has_slot else None
        if resting:
            self._wake.set()
            if told:
                told.add_done_callback(lambda _: self._wake.set())

    async def _see_out(self, holder: Holder, attempt: asyncio.Task[None]) -> None:
        while not attempt.done() and holder.window.left:
            await asyncio.wait([attempt], timeout=min(holder.window.left, _LAST_SECONDS))
        await asyncio.wait([attempt], timeout=_LAST_SECONDS)
        if not attempt.done() and not holder.closed and holder.lease:
            log.warning(
                "a task of intent %r did not stop within its window, and is left behind", holder.intent
            )
            holder.close(RunOutcome(Ending.ABANDONED))

    async def _listen(self, wanted: bool) -> None:
        if self._listening != wanted:
            self._listening, bus = wanted, self._session.caller.bus
            for subject in self._subjects:
                await (
                    bus.listen(subject, self._nudge, subjects.WORK_QUEUE) if wanted else bus.ignore(subject)
                )

    async def _nudge(self, message: Msg) -> None:
        self._wake.set()
        if self._room <= 0:
            # So that the next goes to a worker that has room.
            self._tasks.spawn(self._listen(False))
