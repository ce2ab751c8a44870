"""The run as its body sees it."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import anyio

from rescind import _values
from rescind._effects import Call, Operation
from rescind._endings import end_run
from rescind._holder import Holder
from rescind._invoke import invoke
from rescind._perform import perform
from rescind._relatives import Relatives
from rescind._session import Session
from rescind._steps import Steps
from rescind._submissions import require_call
from rescind_fence import limits, scopes
from rescind_fence.budgets.model import Pot, pot_for
from rescind_fence.cleanups.model import RegisterCleanup
from rescind_fence.errors import Invalid
from rescind_fence.intents.model import Change, Complete, Intent, Level, StopKind
from rescind_fence.operations.model import Admit
from rescind_fence.runs.model import Channel, Ending, LastWord, Spend, TaskCall

R = TypeVar("R")


class Run(Steps, Relatives):
    """Authority to work on one version of an intent, within one scope."""

    def within(self, scope: str) -> "Run":
        """The same run, with its work placed in a scope beneath this one."""
        if not isinstance(scope, str):
            raise Invalid(f"a scope must be text, not {type(scope).__name__}")
        scopes.check(inner := scopes.join(self._scope, scope))
        return Run(self._holder, inner)

    async def check(self) -> None:
        """Ask the control plane whether this work is still wanted; raise `Revoked` or `Refused` if not."""
        await self._confirm()

    async def perform(
        self,
        call: Call[R],
        key: str | None = None,
        *,
        after: Sequence[str] = (),
        replaces: Sequence[str] = (),
        idempotency_key: str | None = None,
        wait: float = 30,
    ) -> R:
        """Perform an effect at most once for this key, and return its result.

        Waits up to `wait` seconds for an earlier attempt or a predecessor to be settled. `after`
        acknowledges predecessors that committed, and `replaces` names further ones.

        Cancellation before the effect is called withdraws the admission. After that, the effect runs
        on until it ends or times out, and is recorded, whatever becomes of the caller.
        """
        if not isinstance(call, Call):
            raise Invalid(
                f"perform takes a call of an effect, as in perform(charge(...)), not {type(call).__name__}"
            )
        limits.seconds("wait", wait)
        holder, effect = self._holder, call.effect
        if not effect._spec.authority.exceeds(Level.PROPOSE):
            return await self._ungated(call, key)  # type: ignore[no-any-return]
        if key is None and effect._key:
            key = effect._key(*call.bound.args, **call.bound.kwargs)
        if key is None:
            raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
        holder.session.principal.require_grant(effect.name, effect.target)
        holder.session.answerer.add(effect, for_cleanup=False)

        after = _values.sequence("after", after)
        known = [earlier for earlier in holder.acknowledged if earlier not in after]
        request = Admit(
            authority=holder.authority,
            scope=self._scope,
            key=key,
            effect=effect._spec,
            arguments=_values.plain("the arguments", call.bound.arguments),
            after=(*after, *known[::-1][: max(limits.NAMED_KEYS - len(after), 0)]),
            replaces=_values.sequence("replaces", replaces),
            idempotency_key=idempotency_key,
        )
        result: R = await perform(holder, call, request, wait)
        holder.acknowledged.update(dict.fromkeys(after))
        return result

    async def register_cleanup(self, call: Call[Any]) -> None:
        """Have an effect performed once this work is over, however it ends, even if this process has died.

        Register it before making the mess: a run that has been stopped can register nothing.
        """
        if not isinstance(call, Call) or not call.effect._spec.authority.exceeds(Level.PROPOSE):
            raise Invalid(
                "register_cleanup takes a call of an effect that passes the gate, as in unlock('db')"
            )
        holder, arguments = self._holder, _values.plain("the arguments", call.bound.arguments)
        holder.require()
        holder.session.principal.require_grant(call.effect.name, call.effect.target)
        holder.session.answerer.add(call.effect)
        request = RegisterCleanup(holder.authority, self._scope, call.effect._spec, arguments)
        if refusal := await holder.ask(request):
            holder.refuse(refusal)

    async def spend(self, amount: float, pot: Pot | str | None = None, *, incurred: bool = False) -> None:
        """Charge a pot: `execution` by default, or `exploration` for speculative work.

        Raises `Refused` if the pot cannot cover it. A cost that was `incurred` already is always recorded.
        """
        holder = self._holder
        holder.require_open()
        limits.between("the amount", amount, 0, limits.AMOUNT)
        chosen = (
            pot_for(holder.authority.mandate.speculative) if pot is None else _values.choice(Pot, "pot", pot)
        )
        # A stop must not keep money that has gone off the books.
        with anyio.CancelScope(shield=incurred):
            refusal = await holder.ask(Spend(holder.authority, self._scope, chosen, amount, incurred))
        if refusal:
            holder.refuse(refusal)

    async def handoff(self, call: TaskCall | None = None, *, delay: float = 0) -> NoReturn:
        """End this attempt, and queue the task again: as `call`, if given, for whichever worker has that.

        Raises `Revoked`. This run is fenced in the transaction that queues its successor.
        """
        holder = self._holder
        holder.require()
        if holder.task is None:
            raise Invalid("only a task can be handed off, and this run has none")
        limits.seconds("delay", delay, 0, limits.DELAY_SECONDS)
        word = LastWord(
            Ending.HANDED_OFF, again_in=delay, successor=None if call is None else require_call(call)
        )
        word.check()
        holder.handoff = word
        holder.stop(None, Channel.LOCAL, StopKind.HANDED_OFF)
        raise holder.token._error()

    async def complete(self, evidence: str) -> Intent:
        """Report, from a current root run, that the intent has been achieved. Every other run is stopped."""
        if not isinstance(evidence, str):
            raise Invalid(f"the evidence must be text, not {type(evidence).__name__}")
        holder = self._holder
        await self.check()
        completed = await holder.session.caller.call(
            Complete(Change(holder.intent, reason=evidence), self.id)
        )
        holder.completed = True
        return completed

    async def _ungated(self, call: Call[Any], key: str | None) -> Any:
        """Looking and drafting change nothing, so they are not recorded and may be cancelled."""
        holder = self._holder
        await (self._confirm() if call.effect._spec.authority is Level.PROPOSE else self._require_scope())
        operation = Operation(holder.intent, key or "", 1, self.version, self.epoch, self._scope, "")
        return await invoke(call.effect._function, operation, call.bound)


class RunContext:
    """Opens a run, cancels its body when the token fires, and then raises `Revoked`."""

    def __init__(self, session: Session, intent: str, version: int, scope: str) -> None:
        self._session, self._intent, self._version, self._scope = session, intent, version, scope

    async def __aenter__(self) -> Run:
        holder = self._holder = Holder(self._session, self._intent)
        await holder.open(holder.opening(self._version, self._scope))
        self._body = anyio.CancelScope()
        self._body.__enter__()
        holder.on_stop.add(self._body.cancel)
        return Run(holder, self._scope)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._body.__exit__(kind, error, traceback):
                error = None
        except BaseException as rest:
            # An exception group, less the cancellations that were this run's.
            error = rest
        await end_run(self._holder, error)
