"""From how a run's body ended to what the control plane is told."""

import asyncio
import logging

import anyio

from rescind._effects.invoke import describe
from rescind._errors import Revoked
from rescind._run.state import Holder
from rescind._values import redact
from rescind_fence import limits
from rescind_fence.errors import RescindError
from rescind_fence.model.intents import ENDINGS, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome

log = logging.getLogger("rescind")

# A stopped run's caller has nothing to learn from the close, so an outage need not hold it for long.
_STOPPED_CLOSE_SECONDS = 1.0
_LOCAL = {StopKind.DRAINED: Ending.DRAINED, StopKind.LEASE_LOST: Ending.LEASE_LOST}


async def wind_down(holder: Holder, error: BaseException | None) -> RunOutcome | None:
    """Once the body has ended. For a run that was stopped, runs its hooks and gives its last word."""
    if holder.lease and holder.lease.expired:
        holder.stop(None, Channel.TIMER)
    if not holder.token.revoked:
        # Whatever the body left running, nobody is waiting for.
        holder.underway.stop(gently=False)
        return None
    if holder.stop_hooks:
        await holder.quiet()
        if failure := await _run_hooks(holder):
            return stopped(holder, failure)
    # A cancellation, or one of our own errors, is how a stop reaches a body.
    own = (
        leaf for leaf in leaves(error) if isinstance(leaf, Exception) and not isinstance(leaf, RescindError)
    )
    return stopped(holder, next(own, None))


def stopped(holder: Holder, failure: BaseException | None = None) -> RunOutcome:
    """Never a success, even if the body returned: it may have done so because it was stopped."""
    kind = holder.token.kind
    if kind in (StopKind.HANDED_OFF, StopKind.PARKED) and holder.handoff:
        return holder.handoff
    text = limits.clip(redact(describe(failure), holder.memory.secrets)) if failure else ""
    # Work that is still wanted is not failed by the way in which it stopped.
    failed = failure and kind in (*ENDINGS, StopKind.SUPERSEDED)
    return RunOutcome(
        Ending.FAILED if failed else _LOCAL.get(kind or StopKind.CANCELLED, Ending.STOPPED), text
    )


def leaves(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error] if error else []


async def end_run(holder: Holder, error: BaseException | None) -> None:
    """End a run that has no task, and raise `Revoked` if it was. `error` is how its body ended."""
    if holder.session.inherited:
        return
    word = RunOutcome(Ending.FINISHED if error is None else Ending.STOPPED)
    if isinstance(error, Exception):
        word = RunOutcome(Ending.FAILED, limits.clip(redact(describe(error), holder.memory.secrets)))
    try:
        word = await wind_down(holder, error) or word
    finally:
        leaving = holder.close(word)
    if error is not None and not isinstance(error, Exception):
        return
    await holder.quiet()
    patience = _STOPPED_CLOSE_SECONDS if holder.token.revoked else holder.session.caller.timeout
    await asyncio.wait([leaving], timeout=patience)
    if holder.token.revoked:
        stop = holder.token._error()
        raise stop from (None if isinstance(error, type(stop)) else error)


async def _run_hooks(holder: Holder) -> BaseException | None:
    failure: BaseException | None = None
    with anyio.move_on_after(holder.window.left, shield=True) as bound:
        # Given a moment, so that the history has it before whatever the hooks record.
        if acknowledged := holder.acknowledge():
            await asyncio.wait([acknowledged], timeout=holder.window.left / 20)
        while holder.stop_hooks:
            try:
                await holder.stop_hooks.pop()(holder.token._error())
            except (Revoked, asyncio.CancelledError):
                # The cancellation may be that of something which the hook itself cancelled and awaited.
                if bound.cancel_called:
                    break
            except BaseException as error:
                log.warning("an on_stop function of a run of %r failed", holder.intent, exc_info=True)
                failure = failure or error
    return TimeoutError("on_stop did not finish within the stop window") if bound.cancel_called else failure
