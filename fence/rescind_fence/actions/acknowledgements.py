"""Sharing an agent's acknowledgements between the processes that act for it."""

from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model.acknowledgements import Acknowledgements, AddAcknowledgements, GetAcknowledgements
from rescind_fence.records import acknowledgements as records
from rescind_fence.records import intents
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, together


@serves(GetAcknowledgements)
async def get(store: Store, ctx: RequestContext, request: GetAcknowledgements) -> Acknowledgements:
    keys = store.intent(ctx.tenant, request.intent)
    query = together(
        intents.existing_head(keys), records.sequence(keys), records.of(keys, request.agent, request.after)
    )
    _, sequence, found = await current_state.read(store, keys, query)
    return Acknowledgements(found.read, found.acknowledged, sequence or 0)


@serves(AddAcknowledgements)
async def add(store: Store, ctx: RequestContext, request: AddAcknowledgements) -> None:
    keys = store.intent(ctx.tenant, request.intent)
    query = together(
        intents.existing_head(keys), records.sequence(keys), records.of(keys, request.agent, request.after)
    )

    def decide(found: tuple[intents.Head, int | None, Acknowledgements], now: int) -> Plan[None]:
        head, sequence, known = found
        read, acknowledged = known.read.plus(request.read), known.acknowledged.plus(request.acknowledged)
        txn = records.save(
            keys, request.agent, sequence, Acknowledgements(read, acknowledged, (sequence or 0) + 1)
        )
        # Or it could be written into an intent that has just been archived.
        txn.require(intents.unchanged(keys, head))
        return Plan(None, txn)

    await current_state.transact(store, keys, query, decide, ctx, essential=False)
