"""A token fixes tenant, actor and role. Nothing in a request's body does."""

import hashlib
import secrets
from datetime import datetime

from msgspec import Struct

from rescind_fence import limits, timestamps
from rescind_fence.errors import Forbidden, Invalid
from rescind_fence.requests import ADMINS, EVERYONE, STEERERS, Priority, Request, Role
from rescind_fence.wire import Page

DEFAULT_TENANT = "default"
TOKEN_ID_LENGTH = 16
GRACE_SECONDS = 3600
LONGEST_GRACE_SECONDS = 30 * 86400
# Ends the name of an effect's compensation, which a grant of the effect covers.
UNDO = ".undo"


class Grant(Struct, frozen=True):
    """The right to perform, report, probe and seal an effect on a target. None stands for any."""

    effect: str | None = None
    target: str | None = None
    # Gives only the right to ask a gateway to perform the effect.
    remote: bool = False

    def fits(self, effect: str, target: str) -> bool:
        """Whether it covers this effect, or its compensation, on this target."""
        return self.effect in (None, effect, effect.removesuffix(UNDO)) and self.target in (None, target)


class Principal(Struct, frozen=True):
    """What a token stands for. Its `id` is safe to show, and names it for revoking."""

    id: str
    tenant: str
    actor: str
    role: Role
    grants: tuple[Grant, ...] = ()
    # Only the token that the control plane was started with may manage other tenants' tokens.
    root: bool = False
    # What a policy certifies. Unlike its labels, a worker cannot choose it.
    worker_class: str | None = None
    # Once it has been rotated or withdrawn: when it stops working.
    ends_at: datetime | None = None
    # A worker that may also start and stop the turns of conversations, as a chat's backend does.
    turns: bool = False
    # It may make work observe-only, which puts that work beyond policy and stops.
    observe_only: bool = False

    def ended(self, now: int) -> bool:
        """Whether the token has stopped working by `now`, in Unix milliseconds."""
        return self.ends_at is not None and timestamps.from_date(self.ends_at) <= now

    def granted(self, effect: str, target: str) -> bool:
        """Whether the token may itself perform this effect on this target."""
        return self.role is Role.ADMIN or any(not g.remote and g.fits(effect, target) for g in self.grants)

    def uses_gateway(self, effect: str, target: str) -> bool:
        """Whether the token may have this effect performed only through a gateway."""
        return not self.granted(effect, target) and any(grant.fits(effect, target) for grant in self.grants)

    def may_use(self, effect: str, target: str) -> bool:
        """Whether the token may use the effect, itself or through a gateway, and so read its values."""
        return self.granted(effect, target) or self.uses_gateway(effect, target)

    def may_read(self, effect: str, target: str) -> bool:
        """Whether the token may read the arguments, results and sentences of this effect's operations."""
        return self.role not in (Role.WORKER, Role.GATEWAY) or self.may_use(effect, target)

    def require_observe_only(self) -> None:
        """Raise `Forbidden` unless the token may make work observe-only."""
        if not (self.observe_only or self.role is Role.ADMIN):
            raise Forbidden(
                f"observe-only work passes every policy and stop, and the token of {self.actor!r} may not "
                "ask for that. An admin can make one that may, with `rescind token create --observe-only`"
            )

    def require_use(self, effect: str, target: str) -> None:
        """Raise `Forbidden` unless the token may use the effect, itself or through a gateway."""
        if not self.uses_gateway(effect, target):
            self.require_grant(effect, target)

    def require_grant(self, effect: str, target: str) -> None:
        """Raise `Forbidden` unless the token may itself perform the effect."""
        if not self.granted(effect, target):
            raise Forbidden(f"{self.actor!r} is not granted the effect {effect!r} on the target {target!r}")


def new_token() -> str:
    return f"rsc_{secrets.token_urlsafe(32)}"


def digest(token: str) -> str:
    """A token is long and random, so a fast hash is enough to keep it out of the store."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Provisional(Principal, frozen=True):
    """Read from a store that may have gone back to before the token was revoked. It may merely cancel."""


class Hello(Request[Principal], frozen=True):
    method = "hello"
    roles = EVERYONE
    priority = Priority.STOP


class CreateToken(Request[Principal], frozen=True):
    """The caller makes the token and sends its digest, so no answer or remembered answer holds it."""

    method = "token.create"
    changes = True
    roles = ADMINS

    digest: str
    actor: str
    role: Role
    tenant: str | None = None
    grants: tuple[Grant, ...] = ()
    worker_class: str | None = None
    turns: bool = False
    observe_only: bool = False

    def check(self) -> None:
        if self.observe_only and not (self.turns or self.role in STEERERS):
            raise Invalid("observe-only is for a token that can create intents or start turns")
        limits.identifier("digest", self.digest)
        if self.turns and self.role is not Role.WORKER:
            raise Invalid(f"the right to start turns is for a worker's token; this one is {self.role}")
        limits.name("actor", self.actor)
        if self.tenant is not None:
            limits.name("tenant", self.tenant)
        if self.worker_class is not None:
            limits.name("worker class", self.worker_class)
        if (self.grants or self.worker_class) and self.role not in (Role.WORKER, Role.GATEWAY):
            raise Invalid(
                f"grants are for a worker's token or a gateway's, as is a class; this one is {self.role}"
            )
        if self.role is Role.GATEWAY and any(grant.remote for grant in self.grants):
            raise Invalid("a gateway performs its effects itself, so its grants cannot be remote")
        limits.count("grants", len(self.grants), limits.EFFECTS)
        for grant in self.grants:
            for what, value in (("effect", grant.effect), ("target", grant.target)):
                if value is not None:
                    limits.name(what, value)


class DeclareToken(Request[Principal | None], frozen=True):
    """Safe to repeat. Answers None for a token that was revoked, and leaves it so."""

    method = "token.declare"
    changes = True
    roles = ADMINS
    restricts = True

    wanted: CreateToken

    def check(self) -> None:
        self.wanted.check()


class SetMember(Struct, frozen=True):
    id: str
    # How long it goes on working once it is left out, so that its holder can report and stop.
    grace_seconds: float = 0


class SetChanges(Struct, frozen=True):
    withdrawn: list[Principal] = []
    restored: list[Principal] = []


class DeclareTokenSet(Request[SetChanges], frozen=True):
    """Ends the tokens that the set had and no longer has, and lets those that are back work again."""

    method = "token.declare_set"
    changes = True
    roles = ADMINS
    restricts = True

    name: str
    members: tuple[SetMember, ...]
    # Only adds those that are about to be registered, and ends none.
    ahead: bool = False

    def check(self) -> None:
        limits.name("the set's name", self.name)
        limits.count("tokens", len(self.members), limits.PAGE_ITEMS)
        for member in self.members:
            limits.identifier("a token's id", member.id)
            limits.seconds("the grace period", member.grace_seconds, 0, LONGEST_GRACE_SECONDS)


class ListTokens(Request[Page[Principal]], frozen=True):
    method = "token.list"
    roles = ADMINS

    tenant: str | None = None
    cursor: str | None = None

    def check(self) -> None:
        if self.tenant is not None:
            limits.name("tenant", self.tenant)


class RotateToken(Request[Principal], frozen=True):
    """Answers with a new token like the one with this id, which ends after the grace period."""

    method = "token.rotate"
    changes = True
    roles = ADMINS
    priority = Priority.STOP

    id: str
    digest: str
    grace_seconds: float = GRACE_SECONDS

    def check(self) -> None:
        limits.name("token id", self.id)
        limits.identifier("digest", self.digest)
        limits.seconds("the grace period", self.grace_seconds, 0, LONGEST_GRACE_SECONDS)


class RevokeToken(Request[Principal], frozen=True):
    method = "token.revoke"
    changes = True
    roles = ADMINS
    priority = Priority.STOP

    id: str

    def check(self) -> None:
        limits.name("token id", self.id)
