"""Applying and reading policies."""

import asyncio

from rescind_fence import timestamps
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, NotFound, Unavailable
from rescind_fence.model.policy import ApplyPolicy, GetPolicy, Policy
from rescind_fence.policy import file
from rescind_fence.policy.rulebook import Rulebook
from rescind_fence.records import policy as records
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext

# When the reconciler takes over the copying, in case the replica that began it has died.
_COPY_WITHIN = 1_000


@serves(ApplyPolicy)
async def apply(store: Store, ctx: RequestContext, request: ApplyPolicy) -> Policy:
    """Returns once it is in force in every partition."""
    tenant, book = ctx.tenant, await asyncio.to_thread(file.parse, request.text)

    async def load() -> tuple[int, Policy | None]:
        # The copies first, so that they are ahead only if the home partition has lost versions.
        copies = await store.read_all(lambda p: records.in_force(p, tenant))
        return max(copy.latest for copy in copies), await store.read(store.home, records.policy(tenant))

    def decide(found: tuple[int, Policy | None], now: int) -> Plan[Policy]:
        copied, before = found
        latest, floor = (before.version, before.floor) if before else (0, 0)
        if request.expected_version not in (None, latest):
            raise Conflict(f"the policy is at version {latest}, not {request.expected_version}", latest)
        # A version that was lost keeps its number, and nothing can be left to be governed by it.
        version, whole = max(latest, copied) + 1, copied <= latest
        # Or each run of a deployment script would void every approval.
        if before and before.text == request.text and whole:
            return Plan(before)
        by = ctx.actor, request.reason, timestamps.to_date(now)
        made = Policy(version, request.text, *by, floor if book.exempt_existing and whole else version)
        return Plan(made, records.save(store.home, tenant, latest, made, now + _COPY_WITHIN), remember=True)

    made = await store.transact(store.home, load, decide, ctx, once=Policy)
    await _spread(store, tenant, made)
    return made


@serves(GetPolicy)
async def get(store: Store, ctx: RequestContext, request: GetPolicy) -> Policy | None:
    if request.version is None:
        return await enforce(store, ctx.tenant)
    if found := await store.read(store.home, records.policy(ctx.tenant, request.version)):
        return found
    raise NotFound(f"there is no version {request.version} of the policy")


async def enforce(store: Store, tenant: str) -> Policy | None:
    """The latest policy, once it is in force everywhere."""
    if latest := await store.read(store.home, records.policy(tenant)):
        await _spread(store, tenant, latest)
    return latest


async def rulebook(store: Store, tenant: str, version: int) -> Rulebook:
    if not version:
        return Rulebook()
    book: Rulebook | None = store.cached(("policy", tenant, version))
    if book is None:
        if (found := await store.read(store.home, records.policy(tenant, version))) is None:
            raise Unavailable(f"the store has lost version {version} of the policy; apply it again")
        store.cache(("policy", tenant, version), book := await asyncio.to_thread(file.parse, found.text))
    return book


async def _spread(store: Store, tenant: str, made: Policy) -> None:
    await asyncio.gather(
        *(store.commit(p, records.copy(p, tenant, made, store.now())) for p in store.partitions)
    )
