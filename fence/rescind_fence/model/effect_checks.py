"""How the reconciler asks a connected process about an operation, since it runs no user code itself."""

from typing import Any

from msgspec import Struct, field

from rescind_fence import limits, subjects
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import WireFinding
from rescind_fence.model.gateways import Delegated, ForwardedCall
from rescind_fence.model.operations import Admit, Evidence, Original
from rescind_fence.requests import PERFORMERS, Request


class OfferEffects(Request[None], frozen=True):
    """Ask me, at this address and for this long, about these (effect, target) pairs."""

    method = "effects.offer"
    changes = True
    roles = PERFORMERS

    address: str
    effects: list[tuple[str, str]]
    seconds: float
    # And send me clean-up that uses these; from a gateway, workers' calls of them too.
    performs: list[tuple[str, str]] = field(default_factory=list)

    def check(self) -> None:
        if not subjects.is_inbox(self.address):
            raise Invalid(f"the address must be a subject under {subjects.INBOXES}")
        limits.count("effects", max(len(self.effects), len(self.performs)), 2 * limits.EFFECTS)
        limits.between("seconds", self.seconds, 0, 2 * limits.LEASE_SECONDS)
        for effect, target in (*self.effects, *self.performs):
            limits.name("effect name", effect)
            limits.name("target", target)


class Case(Struct, frozen=True):
    """The attempt that the reconciler asks about, with everything that its effect was called with."""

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
    state: str | None = None
    undoes: Original | None = None


class CleanupRequest(Struct, frozen=True):
    """Clean-up to perform. It goes through the gate, and is reported, like any other operation."""

    admit: Admit
    # How long the reconciler waits for the reply, which only tells it to read the ledger.
    seconds: float
    undoes: Original | None = None


class About(Struct, frozen=True):
    """The operation in question, or the one that it undoes. A process that cannot judge it stays silent."""

    intent: str
    key: str
    # As in its `EffectSpec`.
    made_for: str


class Question(Struct, frozen=True):
    format: int
    effect: str
    target: str
    # With no case, clean-up or forwarded call, it is a ping, so a frozen process is sent no work.
    case: Case | None = None
    cleanup: CleanupRequest | None = field(default=None, name="errand")
    forwarded: ForwardedCall | None = field(default=None, name="commission")
    traceparent: str = ""
    about: About | None = None


class Reply(Struct, frozen=True):
    format: int
    # A reply is believed only if this is granted the effect, in the operation's tenant.
    token: str
    # None if the process has neither probe nor seal for the effect.
    finding: WireFinding | None = None
    evidence: Evidence = Evidence.PROBED
    aborted: bool = False
    delegated: Delegated | None = None
