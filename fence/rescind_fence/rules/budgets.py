"""What may be spent, and by whom."""

from collections.abc import Sequence
from typing import Any

from rescind_fence import limits
from rescind_fence.errors import Forbidden, Invalid
from rescind_fence.model.budgets import RESERVES, Balance, Pot
from rescind_fence.model.history import EventKind
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.model.runs import Spend
from rescind_fence.records import budgets as records
from rescind_fence.records import history, runs
from rescind_fence.records.budgets import SCALE, PotBalance
from rescind_fence.rules import runs as run_rules
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Txn


def shortfall(balances: Sequence[PotBalance], amount: int = 1) -> Decision | None:
    """Why these cannot cover an amount. By default the least there is, so: why one is empty."""
    for balance in balances:
        if balance.left is not None and balance.left < amount:
            whose = f"the task {balance.account!r}" if balance.account else "the intent"
            state = f"has {shown(balance.left)} left" if balance.left else "is empty"
            return refuse(
                ReasonCode.BUDGET_EXHAUSTED,
                f"the {balance.pot} budget of {whose} {state}, of {shown(balance.allowed or 0)}",
                shown(amount) if amount > 1 else None,
                shown(balance.left),
            )
    return None


def spend(
    keys: IntentKeys,
    ctx: RequestContext,
    request: Spend,
    found: tuple[runs.RunAuthorization, list[PotBalance]],
    now: int,
) -> Plan[Decision | None]:
    (authorization, balances), actor, authority = found, ctx.actor, request.authority
    amount, pot, accounts = records.scaled(request.amount), request.pot, authority.mandate.accounts
    if authority.mandate.speculative and pot is Pot.EXECUTION:
        raise Forbidden("speculative work draws on the exploration pot, and cannot spend the execution pot")
    if balances[0].spent + amount > limits.LARGEST_NUMBER:
        raise Invalid(f"the {pot} pot cannot count past {limits.AMOUNT}; use a larger unit")
    refusal = run_rules.judge(actor, authority, authorization)
    if (request.incurred or pot in RESERVES) and authorization.binding:
        refusal, guards = None, [runs.bound(keys, actor, authority)]
    else:
        guards = runs.still_authorized(keys, actor, authority, request.scope)
    # Even nothing is refused by an empty pot.
    if not request.incurred:
        refusal = refusal or shortfall(balances, max(amount, 1))
        guards += records.affords(keys, accounts, pot, max(amount, 1))
    if authorization.epoch is None:
        return Plan(refusal)

    where = history.Where(authority.version, authority.epoch, request.scope)
    details: dict[str, Any] = {"run": authority.run, "pot": pot, "amount": request.amount}
    if refusal:
        event = history.append(keys, ctx, now, EventKind.REFUSED, where, **details, **refusal.details())
        return Plan(refusal, Txn(writes=[event]), remember=True)
    txn = Txn(
        [*guards, records.room_to_count(keys, pot, amount)], records.charge(keys, accounts, pot, amount)
    )
    txn.write(history.append(keys, ctx, now, EventKind.SPENT, where, **details))
    return Plan(None, txn, remember=True)


def view(balance: PotBalance, revoked: bool) -> Balance:
    left = 0 if revoked and balance.pot not in RESERVES else balance.left
    allowed, remaining = (None if value is None else value / SCALE for value in (balance.allowed, left))
    return Balance(allowed, balance.spent / SCALE, remaining)


def shown(amount: int) -> str:
    return f"{amount / SCALE:f}".rstrip("0").rstrip(".")
