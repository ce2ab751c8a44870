"""A pot is two counters, so that any number of runs can charge it without contending."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rescind_fence import limits
from rescind_fence.model.budgets import Pot
from rescind_fence.transactions import IntentKeys, Query, each, index
from rescind_fence.transactions.steps import AtMost, Drop, Equals, Get, Guard, Increment, Put, Within, Write

# The intent's own account. Any other is named by the id of the child that was given it.
INTENT = ""
# Amounts are kept in millionths, so that sums are exact.
SCALE = 1_000_000


class PotBalance(NamedTuple):
    account: str
    pot: Pot
    allowed: int | None
    spent: int

    @property
    def left(self) -> int | None:
        return None if self.allowed is None else max(self.allowed - self.spent, 0)


def scaled(amount: float) -> int:
    return round(amount * SCALE)


def balance(keys: IntentKeys, account: str, pot: Pot) -> Query[PotBalance]:
    return Query(
        [Get(keys.state, _allowed(account, pot)), Get(keys.state, _spent(account, pot))],
        lambda found: PotBalance(account, pot, int(found[0]) if found[0] else None, int(found[1] or 0)),
    )


def balances(keys: IntentKeys, accounts: Sequence[str], pot: Pot) -> Query[list[PotBalance]]:
    """The intent's, and those of the children named."""
    return each([balance(keys, account, pot) for account in (INTENT, *accounts)])


def affords(keys: IntentKeys, accounts: Sequence[str], pot: Pot, amount: int = 1) -> list[Guard]:
    return [Within(keys.state, _spent(a, pot), amount, _allowed(a, pot)) for a in (INTENT, *accounts)]


def same_allowance(keys: IntentKeys, seen: PotBalance) -> Guard:
    return Equals(
        keys.state, _allowed(seen.account, seen.pot), None if seen.allowed is None else str(seen.allowed)
    )


def allow(keys: IntentKeys, account: str, amounts: Mapping[Pot, float | None]) -> list[Write]:
    return [
        Drop(keys.state, _allowed(account, pot))
        if amount is None
        else Put(keys.state, _allowed(account, pot), str(scaled(amount)))
        for pot, amount in amounts.items()
    ]


def charge(keys: IntentKeys, accounts: Sequence[str], pot: Pot, amount: int) -> list[Write]:
    return [Increment(keys.state, _spent(account, pot), amount) for account in (INTENT, *accounts)]


def room_to_count(keys: IntentKeys, pot: Pot, amount: int) -> Guard:
    return AtMost(keys.state, _spent(INTENT, pot), limits.LARGEST_NUMBER - amount)


def _allowed(account: str, pot: Pot) -> str:
    return index.join("allowed", pot, account)


def _spent(account: str, pot: Pot) -> str:
    return index.join("spent", pot, account)
