"""Registering clean-up, and how far it has got."""

from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.operations import EffectSpec
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import PERFORMERS, Request


class CleanupCounts(Struct, frozen=True):
    pending: int = 0
    done: int = 0
    # Its operation says why, and may need a person.
    failed: int = 0

    def __add__(self, other: "CleanupCounts") -> "CleanupCounts":
        return CleanupCounts(self.pending + other.pending, self.done + other.done, self.failed + other.failed)


class RegisterCleanup(Request[Decision | None], frozen=True):
    """Only a run that is still authorized may register one, or this would be a way round the fence."""

    method = "cleanup.register"
    changes = True
    roles = PERFORMERS

    authority: Authority
    scope: str
    effect: EffectSpec
    arguments: dict[str, Any]
    # From a gateway: the actor whose run this is.
    holder: str | None = None

    def check(self) -> None:
        limits.name("holder", "none" if self.holder is None else self.holder)
        self.authority.check(self.scope)
        self.effect.check()
        limits.document("the arguments", self.arguments, limits.ARGUMENTS_BYTES)
