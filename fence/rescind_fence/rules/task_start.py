"""Giving a task to a run. An offer grants nothing, so everything is checked here, for every attempt."""

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.model.budgets import pot_for
from rescind_fence.model.history import EventKind
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.model.runs import Mandate
from rescind_fence.model.tasks import Started, StartTask, TaskAttempt, TaskState
from rescind_fence.records import budgets, history, ownership, task_slots
from rescind_fence.records import tasks as records
from rescind_fence.rules import budgets as budget_rules
from rescind_fence.rules import runs, task_views
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Empty

_ATTEMPTS_SHOWN = 20


class StartSnapshot(Struct, frozen=True):
    opening: runs.OpenSnapshot
    stored: Stored[records.Record] | None
    arguments: records.Arguments
    # How many unsettled operations and clean-ups earlier attempts have left in the way.
    obstacles: int
    # The intent's exploration and execution pots.
    balances: list[budgets.PotBalance]


def start(
    keys: IntentKeys, ctx: RequestContext, request: StartTask, snapshot: StartSnapshot, now: int
) -> Plan[Started]:
    if (stored := snapshot.stored) is None:
        return Plan(_passed_over("there is no such task"))
    task, terms = stored.record, stored.record.terms
    resent = snapshot.opening.existing is not None
    if not resent and not _on_offer(task, request, now):
        return Plan(_passed_over("the offer has lapsed"))

    mandate = Mandate(task.id, terms.speculative, terms.effects, task.accounts)
    plan = runs.open_run(keys, ctx, request.run, snapshot.opening, now, mandate, terms.ceiling)
    opened, txn, arguments = plan.answer, plan.txn, snapshot.arguments.of(task)
    if txn is None:
        gone = None if task.run == ctx.request else _passed_over("the task has moved on").refusal
        shown = task_views.plain(keys.id, task, arguments)
        return Plan(Started(opened.authority, opened.intent, opened.refusal or gone, shown, task.failures))

    pot = pot_for(terms.speculative)
    if refusal := opened.refusal or budget_rules.shortfall([p for p in snapshot.balances if p.pot is pot]):
        # Back in its subqueue at once, where it is parked or dropped with the rest.
        back = txn if opened.refusal else Txn()
        back.include(_moved(keys, stored, task))
        return Plan(Started(refusal=refusal), back, remember=True)
    assert opened.authority is not None
    owner = ownership.of(task.id)
    if snapshot.obstacles:
        txn = _moved(keys, stored, replace(task, state=TaskState.BLOCKED))
        txn.write(ownership.review(keys, owner, now))
        txn.write(history.append(keys, ctx, now, EventKind.TASK_BLOCKED, opened.authority, task=task.id))
        return Plan(_passed_over("an earlier attempt has left something unsettled"), txn, remember=True)

    number = task.attempts[-1].number + 1 if task.attempts else 1
    attempt = TaskAttempt(number, ctx.request, task.version, timestamps.to_date(now))
    attempts = (*task.attempts, attempt)[-_ATTEMPTS_SHOWN:]
    running = replace(
        task, state=TaskState.RUNNING, run=ctx.request, slot=request.slot_until > 0, attempts=attempts
    )
    txn.include(_moved(keys, stored, running))
    # Or a subqueue that is now empty would come due with the offer's lapse, and look like new work.
    txn.write(task.subqueue(keys.id).retime(keys, no_sooner=now))
    txn.require(*budgets.affords(keys, (), pot))
    txn.require(*(Empty(keys.index, span) for span in ownership.obstacles(owner, task.version)))
    shown = task_views.plain(keys.id, running, arguments)
    return Plan(Started(opened.authority, opened.intent, None, shown, task.failures), txn)


def _on_offer(task: records.Record, request: StartTask, now: int) -> bool:
    same = (task.version, task.scope) == (request.run.version, request.run.scope)
    return same and task.state is TaskState.QUEUED and task.due <= now and not 0 < request.slot_until <= now


def _moved(keys: IntentKeys, stored: Stored[records.Record], after: records.Record) -> Txn:
    txn = records.save(keys, stored, after)
    txn.write(task_slots.unreserve(keys, after.terms.speculative, after.id))
    return txn


def _passed_over(why: str) -> Started:
    return Started(refusal=refuse(ReasonCode.ADMISSION_LAPSED, why))
