"""Registering clean-up."""

from functools import partial

from rescind_fence.actions import current_state, gate_conditions
from rescind_fence.actions.registry import serves
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.refusals import Decision
from rescind_fence.records import cleanups as records
from rescind_fence.records import runs
from rescind_fence.rules import cleanups as rules
from rescind_fence.rules import gate
from rescind_fence.rules.gate_conditions import Conditions
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext, each, together


@serves(RegisterCleanup)
async def register(store: Store, ctx: RequestContext, request: RegisterCleanup) -> Decision | None:
    # A remote grant is not enough: it would be judged on the worker's word of what the effect is.
    ctx.principal.require_grant(request.effect.name, request.effect.target)
    actor = gate.holder_of(ctx, request.holder)
    authority, cleanup = request.authority, rules.job_for(request)
    keys = store.intent(ctx.tenant, authority.intent)
    # A stored one may have a key that was made from all of its arguments, the defaults too.
    spelled_out = rules.job_for(request, by_identity=False).key
    query = together(
        runs.authorization(keys, actor, authority, request.scope),
        each([records.cleanup(keys, key) for key in (cleanup.key, spelled_out)]).map(any),
        records.waiting(keys, cleanup.owner, authority.version),
    )

    async def load() -> rules.Registration:
        authorization, existing, earlier = await current_state.read(store, keys, query)
        found = Conditions()
        if authorization.binding:
            found = await gate_conditions.read(store, keys, ctx, rules.admission_for(request))
        return rules.Registration(authorization, existing, earlier, found)

    decide = partial(rules.register, keys, ctx, request, cleanup)
    return await store.transact(keys.partition, load, decide, ctx, essential=False)
