"""Chores that follow a decision, a new policy or an undo. Each has taken effect; these write it down."""

from functools import partial

from msgspec.structs import replace

from rescind_fence import moments
from rescind_fence.groups import current
from rescind_fence.inbox import records, rules, waiting
from rescind_fence.inbox.model import RequestState
from rescind_fence.operations import actions as operation_actions
from rescind_fence.operations import records as operations
from rescind_fence.policy import actions as policies
from rescind_fence.policy import records as policy_records
from rescind_fence.store import index
from rescind_fence.store.codec import Stored
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import system
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Members, Plan, Txn, one
from rescind_fence.tasks import records as tasks
from rescind_fence.tasks.model import TaskState
from rescind_fence.undo import rules as undo
from rescind_reconciler.claims import Claim, a_few_at_a_time
from rescind_reconciler.pacing import Pacing

_BATCH = 32


async def copy_policy(store: Store, pacing: Pacing, claim: Claim) -> None:
    await policies.enforce(store, claim.job.tenant)


async def review(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Close the matters that have lapsed, and wake the tasks whose wait is over."""
    partition, (_, tenant, intent, place) = claim.partition, claim.job
    awaits, _, cursor = place.partition(".")
    if awaits and not await _over(store, keys := store.intent(tenant, intent), awaits):
        stored = await store.read(partition, records.matter(keys, awaits))
        return moments.from_date(stored.record.expires) if stored and stored.record.expires else None
    spans = index.resume([waiting.span(intent, awaits)], cursor or None)
    batch = await store.read(partition, one(Members(partition.intents(tenant), spans, _BATCH), list))

    async def visit(entry: str) -> None:
        _, owner, awaited, task = entry.split("\0")
        if await _over(store, keys := store.intent(tenant, owner), awaited) and task:
            await _wake(store, keys, task, awaited)

    await a_few_at_a_time(visit, batch)
    if len(batch) == _BATCH:
        more = waiting.review(partition, tenant, store.now(), intent, awaits, index.cursor(batch[-1]))
        await store.commit(partition, Txn(writes=[more]))
    return None


async def undone(store: Store, pacing: Pacing, claim: Claim) -> None:
    """A compensation has committed, so the operation that it undoes is compensated."""
    keys, origin = store.intent(claim.job.tenant, claim.job.owner), system(claim.job.tenant)
    if by := await store.read(keys.partition, operations.operation(keys, claim.job.name)):
        load = partial(
            operation_actions.exhibit, store, keys, by.record.deciding.undoes, lambda record: record.deciding
        )
        await store.transact(keys.partition, load, partial(undo.undone, keys, origin, by.record), origin)


async def _over(store: Store, keys: IntentKeys, awaited: str) -> bool:
    if version := waiting.policy_in(awaited):
        return (
            await store.read(keys.partition, policy_records.in_force(keys.partition, keys.tenant))
        ).latest > version
    origin, matter = system(keys.tenant), records.matter(keys, awaited)
    while (stored := await store.read(keys.partition, matter)) and stored.record.state is RequestState.OPEN:
        outlook = await current.read(store, keys, records.outlook(keys, stored.record.scope))
        if (txn := rules.lapse(keys, origin, stored, outlook, store.now())) is None:
            return False
        await store.commit(keys.partition, txn)
    return True


async def _wake(store: Store, keys: IntentKeys, id: str, awaited: str) -> None:
    def decide(stored: Stored[tasks.Record] | None, now: int) -> Plan[None]:
        if stored is None or (stored.record.state, stored.record.awaits) != (TaskState.QUEUED, awaited):
            return Plan(None)
        return Plan(None, tasks.save(keys, stored, replace(stored.record, awaits="", due=now)))

    await store.transact(keys.partition, tasks.task(keys, id), decide, system(keys.tenant))
