"""What each change does to an intent: (state, request, time) in, a transaction out."""

from datetime import datetime

from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.model import intents as model
from rescind_fence.model.history import EventKind, Source
from rescind_fence.model.patches import Patch
from rescind_fence.records import budgets, intent_marks, recovery, task_queues
from rescind_fence.records import intents as records
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.transactions import IntentKeys, Plan, Txn, system

_PROMPT = 250
# Endings that leave a cancel nothing to stop.
_FINAL = (model.StopKind.COMPLETED, model.StopKind.ALREADY_SATISFIED, model.StopKind.UNACHIEVABLE)


def create(edit: Edit, request: model.Create) -> Plan[model.Intent]:
    if edit.state.head:
        hold = edit.fence.hold
        raise edit.conflict(f"already exists, and was {hold.describe()}" if hold else "already exists")
    edit.groups = request.groups
    edit.new_version(request.wanted)
    txn = edit.txn(EventKind.CREATED, **({"budget": request.budget} if request.budget else {}))
    txn.write(
        *budgets.allow(edit.keys, budgets.INTENT, request.budget),
        intent_marks.set_calls_marked(edit.keys, None),
    )
    return Plan(edit.view(), txn, remember=True)


def supersede(edit: Edit, request: model.Supersede) -> Plan[model.Intent]:
    _require_changeable(edit)
    return _replace(edit, request.wanted, EventKind.SUPERSEDED)


def amend(edit: Edit, patch: Patch) -> Plan[model.Intent]:
    _require_changeable(edit)
    return _replace(edit, patch.on(edit.head.current), EventKind.AMENDED)


def _replace(edit: Edit, wanted: model.Wanted, kind: EventKind) -> Plan[model.Intent]:
    edit.new_version(wanted)
    edit.revoke(model.StopKind.SUPERSEDED)
    # A block was about the old version, unless policy made it. A pause is someone's wish, and stays.
    if (hold := edit.fence.hold) and hold.kind is model.StopKind.BLOCKED and hold.source != Source.POLICY:
        edit.lift()
    return edit.plan(kind)


def _require_changeable(edit: Edit) -> None:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended()


def cancel(edit: Edit, leave_fence: bool) -> Plan[model.Revocation]:
    if not leave_fence:
        edit.require_intent()
    # Before the version is checked, so that repeating a cancel whose answer was lost is harmless.
    if edit.fence.hold and edit.fence.hold.kind is model.StopKind.CANCELLED:
        return Plan(edit.fence.hold)
    edit.require_version()
    for fence in edit.state.fences:
        if fence.hold and fence.hold.kind in _FINAL and not fence.hold.idle:
            return Plan(fence.hold)
    made = edit.withdraw(model.StopKind.CANCELLED)
    txn = edit.txn(EventKind.CANCEL_REQUESTED)
    if edit.state.head is None and edit.state.floor:
        # The id may be unknown because a loss took it, along with what it had done.
        txn.write(recovery.set_doubt(edit.keys, 0))
    return Plan(made, txn, remember=True)


def reopen(edit: Edit, request: model.Reopen) -> Plan[model.Intent]:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended(except_here=True)
    if not edit.fence.hold or edit.fence.hold.kind not in model.ENDINGS:
        raise edit.conflict(f"has not ended{_in_scope(edit)}, so there is nothing to reopen")
    # Kept, a deadline that has passed would end the intent again at once.
    deadline = edit.head.current.deadline
    passed = deadline is not None and timestamps.from_date(deadline) <= edit.now
    edit.new_version(replace(request.wanted, no_deadline=passed))
    if not edit.head.current.objective:
        raise edit.conflict("was cancelled before it was created, so reopening it needs an objective")
    edit.fence = replace(edit.fence, replaced_by=edit.fence.hold)
    edit.lift()
    return edit.plan(EventKind.REOPENED)


def pause(edit: Edit) -> Plan[model.Intent]:
    _require_changeable(edit)
    # Pausing again makes a new pause, which a resume meant for the old one cannot lift.
    return edit.plan(model.REVOKING_EVENTS[edit.revoke(model.StopKind.PAUSED).kind])


def require_no_other_hold(edit: Edit, kind: model.StopKind) -> None:
    """A deferral or a block ends in its own way, and would take with it any hold that it replaced."""
    _require_changeable(edit)
    if (hold := edit.fence.hold) and (hold.kind is not kind or hold.source == Source.POLICY != edit.source):
        raise edit.conflict(f"was {hold.describe()}, and having it {kind} would lift that; resume it first")


def defer(edit: Edit, until: datetime) -> Plan[model.Intent]:
    require_no_other_hold(edit, model.StopKind.DEFERRED)
    made = edit.revoke(model.StopKind.DEFERRED, until=edit.ahead("until", until))
    txn = edit.txn(EventKind.DEFERRED)
    timer = records.deferral(edit.keys, made.epoch)
    txn.write(timer.schedule(edit.keys.partition.jobs, timestamps.from_date(until)))
    return Plan(edit.view(), txn, remember=True)


def expire(keys: IntentKeys, state: records.State, now: int) -> Txn | None:
    """Cancel an intent whose deadline has passed."""
    change = model.Change(keys.id, reason="its deadline passed")
    edit = Edit(keys, system(keys.tenant), change, state, now)
    deadline = edit.head.current.deadline
    return cancel(edit, leave_fence=False).txn if deadline and timestamps.from_date(deadline) <= now else None


def resume(edit: Edit, request: model.Resume) -> Plan[model.Intent]:
    _require_changeable(edit)
    hold = edit.fence.hold
    if hold is None:
        elsewhere = next((h for h in edit.state.holds if h.kind in model.SUSPENSIONS), None)
        hint = f"; it was {elsewhere.describe()}" if elsewhere else ""
        raise edit.conflict(f"has no pause to lift{_in_scope(edit)}{hint}")
    if not meant(request.which, hold.epoch, hold, edit.now):
        raise edit.conflict(not_meant(hold))
    return lift(edit, hold)


def lift(edit: Edit, hold: model.Revocation) -> Plan[model.Intent]:
    edit.lift()
    txn = edit.txn(EventKind.RESUMED, pause=hold.epoch)
    txn.write(task_queues.wake(edit.keys.partition, edit.keys.tenant, edit.keys.id, edit.now))
    return Plan(edit.view(), txn, remember=bool(edit.ctx.request))


def meant(which: model.WhichPause, number: int, pause: model.Revocation, now: int) -> bool:
    if which.number is not None or which.issued_between is None:
        return which.number == number
    earliest, latest = which.issued_between
    # Only a resume that came straight here gets the benefit of the doubt about when it was issued.
    return timestamps.from_date(pause.at) <= (latest if now - earliest <= _PROMPT else earliest - 1)


def not_meant(pause: model.Revocation) -> str:
    return f"stays paused: it was {pause.describe()}, which is not the pause that this resume meant"


def _in_scope(edit: Edit) -> str:
    return f" in scope {edit.change.scope!r}" if edit.change.scope else " as a whole"
