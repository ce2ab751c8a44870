"""The part of a run that waits for a person or an outside job. A task does so without a worker."""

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
from rescind_fence.model.inbox import Ask, Proposal, Propose, Question, RequestState
from rescind_fence.model.intents import StopKind
from rescind_fence.model.notes import Ledger, Look, ReadNotes, Wait, WaitState
from rescind_fence.model.operations import Pending
from rescind_fence.model.runs import Ending, LastWord

# A shorter wait is not worth a new attempt, and questions asked side by side all get asked.
_LINGER_SECONDS = 1.0
_LOOK_SECONDS = 30


class WaitingCalls(RunProperties):
    async def ask(
        self, text: str, *, options: Sequence[str] = (), timeout: float = 86400, key: str = ""
    ) -> str:
        """Put a question to a person, and return the answer. Raises `GaveUp` if none comes in `timeout`.

        A task is parked meanwhile, and then starts again: this raises `Revoked`, and the next attempt's
        same question gets the answer. `key` tells apart two questions that have the same words.
        """
        run_state, session = self._state, self._state.session
        limits.seconds("timeout", timeout, 0, limits.DELAY_SECONDS)
        request = Ask(
            run_state.authority, self._scope, text, _values.sequence("options", options), timeout, key
        )
        found, park_at = await self._file_request(request), time.monotonic() + _LINGER_SECONDS
        async with session.wakeups.subscribe(
            subjects.request_news(session.principal.tenant, run_state.intent, found.id)
        ) as woken:
            with yielding_slot(run_state) as before_wait:
                while found.state is RequestState.OPEN:
                    if time.monotonic() >= park_at and self._may_park:
                        run_state.requeue(
                            LastWord(Ending.WAITED, limits.clip(text), awaits=found.id), StopKind.PARKED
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
        """Suggest an amendment, in this scope. Nothing changes unless an owner accepts it."""
        run_state = self._state
        made = await self._file_request(
            Propose(run_state.intent, self._scope, reason, patch_of(changes), None, run_state.authority)
        )
        assert isinstance(made, Proposal)
        return made

    async def wait_for(
        self, job: str, look: Callable[[], Any], *, every: float = 10, patience: float = 600
    ) -> Any:
        """Call `look` every so often until an outside job ends, and return what it then gives.

        While the job runs, `look` returns `Pending(progress)`. Raises `GaveUp` once that has not changed
        for `patience` seconds, or `look` has raised for as long. A task is parked between looks.
        """
        Look(job, every, patience).check()
        run_state = self._state
        known = next(iter(await run_state.ask(ReadNotes(run_state.intent, Ledger.WAITS, job))), None)
        wait = known if isinstance(known, Wait) else None
        while wait is None or wait.state is not WaitState.DONE:
            if wait and wait.next_look:
                await self._sleep(
                    (timestamps.from_date(wait.next_look) - run_state.session.caller.clock.latest()) / 1000,
                    wait,
                )
            noted: Wait = await self._note(
                await _look(Look(job, every, patience), look, run_state.progress.secrets)
            )
            if (wait := noted).next_look is None and wait.state is not WaitState.DONE:
                self._depend_on()
                raise GaveUp(wait)
        return _values.restore("what look gave", _values.Encoded.of_stored(wait.value), _returns(look))

    async def _file_request(self, request: Ask | Propose) -> Any:
        run_state = self._state
        run_state.require()
        raised = await run_state.ask(request)
        if raised.refusal:
            run_state.refuse(raised.refusal)
        return raised.request

    async def _sleep(self, seconds: float, wait: Wait) -> None:
        run_state, stopped = self._state, asyncio.Event()
        until, park_at = time.monotonic() + seconds, time.monotonic() + _LINGER_SECONDS
        with yielding_slot(run_state) as before_wait:
            while (left := until - time.monotonic()) > 0:
                if time.monotonic() >= park_at and left > _LINGER_SECONDS and self._may_park:
                    why = limits.clip(f"the job {wait.id!r}, which is {wait.state}")
                    run_state.requeue(LastWord(Ending.WAITED, why, again_in=left), StopKind.PARKED)
                before_wait(stopped.set)
                await wait_or_poll(stopped, left)

    @property
    def _may_park(self) -> bool:
        """Not while that would cut short a step or an effect, or leave another wait with nobody to wake."""
        run_state = self._state
        alone = (
            run_state.yielding_slot == 1
            and len(run_state.activities) <= len(self._frames)
            and not run_state.effects
        )
        return run_state.task is not None and alone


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
    return replace(blank, done=True, value=_values.dump("what look gave", value, _returns(look), hide).stored)


def _returns(look: Callable[[], Any]) -> Any:
    return _values.annotations_of(look).get("return", Any)
