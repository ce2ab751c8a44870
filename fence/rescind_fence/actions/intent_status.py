"""Works out an intent's status from the ledger on each read, since a stored one could be out of date."""

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions import current_state
from rescind_fence.model.intents import WITHDRAWALS, Intent, Status, StopKind
from rescind_fence.model.operations import State
from rescind_fence.records import fences, intent_marks, operations, receipts
from rescind_fence.records import intents as records
from rescind_fence.rules import receipts as receipt_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, together

_ALARMS = (Status.PARTIALLY_COMMITTED, Status.RECONCILIATION_REQUIRED)


async def intent(store: Store, keys: IntentKeys, number: int | None = None) -> Intent:
    query = together(
        records.state(keys, scopes.ROOT), records.numbered(keys, number), intent_marks.denial(keys)
    )
    state, (head, version), denial = await current_state.read(store, keys, query)
    query_marks = together(
        intent_marks.uptake(keys, version.version), intent_marks.final(keys, version.version)
    )
    uptake, final = await store.read(keys.partition, query_marks)
    shown = replace(records.view(keys, head, state.holds, version), taken_up=uptake)
    if shown.status is Status.SUPERSEDED:
        return shown
    if shown.status is not Status.ACTIVE:
        # Holds are in order of scope, so the whole intent's is first.
        hold = state.holds[0]
        if hold.kind not in WITHDRAWALS:
            return shown
        status = receipt_rules.cancelled_status(await store.read(keys.partition, receipts.tally(keys, hold)))
        return (
            replace(shown, status=status) if hold.kind is StopKind.CANCELLED or status in _ALARMS else shown
        )
    if denial and denial.policy == state.policy.latest and not fences.stale(state.fences, denial.version):
        waiting_for = f"another policy or another plan: {denial.message}"
        return replace(shown, status=Status.BLOCKED_BY_POLICY, waiting_for=waiting_for)
    stored = await store.read(keys.partition, operations.operation(keys, final)) if final else None
    if stored and stored.record.deciding.state is State.COMMITTED:
        return replace(shown, status=Status.COMMITTED, waiting_for="the result to be verified")
    return shown
