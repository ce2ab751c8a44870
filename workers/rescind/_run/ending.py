"""Ending a run: calling its `on_stop` functions, and working out the outcome to report."""

import asyncio
import logging

import anyio

from rescind._effects.invoke import describe
from rescind._errors import Revoked
from rescind._run.state import RunState
from rescind._shared.background import until_done
from rescind._values import redact
from rescind_fence import limits
from rescind_fence.errors import RescindError
from rescind_fence.model.intents import ENDINGS, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome

log = logging.getLogger("rescind")

# A stopped run's caller has nothing to learn from the close, so an outage need not hold it for long.
_STOPPED_CLOSE_SECONDS = 1.0
_LOCAL = {StopKind.DRAINED: Ending.DRAINED, StopKind.LEASE_LOST: Ending.LEASE_LOST}


async def wind_down(state: RunState, error: BaseException | None) -> RunOutcome | None:
    """Call once the body has ended. If the run was stopped, this runs its hooks and returns its outcome."""
    if state.lease and state.lease.expired:
        state.stop(None, Channel.TIMER)
    if not state.token.revoked:
        # Whatever the body left running, nobody is waiting for.
        state.activities.stop(gently=False)
        return None
    if state.stop_hooks:
        await state.wait_for_work()
        if failure := await _run_hooks(state):
            return stopped(state, failure)
    # A cancellation, or one of our own errors, is how a stop reaches a body.
    own = (
        leaf for leaf in leaves(error) if isinstance(leaf, Exception) and not isinstance(leaf, RescindError)
    )
    return stopped(state, next(own, None))


def stopped(state: RunState, failure: BaseException | None = None) -> RunOutcome:
    """Never a success, even if the body returned: it may have done so because it was stopped."""
    kind = state.token.kind
    if kind in (StopKind.HANDED_OFF, StopKind.PARKED) and state.handoff:
        return state.handoff
    text = limits.clip(redact(describe(failure), state.progress.secrets)) if failure else ""
    # Work that is still wanted is not failed by the way in which it stopped.
    failed = failure and kind in (*ENDINGS, StopKind.SUPERSEDED)
    return RunOutcome(
        Ending.FAILED if failed else _LOCAL.get(kind or StopKind.CANCELLED, Ending.STOPPED), text
    )


def leaves(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error] if error else []


async def end_run(state: RunState, error: BaseException | None) -> None:
    """End a run that has no task, and raise `Revoked` if it was. `error` is how its body ended."""
    if state.session.inherited:
        return
    owed = state.briefing is not None and state.briefing.still_owed
    outcome = RunOutcome(Ending.FINISHED, owes_briefing=owed) if error is None else RunOutcome(Ending.STOPPED)
    if isinstance(error, Exception):
        outcome = RunOutcome(Ending.FAILED, limits.clip(redact(describe(error), state.progress.secrets)))
    try:
        outcome = await wind_down(state, error) or outcome
    finally:
        leaving = state.close(outcome)
    if error is not None and not isinstance(error, Exception):
        return
    await state.wait_for_work()
    if state.token.revoked:
        # In a mass stop, let every other body stop before this one sets up its wait.
        await asyncio.sleep(0)
    await until_done(leaving, _STOPPED_CLOSE_SECONDS if state.token.revoked else state.session.caller.timeout)
    if state.token.revoked:
        stop = state.token._error()
        raise stop from (None if isinstance(error, type(stop)) else error)


async def _run_hooks(state: RunState) -> BaseException | None:
    failure: BaseException | None = None
    with anyio.move_on_after(state.window.left, shield=True) as bound:
        # Given a moment, so that the history has it before whatever the hooks record.
        if acknowledged := state.acknowledge():
            await asyncio.wait([acknowledged], timeout=state.window.left / 20)
        while state.stop_hooks:
            try:
                await state.stop_hooks.pop()(state.token._error())
            except (Revoked, asyncio.CancelledError):
                # The cancellation may be that of something which the hook itself cancelled and awaited.
                if bound.cancel_called:
                    break
            except BaseException as error:
                log.warning("an on_stop function of a run of %r failed", state.intent, exc_info=True)
                failure = failure or error
    return TimeoutError("on_stop did not finish within the stop window") if bound.cancel_called else failure
