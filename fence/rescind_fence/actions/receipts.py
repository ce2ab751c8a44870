"""Reading a receipt, and the rest of its operations."""

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import ListOperations, OperationEntry
from rescind_fence.model.receipts import GetReceipt, Receipt
from rescind_fence.records import intents, runs
from rescind_fence.records import receipts as records
from rescind_fence.rules import receipts as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, index, together
from rescind_fence.wire import Page

FIRST_PAGE = 50
_CHECKPOINTS = 20


@serves(GetReceipt)
async def get(store: Store, ctx: RequestContext, request: GetReceipt) -> Receipt:
    keys = store.intent(ctx.tenant, request.intent)
    cause = await cause_at(store, keys, request.epoch)
    return await of(store, keys, replace(cause, turn=cause.turn or request.turn))


async def of(store: Store, keys: IntentKeys, cause: Revocation) -> Receipt:
    query = together(
        records.tally(keys, cause),
        records.page(keys, cause.scope, cause.epoch, None, FIRST_PAGE, cause.since),
        runs.marked(keys, cause.scope, cause.epoch, _CHECKPOINTS),
    )
    return rules.receipt(keys.id, cause, *await store.read(keys.partition, query))


@serves(ListOperations)
async def operations(store: Store, ctx: RequestContext, request: ListOperations) -> Page[OperationEntry]:
    keys = store.intent(ctx.tenant, request.intent)
    scope, epoch, since = scopes.ROOT, index.EVER, request.since or 0
    if request.epoch is not None:
        cause = await cause_at(store, keys, request.epoch)
        scope, epoch, since = cause.scope, cause.epoch, max(since, cause.since)
    query = together(
        intents.existing_head(keys), records.page(keys, scope, epoch, request.cursor, request.limit, since)
    )
    return (await store.read(keys.partition, query))[1]


async def cause_at(store: Store, keys: IntentKeys, epoch: int | None) -> Revocation:
    query = together(intents.existing_head(keys), intents.revocation(keys, epoch or 0))
    head, named = await current_state.read(store, keys, query)
    if cause := head.last_revocation if epoch is None else named:
        return cause
    if head.last_revocation is None:
        raise NotFound(f"intent {keys.id!r} has never been stopped or changed, so it has no receipt")
    raise NotFound(f"intent {keys.id!r} has no revocation at epoch {epoch}; they run from 2 to {head.epoch}")
