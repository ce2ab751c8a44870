"""`Run`, which is put together from one class for each subject, and the context manager that opens it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import Generic, NoReturn, TypeVar

import anyio

from rescind import _values
from rescind._connection.session import Session
from rescind._run import changes
from rescind._run.artifacts import ArtifactCalls
from rescind._run.children import ChildCalls
from rescind._run.effects import EffectCalls
from rescind._run.ending import end_run
from rescind._run.state import RunState
from rescind._run.steps import StepCalls
from rescind._run.submissions import require_call
from rescind._run.waiting import WaitingCalls
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.budgets import Pot, pot_for
from rescind_fence.model.endings import End
from rescind_fence.model.intents import Blocker, Change, Intent, Remainder, StopKind
from rescind_fence.model.runs import Channel, Ending, RunOutcome, Spend, TaskCall


class Run(EffectCalls, StepCalls, ChildCalls, ArtifactCalls, WaitingCalls):
    """The authority to work on one version of an intent, within one scope. `Client.run` opens one.

    A cancel, a pause, a new version or a lost lease stops the run. Its token then fires, its body is
    cancelled, and its `async with` raises `Revoked`, as does any method that would start new work. If only a
    scope beneath the run's is stopped, work in that scope raises `Refused`, and the run goes on.

    `help(Run)` and its page of the reference have every method and property. The main ones, by subject:

    - What it knows (`_run/properties.py`): `id`, `intent`, `version`, `epoch`, `scope`, `token`,
      `revoked_scopes`, `task`
    - Its course (`_run/run.py`): `within`, `take_up`, `check`, `spend`, `handoff`, `complete`, `end`, `block`
    - Effects (`_run/effects.py`): `perform`, `register_cleanup`
    - Durable work (`_run/steps.py`): `step`, `checkpoint`, `restore`, `kept`, `on_stop`, `execute`
    - Other tasks (`_run/children.py`): `spawn`, `adopt`, `children`, `result`, `send`, `receive`
    - Artifacts and notes (`_run/artifacts.py`): `keep`, `verify`, `artifact`, `cache_key`, `observe`, `plan`,
      `mark`, `decide`, `constrain`, `lift`
    - Waiting (`_run/waiting.py`): `ask`, `propose`, `wait_for`
    """

    def within(self, scope: str) -> "Run":
        """Return the same run, with its work placed in a scope beneath this one that can be stopped alone."""
        if not isinstance(scope, str):
            raise Invalid(f"a scope must be text, not {type(scope).__name__}")
        scopes.check(inner := scopes.join(self._scope, scope))
        return Run(self._state, inner)

    def take_up(self, version: int) -> AbstractAsyncContextManager["Run", None]:
        """Open a new run in the same scope, under a newer `version` that you have read.

        The history records that it continues this one, which may have ended. A task cannot do this, since it
        is started again instead.
        """
        state, continues = self._state, self._successor(version)
        return RunContext(partial(open_run, state.session, state.intent, version, self._scope, continues))

    async def check(self) -> None:
        """Ask the control plane if this work is still wanted, and raise `Revoked` or `Refused` if not."""
        await self._confirm()

    async def spend(self, amount: float, pot: Pot | str | None = None, *, incurred: bool = False) -> None:
        """Charge `amount` to a pot of the budget: by default `execution`, or `exploration` if speculative.

        This raises `Refused` if the pot cannot cover it. A cost that was `incurred` already is recorded even
        if it overdraws the pot or the run has been stopped.
        """
        state = self._state
        state.require_open()
        limits.between("the amount", amount, 0, limits.AMOUNT)
        chosen = (
            pot_for(state.authority.mandate.speculative) if pot is None else _values.choice(Pot, "pot", pot)
        )
        incurred = incurred or state.authority.mandate.observed
        # Money that has been spent must be recorded, even after a stop.
        with anyio.CancelScope(shield=incurred):
            refusal = await state.ask(Spend(state.authority, self._scope, chosen, amount, incurred))
        if refusal:
            state.refuse(refusal)

    async def handoff(self, call: TaskCall | None = None, *, delay: float = 0) -> NoReturn:
        """End this attempt by raising `Revoked`, and queue the task again after `delay` seconds.

        With `call`, the task goes on as that call, on whichever worker has its function. The successor cannot
        start until this run is fenced.
        """
        state = self._state
        state.require()
        if state.task is None:
            raise Invalid("only a task can be handed off, and this run has none")
        limits.seconds("delay", delay, 0, limits.DELAY_SECONDS)
        outcome = RunOutcome(
            Ending.HANDED_OFF, again_in=delay, successor=None if call is None else require_call(call)
        )
        outcome.check()
        state.requeue(outcome, StopKind.HANDED_OFF)

    async def complete(self, reason: str, *, needs: str | None = None, owner: str | None = None) -> Intent:
        """Report that the intent has been achieved, which stops every other run.

        Only a root run may: one in the empty scope that is not a child task. Each check in the intent's
        `done_when` must have passed, and `reason` says how you know. With `needs` and `owner`, it is done
        except for that step, which is left to that owner. If the policy has an owner confirm endings, this
        files a proposal and leaves the intent unchanged.
        """
        return await self._end(reason, *changes.completion(needs, owner))

    async def end(self, how: StopKind | str, reason: str, *, tried: Sequence[str] = ()) -> Intent:
        """As `complete`, with a `how` of `already_satisfied` or `unachievable`. `tried` lists what failed."""
        return await self._end(reason, *changes.ending(how, tried))

    async def block(
        self, blocker: Blocker | str, reason: str, *, needs: str, tried: Sequence[str] = ()
    ) -> NoReturn:
        """From a root run, pause the intent until an owner resumes or amends it, and raise `Revoked`.

        `blocker` is the kind of obstacle, `needs` says what would remove it, and `tried` lists what has
        failed.
        """
        blocked = await self._end(reason, *changes.block(blocker, needs, tried))
        assert blocked.last_revocation is not None
        self._state.hear(blocked.last_revocation, Channel.GATE)
        raise self.token._error()

    async def _end(self, reason: str, kind: StopKind, remainder: Remainder | None) -> Intent:
        if not isinstance(reason, str):
            raise Invalid(f"the reason must be text, not {type(reason).__name__}")
        state = self._state
        await self.check()
        self._depend_on()
        ended = await state.session.caller.call(
            End(Change(state.intent, reason=reason), kind, remainder, state.authority)
        )
        state.completed |= ended.last_revocation is not None and ended.last_revocation.run == state.name.run
        return ended


R = TypeVar("R", bound=Run)


async def open_run(
    session: Session, intent: str, version: int, scope: str, continues: str | None = None
) -> Run:
    state = RunState(session, intent)
    await state.open(state.opening(version, scope, continues))
    return Run(state, scope)


class RunContext(Generic[R]):
    """Opens a run, cancels its body when the token fires, and then raises `Revoked`."""

    def __init__(self, open: Callable[[], Awaitable[R]]) -> None:
        self._open = open

    async def __aenter__(self) -> R:
        run = await self._open()
        state = self._state = run._state
        self._body = anyio.CancelScope()
        self._body.__enter__()
        state.on_stop.add(self._body.cancel)
        return run

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._body.__exit__(kind, error, traceback):
                error = None
        except BaseException as rest:
            # An exception group, less the cancellations that were this run's.
            error = rest
        await end_run(self._state, error)
