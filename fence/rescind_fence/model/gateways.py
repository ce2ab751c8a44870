"""How a worker with no credentials has a gateway perform an effect, by way of the control plane."""

from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.findings import WireFinding
from rescind_fence.model.operations import Admit, EffectSpec
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import WORKERS, Request
from rescind_fence.wire import Problem


class GatewayCall(Struct, frozen=True):
    """All that a worker may say. The gateway itself declares the effect and reads the target's state."""

    authority: Authority
    scope: str
    effect: str
    target: str
    arguments: dict[str, Any]
    key: str | None = None
    after: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    idempotency_key: str | None = None
    state: StateRef | str | None = None
    candidate: str | None = None
    hold: str | None = None
    final: bool = False
    # What JSON cannot say of the arguments.
    exact: Any = None
    shares_names: bool = False
    faced: tuple[str, ...] = ()

    def admit(
        self,
        key: str,
        effect: EffectSpec,
        arguments: dict[str, Any],
        holder: str | None = None,
        secrets: str = "",
    ) -> Admit:
        call = Admit(self.authority, self.scope, key, effect, arguments, self.after, self.replaces)
        call = replace(call, idempotency_key=self.idempotency_key, holder=holder, secrets=secrets)
        if self.shares_names:
            call = replace(call, shares_names=True, faced=self.faced)
        return replace(call, candidate=self.candidate, hold=self.hold, final=self.final)

    def check(self) -> None:
        key, arguments = "any" if self.key is None else self.key, encoding.join(self.arguments, self.exact)
        self.admit(key, EffectSpec(self.effect, self.target), arguments).check()
        if self.authority.mandate.cleanup:
            raise Invalid("a gateway takes calls from runs; clean-up and undo come from the reconciler")
        if self.state is not None:
            (self.state if isinstance(self.state, StateRef) else StateRef("any", self.state)).check()


class Delegated(Struct, frozen=True, omit_defaults=True):
    """A gateway's answer: a refusal, an error, how the call ended, or where to ask again."""

    key: str | None = None
    refusal: Decision | None = None
    problem: Problem | None = None
    finding: WireFinding | None = None
    # With `Absent`, what the effect said.
    detail: str = ""
    going_on_at: str | None = None
    # What JSON cannot say of the result or the handle.
    exact: Any = None


class Purpose(StrEnum):
    PERFORM = "perform"
    # Say what its key would be, so that a worker can name an operation whose answer is lost.
    NAME = "name"
    # Say whether it would be refused.
    ENQUIRE = "enquire"
    # Register it as a clean-up.
    REGISTER = "register"


class Delegate(Request[Delegated], frozen=True):
    method = "gateway.perform"
    changes = True
    roles = WORKERS
    # Names this try, so that a gateway knows it again.
    ticket: str
    order: GatewayCall
    purpose: Purpose = Purpose.PERFORM
    # The gateway that has it under way. This starts nothing.
    follow: str | None = None

    def check(self) -> None:
        super().check()
        self.order.check()
        if self.order.idempotency_key is not None:
            # With another operation's, either could be recorded as committed and never reach the target.
            raise Invalid(
                "a gateway takes no idempotency_key from a worker; "
                "to span intents, have the effect send its target a key made from its arguments"
            )


class ForwardedCall(Struct, frozen=True):
    request: Delegate
    # From the worker's token.
    holder: str
    # How long the gateway may take to answer.
    seconds: float
    # Why its run may not act, for an effect that only looks. Any other gets the gate's own answer.
    refusal: Decision | None
