"""Budgets: four pots for each intent, counted in the user's own units."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import EVERYONE, STEERERS, Http, Request


class Pot(StrEnum):
    """One of an intent's four budgets. After a cancel, a run can draw only on the last two."""

    # For speculative tasks. All other work draws on `execution`.
    EXPLORATION = "exploration"
    EXECUTION = "execution"
    VERIFICATION = "verification"
    RECONCILIATION = "reconciliation"


# A stopped run may still draw on these, to check and to tidy what it leaves.
RESERVES = (Pot.VERIFICATION, Pot.RECONCILIATION)


class Balance(Struct, frozen=True):
    """What one pot allows, what has been spent from it, and what is left."""

    # None where no amount was set, and so nothing is refused.
    allowed: float | None
    spent: float
    left: float | None


def pot_for(speculative: bool) -> Pot:
    return Pot.EXPLORATION if speculative else Pot.EXECUTION


def check_amounts(amounts: Mapping[Pot, float | None]) -> None:
    for pot, amount in amounts.items():
        limits.between(f"the {pot} budget", amount, 0, limits.AMOUNT)


class SetBudget(Request[None], frozen=True):
    """Pots that are not named stay as they are. None takes a pot's limit away."""

    method = "budget.set"
    changes = True
    roles = STEERERS
    restricts = True

    intent: str
    amounts: dict[Pot, float | None]
    reason: str = ""

    def check(self) -> None:
        super().check()
        check_amounts(self.amounts)


class GetBudget(Request[dict[Pot, Balance]], frozen=True):
    """What each pot allows, and what has been spent from it."""

    method = "budget.get"
    roles = EVERYONE
    http = Http("GET /intents/{intent}/budget", "budget", "intents")

    intent: str
    # What is left for work of this version; the latest by default.
    version: int | None = None
