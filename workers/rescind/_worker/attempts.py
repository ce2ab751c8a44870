"""Calling a task's function under its run, and turning how it ended into the outcome to report."""

import asyncio
import logging
import os
import random
import sys
import traceback
from functools import partial
from typing import Any, NoReturn

import anyio
from anyio.from_thread import BlockingPortal

from rescind import _values, blocking
from rescind._effects.invoke import call_uninterrupted, describe, is_async
from rescind._errors import Refused
from rescind._run.ending import leaves, wind_down
from rescind._run.run import Run
from rescind._run.state import RunState
from rescind._worker.task_functions import TaskFunction, told_to_wait
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.runs import Ending, RunOutcome

log = logging.getLogger("rescind.worker")


async def attempt(state: RunState, function: TaskFunction[...], failures: int) -> RunOutcome:
    if is_async(function._function):
        return await _attempt(state, function, failures, None)
    # Open until the stop hooks have run, since they too may use the blocking run.
    async with BlockingPortal() as portal:
        outcome = await _attempt(state, function, failures, portal)
    return outcome  # noqa: RET504 (to a type checker, the portal might swallow an exception)


async def _attempt(
    state: RunState, function: TaskFunction[...], failures: int, portal: BlockingPortal | None
) -> RunOutcome:
    assert state.task is not None
    run, value, error = Run(state, state.authority.scope), None, None
    try:
        state.require()
        bound = function._parameters.load(_values.Encoded.read(state.task.arguments, state.task.exact))
        call = partial(
            function._function, blocking.Run(portal, run) if portal else run, *bound.args, **bound.kwargs
        )
        with anyio.CancelScope() as body:
            if portal is None:
                state.on_stop.add(body.cancel)
            try:
                value = await call_uninterrupted(call, function._function)
            finally:
                if state.session.inherited:
                    _end_forked_child(sys.exception())
    except BaseException as raised:
        # Whatever a task raises, `SystemExit` and a stray cancellation included, ends that task alone.
        error = raised
    if state.token.revoked:
        # In a mass stop, let every other body stop before this one runs its hooks and reports.
        await asyncio.sleep(0)
    if outcome := await wind_down(state, error):
        return outcome
    secrets = state.progress.secrets
    if error is None:
        return _finished(value, secrets)
    text = limits.clip(_values.redact(describe(leaves(error)[0]), secrets))
    if all(map(told_to_wait, leaves(error))):
        for leaf in leaves(error):
            if isinstance(leaf, Refused) and (awaits := leaf.decision.awaits):
                return RunOutcome(Ending.WAITED, limits.clip(str(leaf)), awaits=awaits)
        return RunOutcome(Ending.WAITED, text, again_in=max(function._backoff, 1) * random.uniform(1, 2))
    if secrets:
        trace = _values.redact("".join(traceback.format_exception(error)), secrets)
        log.warning("task %r of intent %r failed\n%s", state.task.id, state.intent, trace)
    else:
        log.warning("task %r of intent %r failed", state.task.id, state.intent, exc_info=error)
    return RunOutcome(Ending.FAILED, text, again_in=function._again_in(error, failures))


def _end_forked_child(error: BaseException | None) -> NoReturn:
    """The task forked, and the child has left its function. It must not carry on as a second worker."""
    status = 0 if error is None else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif error:
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _finished(value: Any, secrets: set[str]) -> RunOutcome:
    """A result that cannot be kept must not make finished work run again."""
    try:
        outcome = RunOutcome(Ending.FINISHED, result=_values.dump("the result", value, hide=secrets).stored)
        outcome.check()
    except Invalid as error:
        return RunOutcome(Ending.FINISHED, limits.clip(str(error)))
    return outcome
