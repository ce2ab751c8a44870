"""What an ending does to an intent."""

from rescind_fence import scopes
from rescind_fence.model.intents import REVOKING_EVENTS, WITHDRAWALS, Intent, Remainder, StopKind
from rescind_fence.records import operations
from rescind_fence.records.ledger import CLEANUP_EPOCH, UNSETTLED
from rescind_fence.rules import intents
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.transactions import Plan


def end(
    edit: Edit, kind: StopKind, remainder: Remainder | None, run: str | None, unsettled: int
) -> Plan[Intent]:
    if kind is StopKind.BLOCKED:
        intents.require_no_other_hold(edit, kind)
        # The run that reports it stops with the rest, so that its task is there to be resumed.
        return edit.plan(REVOKING_EVENTS[edit.revoke(kind, remainder=remainder).kind])
    edit.require_intent()
    held = edit.fence.hold.kind if edit.fence.hold and not edit.fence.hold.idle else None
    if held is kind:
        return Plan(edit.view())
    edit.require_version()
    edit.require_not_ended(except_here=(held, kind) == (StopKind.CONDITIONALLY_COMPLETE, StopKind.COMPLETED))
    if kind in WITHDRAWALS:
        # Like a cancel, it cannot wait for what is in flight. The receipt accounts for that.
        return edit.plan(REVOKING_EVENTS[edit.withdraw(kind, run, remainder=remainder).kind])
    if unsettled:
        raise edit.conflict(f"cannot be complete while {unsettled} of its operations are unsettled")
    edit.revoke(kind, run, remainder=remainder)
    txn = edit.txn(REVOKING_EVENTS[kind])
    txn.require(*operations.none_in(edit.keys, UNSETTLED, scopes.ROOT, CLEANUP_EPOCH))
    return Plan(edit.view(), txn, remember=True)
