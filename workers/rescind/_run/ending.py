"""From how a run's body ended to what the control plane is told."""

import asyncio
import logging

import anyio

from rescind._effects.invoke import describe
from rescind._errors import Revoked
from rescind._run.state import RunState
from rescind._values import redact
from rescind_fence import limits
from rescind_fence.errors import RescindError
from rescind_fence.model.intents import ENDINGS, StopKind
from rescind_fence.model.runs import Channel, Ending, LastWord

log = logging.getLogger("rescind")

# A stopped run's caller has nothing to learn from the close, so an outage need not hold it for long.
_STOPPED_CLOSE_SECONDS = 1.0
_LOCAL = {StopKind.DRAINED: Ending.DRAINED, StopKind.LEASE_LOST: Ending.LEASE_LOST}


async def wind_down(run_state: RunState, error: BaseException | None) -> LastWord | None:
    """Once the body has ended. For a run that was stopped, runs its hooks and gives its last word."""
    if run_state.lease and run_state.lease.expired:
        run_state.stop(None, Channel.TIMER)
    if not run_state.token.revoked:
        # Whatever the body left running, nobody is waiting for.
        run_state.activities.stop(gently=False)
        return None
    if run_state.stop_hooks:
        await run_state.wait_for_work()
        if failure := await _run_hooks(run_state):
            return stopped(run_state, failure)
    # A cancellation, or one of our own errors, is how a stop reaches a body.
    own = (
        leaf for leaf in leaves(error) if isinstance(leaf, Exception) and not isinstance(leaf, RescindError)
    )
    return stopped(run_state, next(own, None))


def stopped(run_state: RunState, failure: BaseException | None = None) -> LastWord:
    """Never a success, even if the body returned: it may have done so because it was stopped."""
    kind = run_state.token.kind
    if kind in (StopKind.HANDED_OFF, StopKind.PARKED) and run_state.handoff:
        return run_state.handoff
    text = limits.clip(redact(describe(failure), run_state.progress.secrets)) if failure else ""
    # Work that is still wanted is not failed by the way in which it stopped.
    failed = failure and kind in (*ENDINGS, StopKind.SUPERSEDED)
    return LastWord(Ending.FAILED if failed else _LOCAL.get(kind or StopKind.CANCELLED, Ending.STOPPED), text)


def leaves(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error] if error else []


async def end_run(run_state: RunState, error: BaseException | None) -> None:
    """End a run that has no task, and raise `Revoked` if it was. `error` is how its body ended."""
    if run_state.session.inherited:
        return
    outcome = LastWord(Ending.FINISHED if error is None else Ending.STOPPED)
    if isinstance(error, Exception):
        outcome = LastWord(Ending.FAILED, limits.clip(redact(describe(error), run_state.progress.secrets)))
    try:
        outcome = await wind_down(run_state, error) or outcome
    finally:
        leaving = run_state.close(outcome)
    if error is not None and not isinstance(error, Exception):
        return
    await run_state.wait_for_work()
    patience = _STOPPED_CLOSE_SECONDS if run_state.token.revoked else run_state.session.caller.timeout
    await asyncio.wait([leaving], timeout=patience)
    if run_state.token.revoked:
        stop = run_state.token._error()
        raise stop from (None if isinstance(error, type(stop)) else error)


async def _run_hooks(run_state: RunState) -> BaseException | None:
    failure: BaseException | None = None
    with anyio.move_on_after(run_state.window.left, shield=True) as bound:
        # Given a moment, so that the history has it before whatever the hooks record.
        if acknowledged := run_state.acknowledge():
            await asyncio.wait([acknowledged], timeout=run_state.window.left / 20)
        while run_state.stop_hooks:
            try:
                await run_state.stop_hooks.pop()(run_state.token._error())
            except (Revoked, asyncio.CancelledError):
                # The cancellation may be that of something which the hook itself cancelled and awaited.
                if bound.cancel_called:
                    break
            except BaseException as error:
                log.warning("an on_stop function of a run of %r failed", run_state.intent, exc_info=True)
                failure = failure or error
    return TimeoutError("on_stop did not finish within the stop window") if bound.cancel_called else failure
