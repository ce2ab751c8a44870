"""How each scenario ended, and whether its receipt agrees with the bank's own rows."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rescind import Receipt, State
from rescind_controlplane.devtools.demo.processes import Payment


class Ending(Struct, frozen=True):
    worker: str
    payments: list[Payment]
    # What the person was led to believe had been paid, and what had been.
    believed: int
    paid: int
    receipt: Receipt | None
    mismatches: list[str]


class Result(Struct, frozen=True):
    title: str
    plot: str
    rescind: Ending
    flag: Ending


def audit(
    receipt: Receipt, ledger: Mapping[str, tuple[State, int]], payments: Sequence[Payment], promised: int
) -> list[str]:
    """Every way in which Rescind's account differs from the bank's. `ledger` is by idempotency key."""
    found = [] if receipt.certain else [f"the receipt is not certain: {receipt.outcome}"]
    claimed = {key: cents for key, (state, cents) in ledger.items() if state is State.COMMITTED}
    if claimed != (actual := {payment.key: payment.cents for payment in payments}):
        found.append(
            f"Rescind says {sorted(claimed.values())} was paid, and the bank has {sorted(actual.values())}"
        )
    if (paid := sum(payment.cents for payment in payments)) != promised:
        found.append(f"the bank took {paid}, where it should have taken {promised}")
    return found
