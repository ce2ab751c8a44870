"""A policy as it was applied, and the requests that apply, show and try one."""

from datetime import datetime

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import ADMINS, EVERYONE, Priority, Reads, Request


class Policy(Struct, frozen=True):
    """One version of a tenant's policy file, as it was applied."""

    # From 1. A tenant that has none is at 0.
    version: int
    text: str
    actor: str
    reason: str
    at: datetime
    # Every intent is under this version at least: the latest that did not exempt existing ones.
    floor: int


class Objection(Struct, frozen=True):
    """An operation that was admitted, and that a policy would not simply have let through."""

    intent: str
    key: str
    effect: str
    reason_code: str
    message: str


class Rehearsal(Struct, frozen=True):
    """How many recent operations a policy was tried on, and those that it would not have let through."""

    operations: int
    objections: list[Objection]
    cursor: str | None = None


class ApplyPolicy(Request[Policy], frozen=True):
    method = "policy.apply"
    changes = True
    roles = ADMINS
    priority = Priority.STOP
    text: str
    reason: str = ""
    expected_version: int | None = None

    def check(self) -> None:
        limits.text("the policy", self.text, limits.POLICY_BYTES)
        super().check()
        limits.between("expected_version", self.expected_version, 0)


class GetPolicy(Request[Policy | None], frozen=True):
    method = "policy.get"
    roles = EVERYONE
    reads = Reads.VALUE
    version: int | None = None


class RehearsePolicy(Request[Rehearsal], frozen=True):
    method = "policy.rehearse"
    roles = ADMINS
    priority = Priority.BACKGROUND
    reads = Reads.SCAN
    text: str
    since: datetime
    cursor: str | None = None

    def check(self) -> None:
        limits.text("the policy", self.text, limits.POLICY_BYTES)
        limits.moment("since", self.since)
