"""The calls of a run that perform effects, now or as a clean-up."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from rescind import _values
from rescind._effects import target_state
from rescind._effects.dependencies import state_ref
from rescind._effects.effect import Call, Operation
from rescind._effects.invoke import invoke
from rescind._effects.target_state import Seen
from rescind._effects.tool_effect import WrongGuess
from rescind._run.operations import via_gateway
from rescind._run.operations.perform import perform
from rescind._run.properties import RunProperties, frames
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import call_keys
from rescind_fence.model.artifacts import VERSION, Artifact, Dependencies, StateRef
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.gateways import GatewayCall
from rescind_fence.model.intents import Level

R = TypeVar("R")


class SharedNames(tuple[str, ...]):
    """A tool's `replaces`. Each also names the other calls that gave it, and `after` answers for none."""

    # The keys of the named operations that its model has had to consider.
    faced: tuple[str, ...] = ()


class EffectCalls(RunProperties):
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
        """Perform an effect at most once for `key`, and return its result.

        `key` names the operation within the intent, as in `"pay-881"`. It may be left out if the effect
        derives one. Repeating a key that has committed returns the recorded result. This raises `Refused` if
        the gate says no, `NotCommitted` if the effect did not happen, and `Ambiguous` if it may have.

        `wait` is the most seconds to wait for an earlier attempt, an approval, or a predecessor: an operation
        of stopped work that this one might duplicate. `after` has the keys of committed predecessors that you
        have allowed for, and `replaces` names further predecessors. `idempotency_key` replaces the derived
        one, so that it can span intents. `state` is the target's state as you read it, and `candidate` is the
        artifact that the call commits; the gate refuses the call if either is out of date. `hold` asks for an
        approval, and holds back this scope, or the one named, until that is decided. `final` marks the
        intent's last effect.

        A stop or a cancellation before the effect is called withdraws the admission. After that, the effect
        runs until it ends or times out, and is recorded, whatever becomes of the caller.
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
            if state is target_state.AS_FOUND:
                raise Invalid(f"{effect.name!r} goes to a gateway, so its Tool cannot have a `state`")
        if key is None and effect._key:
            bound = call.bound
            key = effect._key(*bound.args, **bound.kwargs)
        after = _values.sequence("after", after)
        known = [earlier for earlier in run_state.progress.acknowledged if earlier not in after]
        order = GatewayCall(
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
        if isinstance(replaces, SharedNames):
            order = replace(order, shares_names=True, faced=replaces.faced)
        try:
            key, result = await (
                via_gateway.perform(run_state, effect, order, wait)
                if remote
                else self._local(call, order, wait)
            )
        except WrongGuess:
            raise
        except BaseException:
            # A later version may be allowed the effect, so a step that goes on without it is not reused.
            self._depend_on()
            raise
        if frames.get() or run_state.progress.open_steps:
            self._depend_on(Dependencies((VERSION,) if final else (), operations=(key,) if key else ()))
        run_state.progress.acknowledged.update(dict.fromkeys(after))
        return result  # type: ignore[no-any-return]

    async def register_cleanup(self, call: Call[Any]) -> None:
        """Have an effect performed once this work is over, however it ends, even if this process has died.

        Register it before the work that it cleans up after, since a stopped run can register nothing.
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
            order = GatewayCall(
                run_state.authority, self._scope, effect.name, effect.target, view, exact=note
            )
            await via_gateway.register_cleanup(run_state, order)
            return
        request = RegisterCleanup(run_state.authority, self._scope, effect._spec, call._for_cleanup())
        run_state.session.responder.offer_to_perform(effect)
        if refusal := await run_state.ask(request):
            run_state.refuse(refusal)

    async def _local(self, call: Call[Any], order: GatewayCall, wait: float) -> tuple[str | None, Any]:
        effect, session = call.effect, self._state.session
        if order.key is None:
            raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
        for name in effect._spec.names:
            session.principal.require_grant(name, effect.target)
        target_state.require_fitting(call, order.state)
        session.responder.offer_checks(effect, (order.authority.intent, order.key))
        stored, secrets = call.arguments.encoded.stored, call.arguments.secrets
        request = call._with_sentence(order.admit(order.key, effect._spec, stored, secrets=secrets))
        if not call._takes_recorded and call_keys.stem_of(order.key) and call.arguments.without_generated:
            # It could not run with another call's generated values, so it shares no request for approval.
            request = replace(request, without_generated=limits.digest(order.arguments))
        return order.key, await perform(
            self._state, call, call._with_approval_digest(request), wait, order.state
        )

    async def _ungated(self, call: Call[Any], key: str | None) -> Any:
        """Looking and drafting change nothing, so they are not recorded and may be cancelled."""
        run_state = self._state
        await (self._confirm() if call.effect._spec.authority is Level.PROPOSE else self._require_scope())
        operation = Operation(run_state.intent, key or "", 1, self.version, self.epoch, self._scope, "")
        return await invoke(call.effect._function, operation, call.bound)
