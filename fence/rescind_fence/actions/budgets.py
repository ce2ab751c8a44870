"""Setting, reading and charging budgets."""

from functools import partial

from rescind_fence import scopes
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound
from rescind_fence.model.budgets import Balance, GetBudget, Pot, SetBudget
from rescind_fence.model.history import EventKind
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Spend
from rescind_fence.records import budgets as records
from rescind_fence.records import fences, history, intents, runs, task_queues
from rescind_fence.rules import budgets as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Txn, each, together


@serves(SetBudget)
async def allow(store: Store, ctx: RequestContext, request: SetBudget) -> None:
    keys = store.intent(ctx.tenant, request.intent)

    def decide(head: intents.Head, now: int) -> Plan[None]:
        where = history.Where(head.current.version, head.epoch, scopes.ROOT)
        txn = Txn([intents.unchanged(keys, head)], records.allow(keys, records.INTENT, request.amounts))
        txn.write(
            history.append(
                keys, ctx, now, EventKind.BUDGET_SET, where, request.reason, budget=request.amounts
            ),
            task_queues.wake(keys.partition, keys.tenant, keys.id, now),
        )
        return Plan(None, txn, remember=True)

    query = intents.existing_head(keys)
    await current_state.transact(store, keys, query, decide, ctx, once=type(None))


@serves(GetBudget)
async def get(store: Store, ctx: RequestContext, request: GetBudget) -> dict[Pot, Balance]:
    keys = store.intent(ctx.tenant, request.intent)
    pots = each([records.balance(keys, records.INTENT, pot) for pot in Pot])
    query = together(intents.existing_head(keys), fences.along(keys, scopes.ROOT), pots)
    head, path, balances = await current_state.read(store, keys, query)
    if (version := request.version or head.current.version) > head.current.version:
        raise NotFound(f"intent {keys.id!r} has no version {version}; the latest is {head.current.version}")
    revoked = fences.ended(path) or fences.fate(path, version) is not None
    return {balance.pot: rules.view(balance, revoked) for balance in balances}


@serves(Spend)
async def spend(store: Store, ctx: RequestContext, request: Spend) -> Decision | None:
    actor, authority = ctx.actor, request.authority
    keys = store.intent(ctx.tenant, authority.intent)
    query = together(
        runs.authorization(keys, actor, authority, request.scope),
        records.balances(keys, authority.mandate.accounts, request.pot),
    )
    decide = partial(rules.spend, keys, ctx, request)
    return await current_state.transact(store, keys, query, decide, ctx, once=Decision | None)
