"""How the reconciler asks a connected process about an operation, since it runs no user code itself."""

from typing import Any

from msgspec import Struct

from rescind_fence import limits, subjects
from rescind_fence.errors import Invalid
from rescind_fence.operations.model import Evidence, WireFinding
from rescind_fence.wire import Request


class OfferEffects(Request[None], frozen=True):
    """Ask me, at this address and for this long, about these (effect, target) pairs."""

    method = "effects.offer"
    changes = True

    address: str
    effects: list[tuple[str, str]]
    seconds: float

    def check(self) -> None:
        if not subjects.is_inbox(self.address):
            raise Invalid(f"the address must be a subject under {subjects.INBOXES}")
        limits.count("effects", len(self.effects), limits.EFFECTS)
        limits.between("seconds", self.seconds, 0, 2 * limits.LEASE_SECONDS)
        for effect, target in self.effects:
            limits.name("effect name", effect)
            limits.name("target", target)


class Case(Struct, frozen=True):
    """One attempt, with all that its effect was called with."""

    intent: str
    key: str
    attempt: int
    version: int
    epoch: int
    scope: str
    idempotency_key: str
    arguments: dict[str, Any]
    handle: Any
    # Call the effect's abort before looking.
    abort: bool
    # It is running at the target and still wanted, so look without sealing if there is a way to.
    spare: bool
    seconds: float


class Question(Struct, frozen=True):
    format: int
    effect: str
    target: str
    # None asks only "are you there?", so that a frozen process costs a moment and learns nothing.
    case: Case | None = None


class Reply(Struct, frozen=True):
    format: int
    # A reply is believed only if this is granted the effect, in the operation's tenant.
    token: str
    # None if the process has neither probe nor seal for the effect.
    finding: WireFinding | None = None
    evidence: Evidence = Evidence.PROBED
    aborted: bool = False
