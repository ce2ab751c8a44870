"""Recording what a run can do outside the gate."""

from rescind_fence import scopes
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model.history import EventKind
from rescind_fence.model.refusals import Decision
from rescind_fence.model.unfenced import DeclareUnfenced
from rescind_fence.records import fences, history, runs, turns, unfenced_placeholders
from rescind_fence.records import unfenced as records
from rescind_fence.rules import runs as run_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Txn, each, together


@serves(DeclareUnfenced)
async def declare(store: Store, ctx: RequestContext, request: DeclareUnfenced) -> Decision | None:
    actor, held = ctx.actor, request.authority
    keys = store.intent(ctx.tenant, held.intent)
    wanted = [(scope, name) for scope in scopes.path(request.scope) for name in dict.fromkeys(request.names)]
    query = together(
        runs.authorization(keys, actor, held, request.scope),
        each([records.since(keys, *one) for one in wanted]),
        turns.conversation(keys).map(bool),
    )

    def decide(
        found: tuple[runs.RunAuthorization, list[int | None], bool], now: int
    ) -> Plan[Decision | None]:
        if refusal := run_rules.judge(actor, held, found[0]):
            return Plan(refusal)
        txn = Txn()
        for (scope, name), since in zip(wanted, found[1], strict=True):
            if since is None or since > held.epoch:
                txn.include(records.save(keys, scope, name, since, held.epoch))
            elif found[2] and since < held.epoch and scope == scopes.ROOT:
                txn.write(records.save_again(keys, name, held.epoch))
        if not txn.writes:
            return Plan(None)
        txn.require(*runs.still_authorized(keys, actor, held, request.scope))
        where, details = history.Where(held.version, held.epoch, request.scope), run_rules.named(held)
        txn.write(
            *fences.use(keys, request.scope),
            *unfenced_placeholders.save(keys, held, actor, request.scope, request.names[0], now),
            history.append(keys, ctx, now, EventKind.UNFENCED, where, names=request.names, **details),
        )
        return Plan(None, txn)

    return await current_state.transact(store, keys, query, decide, ctx, essential=False)
