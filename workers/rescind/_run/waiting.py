"""The calls of a run that wait for a person or an outside job. A waiting task gives up its worker."""

import asyncio
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from msgspec.structs import replace

from rescind import _values
from rescind._connection.wakeups import wait_or_poll
from rescind._effects.invoke import describe, in_thread, is_async
from rescind._errors import GaveUp, Revoked
from rescind._run.changes import Changes, patch_of
from rescind._run.properties import RunProperties
from rescind._run.slots import yielding_slot
from rescind_fence import limits, subjects, timestamps
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Pending
from rescind_fence.model.inbox import Ask, Proposal, Propose, Question, RequestState
from rescind_fence.model.intents import StopKind
from rescind_fence.model.notes import Ledger, Look, ReadNotes, Wait, WaitState
from rescind_fence.model.runs import Ending, RunOutcome

# A shorter wait is not worth a new attempt, and questions asked side by side all get asked.
_LINGER_SECONDS = 1.0
_LOOK_SECONDS = 30


class WaitingCalls(RunProperties):
    async def ask(
        self, text: str, *, options: Sequence[str] = (), timeout: float = 86400, key: str = ""
    ) -> str:
        """Ask a person, and return the answer. Raises `GaveUp` if none comes within `timeout` seconds.

        `options` are the answers to choose from, and `key` tells apart questions with the same words. A stop
        ends the wait. A task is parked meanwhile: this raises `Revoked`, the task starts again once there is
        an answer, and the same question then returns it.
        """
        state, session = self._state, self._state.session
        limits.seconds("timeout", timeout, 0, limits.DELAY_SECONDS)
        request = Ask(state.authority, self._scope, text, _values.sequence("options", options), timeout, key)
        found, park_at = await self._file_request(request), time.monotonic() + _LINGER_SECONDS
        async with session.wakeups.subscribe(
            subjects.request_news(session.principal.tenant, state.intent, found.id)
        ) as woken:
            with yielding_slot(state) as before_wait:
                while found.state is RequestState.OPEN:
                    if time.monotonic() >= park_at and self._may_park:
                        state.requeue(
                            RunOutcome(Ending.WAITED, limits.clip(text), awaits=found.id), StopKind.PARKED
                        )
                    before_wait(woken.set)
                    await wait_or_poll(woken)
                    found = await self._file_request(request)
        assert isinstance(found, Question)
        if found.answer is None:
            self._depend_on()
            raise GaveUp(found)
        return found.answer

    async def propose(self, reason: str, **changes: Unpack[Changes]) -> Proposal:
        """Suggest changes to this scope, as for `Client.amend`. Nothing changes unless an owner accepts."""
        state = self._state
        made = await self._file_request(
            Propose(state.intent, self._scope, reason, patch_of(changes), None, state.authority)
        )
        assert isinstance(made, Proposal)
        return made

    async def wait_for(
        self, job: str, look: Callable[[], Any], *, every: float = 10, patience: float = 600
    ) -> Any:
        """Call `look` every `every` seconds until the outside job named `job` ends, and return its result.

        While the job runs, `look` returns `Pending(progress)`. This raises `GaveUp` once the progress has not
        changed for `patience` seconds, or `look` has raised for as long. A stop ends the wait, but not the
        job. A task is parked between looks, as in `ask`.
        """
        Look(job, every, patience).check()
        state = self._state
        known = next(iter(await state.ask(ReadNotes(state.intent, Ledger.WAITS, job))), None)
        wait = known if isinstance(known, Wait) else None
        while wait is None or wait.state is not WaitState.DONE:
            if wait and wait.next_look:
                await self._sleep(
                    (timestamps.from_date(wait.next_look) - state.session.caller.clock.latest()) / 1000, wait
                )
            noted: Wait = await self._note(
                await _look(Look(job, every, patience), look, state.progress.secrets)
            )
            if (wait := noted).next_look is None and wait.state is not WaitState.DONE:
                self._depend_on()
                raise GaveUp(wait)
        return _values.restore(
            "what look gave", _values.Encoded.of_stored(wait.value), _values.return_type(look)
        )

    async def _file_request(self, request: Ask | Propose) -> Any:
        self._state.require()
        return (await self._state.ask_or_raise(request)).request

    async def _sleep(self, seconds: float, wait: Wait) -> None:
        state, stopped = self._state, asyncio.Event()
        until, park_at = time.monotonic() + seconds, time.monotonic() + _LINGER_SECONDS
        with yielding_slot(state) as before_wait:
            while (left := until - time.monotonic()) > 0:
                if time.monotonic() >= park_at and left > _LINGER_SECONDS and self._may_park:
                    why = limits.clip(f"the job {wait.id!r}, which is {wait.state}")
                    state.requeue(RunOutcome(Ending.WAITED, why, again_in=left), StopKind.PARKED)
                before_wait(stopped.set)
                await wait_or_poll(stopped, left)

    @property
    def _may_park(self) -> bool:
        """Not while that would cut short a step or an effect, or leave another wait with nobody to wake."""
        state = self._state
        alone = state.waits == 1 and len(state.activities) <= len(self._frames) and not state.effects
        return state.task is not None and alone


async def _look(blank: Look, look: Callable[[], Any], hide: set[str]) -> Look:
    try:
        # A look that hangs has seen nothing.
        async with asyncio.timeout(max(blank.every, _LOOK_SECONDS)):
            value = look() if is_async(look) else await in_thread(look)
            value = await value if inspect.isawaitable(value) else value
    except Revoked:
        raise
    except Exception as error:
        return replace(blank, failure=limits.clip(_values.redact(describe(error), hide)))
    if value is None:
        raise Invalid("look returned None; return Pending(progress) while the job runs, and then its result")
    if isinstance(value, Pending):
        return replace(blank, value=_values.plain("what look gave", value.handle))
    return replace(
        blank, done=True, value=_values.dump("what look gave", value, _values.return_type(look), hide).stored
    )
