"""The run as its body sees it."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import anyio

from rescind import _values
from rescind._connection.session import Session
from rescind._effects import target_state
from rescind._effects.dependencies import state_ref
from rescind._effects.effect import Call, Operation
from rescind._effects.invoke import invoke
from rescind._effects.target_state import Seen
from rescind._run import changes
from rescind._run.artifacts import ArtifactCalls
from rescind._run.children import ChildCalls
from rescind._run.ending import end_run
from rescind._run.operations import via_gateway
from rescind._run.operations.perform import perform
from rescind._run.state import RunState
from rescind._run.steps import StepCalls
from rescind._run.submissions import require_call
from rescind._run.waiting import WaitingCalls
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import VERSION, Artifact, Dependencies, StateRef
from rescind_fence.model.budgets import Pot, pot_for
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.endings import End
from rescind_fence.model.gateways import Order
from rescind_fence.model.intents import Blocker, Change, Intent, Level, Remainder, StopKind
from rescind_fence.model.runs import Channel, Ending, LastWord, Spend, TaskCall

R = TypeVar("R")


class Run(StepCalls, ChildCalls, ArtifactCalls, WaitingCalls):
    """Authority to work on one version of an intent, within one scope."""

    def within(self, scope: str) -> "Run":
        """The same run, with its work placed in a scope beneath this one."""
        if not isinstance(scope, str):
            raise Invalid(f"a scope must be text, not {type(scope).__name__}")
        scopes.check(inner := scopes.join(self._scope, scope))
        return Run(self._state, inner)

    def take_up(self, version: int) -> AbstractAsyncContextManager["Run", None]:
        """Carry on under a newer version that you have read, as a new run. This one may have ended."""
        return RunContext(
            self._state.session, self._state.intent, version, self._scope, self._successor(version)
        )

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
        state: Seen | None = None,
        candidate: Artifact | None = None,
        hold: str | bool = False,
        final: bool = False,
        wait: float = 30,
    ) -> R:
        """Perform an effect at most once for this key, and return its result.

        Waits up to `wait` seconds for an earlier attempt, a predecessor or an approval. `after`
        acknowledges predecessors that committed, and `replaces` names further ones. `state` is what the
        call was reasoned on, and `candidate` the artifact that it commits. `hold` asks for an approval,
        and holds this scope, or the one named, until that is decided.

        Cancellation before the effect is called withdraws the admission. After that, the effect runs
        on until it ends or times out, and is recorded, whatever becomes of the caller.
        """
        if not isinstance(call, Call):
            raise Invalid(
                f"perform takes a call of an effect, as in perform(charge(...)), not {type(call).__name__}"
            )
        limits.seconds("wait", wait)
        run_state, effect = self._state, call.effect
        if not isinstance(candidate, Artifact | None):
            raise Invalid(f"a candidate is an Artifact that `run.keep` gave, not {type(candidate).__name__}")
        gated, principal = effect._spec.authority.exceeds(Level.PROPOSE), run_state.session.principal
        remote = principal.uses_gateway(effect.name, effect.target)
        # What only looks needs no grant, so it goes to a gateway just if a grant names it.
        if not gated and not (remote and any(grant.effect == effect.name for grant in principal.grants)):
            if state is not None or candidate or hold is not False or final:
                raise Invalid(
                    f"{effect.name!r} does not pass the gate, so it takes no state, candidate, hold or final"
                )
            return await self._ungated(call, key)  # type: ignore[no-any-return]
        arguments = call.arguments
        if remote:
            arguments.require_complete(f"the arguments of {effect.name!r}, which go to a gateway,")
        if key is None and effect._key:
            bound = call.bound
            key = effect._key(*bound.args, **bound.kwargs)
        after = _values.sequence("after", after)
        known = [earlier for earlier in run_state.progress.acknowledged if earlier not in after]
        order = Order(
            authority=run_state.authority,
            scope=self._scope,
            effect=effect.name,
            target=effect.target,
            arguments=arguments.encoded.view,
            key=key,
            after=(*after, *known[::-1][: max(limits.NAMED_KEYS - len(after), 0)]),
            replaces=_values.sequence("replaces", replaces),
            idempotency_key=idempotency_key,
            state=state if isinstance(state, StateRef | None) else state_ref("any", state).reference,
            candidate=candidate.id if candidate else None,
            hold=self._scope if hold is True else None if hold is False else hold,
            final=final,
            exact=arguments.encoded.note,
        )
        try:
            key, result = await (
                via_gateway.perform(run_state, effect, order, wait)
                if remote
                else self._local(call, order, wait)
            )
        except BaseException:
            # A refusal is this version's, so a step that makes do without the effect must be run again.
            self._depend_on()
            raise
        self._depend_on(Dependencies((VERSION,) if final else (), operations=(key,) if key else ()))
        run_state.progress.acknowledged.update(dict.fromkeys(after))
        return result  # type: ignore[no-any-return]

    async def register_cleanup(self, call: Call[Any]) -> None:
        """Have an effect performed once this work is over, however it ends, even if this process has died.

        Register it before making the mess: a run that has been stopped can register nothing.
        """
        if not isinstance(call, Call) or not call.effect._spec.authority.exceeds(Level.PROPOSE):
            raise Invalid(
                "register_cleanup takes a call of an effect that passes the gate, as in unlock('db')"
            )
        target_state.require_unbound(call)
        run_state, effect, arguments = self._state, call.effect, call.arguments
        run_state.require()
        run_state.session.principal.require_use(call.effect.name, call.effect.target)
        # What it cleans up will be gone by the next version.
        self._depend_on()
        if run_state.session.principal.uses_gateway(call.effect.name, call.effect.target):
            arguments.require_complete(f"the arguments of {effect.name!r}, which go to a gateway,")
            view, note = arguments.encoded.view, arguments.encoded.note
            order = Order(run_state.authority, self._scope, effect.name, effect.target, view, exact=note)
            await via_gateway.register_cleanup(run_state, order)
            return
        request = RegisterCleanup(run_state.authority, self._scope, effect._spec, call.cleanup_arguments())
        run_state.session.responder.offer_to_perform(effect)
        if refusal := await run_state.ask(request):
            run_state.refuse(refusal)

    async def spend(self, amount: float, pot: Pot | str | None = None, *, incurred: bool = False) -> None:
        """Charge a pot: `execution` by default, or `exploration` for speculative work.

        Raises `Refused` if the pot cannot cover it. A cost that was `incurred` already is always recorded.
        """
        run_state = self._state
        run_state.require_open()
        limits.between("the amount", amount, 0, limits.AMOUNT)
        chosen = (
            pot_for(run_state.authority.mandate.speculative)
            if pot is None
            else _values.choice(Pot, "pot", pot)
        )
        # A stop must not keep money that has gone off the books.
        with anyio.CancelScope(shield=incurred):
            refusal = await run_state.ask(Spend(run_state.authority, self._scope, chosen, amount, incurred))
        if refusal:
            run_state.refuse(refusal)

    async def handoff(self, call: TaskCall | None = None, *, delay: float = 0) -> NoReturn:
        """End this attempt, and queue the task again: as `call`, if given, for whichever worker has that.

        Raises `Revoked`. This run is fenced in the transaction that queues its successor.
        """
        run_state = self._state
        run_state.require()
        if run_state.task is None:
            raise Invalid("only a task can be handed off, and this run has none")
        limits.seconds("delay", delay, 0, limits.DELAY_SECONDS)
        outcome = LastWord(
            Ending.HANDED_OFF, again_in=delay, successor=None if call is None else require_call(call)
        )
        outcome.check()
        run_state.requeue(outcome, StopKind.HANDED_OFF)

    async def complete(self, reason: str, *, needs: str | None = None, owner: str | None = None) -> Intent:
        """Report, from a current root run, that the intent has been achieved. Every other run is stopped.

        `reason` says how you know. With `needs` and `owner`, it is done but for that step, which is someone
        else's. Where policy has an owner confirm endings, this files a proposal, and the intent is unchanged.
        """
        return await self._end(reason, *changes.completion(needs, owner))

    async def end(self, how: StopKind | str, reason: str, *, tried: Sequence[str] = ()) -> Intent:
        """As `complete`, for work that is `already_satisfied` or `unachievable`."""
        return await self._end(reason, *changes.ending(how, tried))

    async def block(
        self, blocker: Blocker | str, reason: str, *, needs: str, tried: Sequence[str] = ()
    ) -> NoReturn:
        """From a root run: halt the intent until an owner resumes or amends it. Raises `Revoked`."""
        blocked = await self._end(reason, *changes.block(blocker, needs, tried))
        assert blocked.last_revocation is not None
        self._state.hear(blocked.last_revocation, Channel.GATE)
        raise self.token._error()

    async def _end(self, reason: str, kind: StopKind, remainder: Remainder | None) -> Intent:
        if not isinstance(reason, str):
            raise Invalid(f"the reason must be text, not {type(reason).__name__}")
        run_state = self._state
        await self.check()
        self._depend_on()
        ended = await run_state.session.caller.call(
            End(Change(run_state.intent, reason=reason), kind, remainder, run_state.authority)
        )
        run_state.completed |= ended.last_revocation is not None and ended.last_revocation.run == self.id
        return ended

    async def _local(self, call: Call[Any], order: Order, wait: float) -> tuple[str | None, Any]:
        effect, session = call.effect, self._state.session
        if order.key is None:
            raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
        session.principal.require_grant(effect.name, effect.target)
        target_state.require_fitting(call, order.state)
        session.responder.offer_checks(effect, (order.authority.intent, order.key))
        stored, secrets = call.arguments.encoded.stored, call.arguments.secrets
        request = order.admit(order.key, effect._spec, stored, secrets=secrets)
        return order.key, await perform(
            self._state, call, call.with_approval_digest(request), wait, order.state
        )

    async def _ungated(self, call: Call[Any], key: str | None) -> Any:
        """Looking and drafting change nothing, so they are not recorded and may be cancelled."""
        run_state = self._state
        await (self._confirm() if call.effect._spec.authority is Level.PROPOSE else self._require_scope())
        operation = Operation(run_state.intent, key or "", 1, self.version, self.epoch, self._scope, "")
        return await invoke(call.effect._function, operation, call.bound)


class RunContext:
    """Opens a run, cancels its body when the token fires, and then raises `Revoked`."""

    def __init__(
        self, session: Session, intent: str, version: int, scope: str, continues: str | None = None
    ) -> None:
        self._session, self._intent, self._version, self._scope = session, intent, version, scope
        self._continues = continues

    async def __aenter__(self) -> Run:
        run_state = self._state = RunState(self._session, self._intent)
        await run_state.open(run_state.opening(self._version, self._scope, self._continues))
        self._body = anyio.CancelScope()
        self._body.__enter__()
        run_state.on_stop.add(self._body.cancel)
        return Run(run_state, self._scope)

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
