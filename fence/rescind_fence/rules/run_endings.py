"""How a run's stop and its end are recorded. Its task follows in the same transaction."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import measures, timestamps
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import SUSPENSIONS, Revocation
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.model.runs import Ending, Learned, Opened, RunNews, RunOutcome
from rescind_fence.records import history, intent_marks, intents
from rescind_fence.records import runs as records
from rescind_fence.records.runs import Run, RunState
from rescind_fence.rules import runs as rules
from rescind_fence.rules import task_lifecycle
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Append

_NOTED = 8


class RunSnapshot(Struct, frozen=True):
    """A run, the intent's epoch, the first revocation to have fenced the run, and the task that it holds."""

    stored: Stored[Run] | None
    epoch: int = 0
    revoked_by: Revocation | None = None
    task: task_lifecycle.TaskSnapshot | None = None


def tell(
    keys: IntentKeys, ctx: RequestContext, news: list[RunNews], found: list[RunSnapshot], now: int
) -> Plan[list[Revocation | None]]:
    """News of any number of one intent's runs, as one transaction."""
    plans = [
        _close(keys, ctx, item, item.run_outcome, snapshot, now)
        if item.run_outcome
        else Plan(None, _note(keys, ctx, item, snapshot, now))
        for item, snapshot in zip(news, found, strict=True)
    ]
    txn = Txn()
    for plan in plans:
        txn.include(plan.txn or Txn())
    return Plan([plan.answer for plan in plans], txn if txn.writes else None)


def lose(keys: IntentKeys, ctx: RequestContext, found: RunSnapshot, now: int) -> Plan[None]:
    """Record that a run's lease has expired."""
    if found.stored is None or not (run := found.stored.record).live:
        return Plan(None)
    return Plan(None, _end(keys, ctx, found, run, RunOutcome(Ending.LEASE_LOST), RunState.LOST, now))


def block(keys: IntentKeys, ctx: RequestContext, found: RunSnapshot, now: int) -> Plan[None]:
    """Record that a run's stop window has passed."""
    if found.stored is None or (run := found.stored.record).state is not RunState.RUNNING:
        return Plan(None)
    txn = records.save(keys, found.stored, replace(run, state=RunState.BLOCKED))
    txn.require(intents.at_epoch(keys, found.epoch))
    txn.write(_event(keys, ctx, now, EventKind.RUN_BLOCKED, run))
    txn.measure(measures.BLOCKED.of())
    if found.task:
        txn.include(task_lifecycle.overdue(keys, found.task, now))
    return Plan(None, txn)


def _note(keys: IntentKeys, ctx: RequestContext, news: RunNews, found: RunSnapshot, now: int) -> Txn | None:
    if found.stored is None or news.learned is None:
        return None
    run = rules.held_by(ctx, found.stored.record)
    if run.knows_revoked and not run.live and news.window_seconds is not None:
        # An acknowledgement can arrive after the ending, which has said the same.
        return None
    if not found.revoked_by or news.window_seconds is None:
        if news.learned.epoch in run.noted:
            return None
        txn = records.save(keys, found.stored, replace(run, noted=(*run.noted, news.learned.epoch)[-_NOTED:]))
        txn.include(_learned(keys, ctx, now, run, news.learned, None))
        return txn

    window = records.stop_window(keys, run.authority.run)
    overdue = now + timestamps.from_seconds(news.window_seconds)
    if run.knows_revoked:
        # Its effects ended before their timeouts, so the window began sooner than it had said.
        return Txn(writes=[window.bring_forward(keys.partition.jobs, overdue)])
    txn = records.save(keys, found.stored, replace(run, knows_revoked=True))
    txn.include(_learned(keys, ctx, now, run, news.learned, found.revoked_by))
    if run.live:
        txn.write(window.schedule(keys.partition.jobs, overdue))
    if found.task:
        txn.include(task_lifecycle.acknowledged(keys, found.task))
    return txn


def _close(
    keys: IntentKeys, ctx: RequestContext, news: RunNews, outcome: RunOutcome, found: RunSnapshot, now: int
) -> Plan[Revocation | None]:
    if found.stored is None:
        # Its opener gave up waiting, and the open may yet arrive.
        given_up = Opened(refusal=refuse(ReasonCode.RUN_ENDED, "the run was closed before it opened"))
        in_advance = ctx.answer_in_advance(keys.partition, news.name.run, given_up)
        return Plan(None, Txn([records.unchanged(keys, news.name.run, None)], [in_advance]))
    run, cause = rules.held_by(ctx, found.stored.record), found.revoked_by
    if run.state is RunState.ENDED:
        return Plan(cause if run.ended_at_epoch else None)
    if outcome.ending is Ending.ABANDONED and not run.live:
        return Plan(cause)
    fenced = cause and cause.run != run.authority.run and not run.authority.mandate.observed
    if cause and fenced and outcome.ending is Ending.FINISHED:
        # A task that a pause let finish has finished. Nothing else that was fenced is a success.
        outcome = outcome if found.task and cause.kind in SUSPENSIONS else RunOutcome(Ending.STOPPED)
    txn = Txn()
    if news.learned and not run.knows_revoked:
        txn.include(_learned(keys, ctx, now, run, news.learned, cause))
        run = replace(run, knows_revoked=True)
    state = RunState.LOST if outcome.ending is Ending.ABANDONED else RunState.ENDED
    txn.include(_end(keys, ctx, found, run, outcome, state, now))
    return Plan(cause, txn)


def _end(
    keys: IntentKeys,
    ctx: RequestContext,
    found: RunSnapshot,
    run: Run,
    outcome: RunOutcome,
    state: RunState,
    now: int,
) -> Txn:
    cause = found.revoked_by
    # A lost run that turns up again left the intent when it was lost.
    left_at = run.ended_at_epoch if not run.live else found.epoch if cause else 0
    ended = replace(run, state=state, ended_at_epoch=left_at, ending=outcome.ending)
    txn = records.save(keys, found.stored, replace(ended, owes_briefing=outcome.owes_briefing))
    txn.require(intents.at_epoch(keys, found.epoch))
    # The kind of error alone: its text may hold values, which the history never does.
    failed = outcome.error and outcome.ending is Ending.FAILED
    details = {"error": outcome.error.partition(":")[0]} if failed else {}
    if cause and run.live and cause.run != run.authority.run:
        txn.write(intent_marks.set_last_activity(keys, now))
        txn.measure(measures.WASTED.since(cause.at, now, outcome.ending))
    if run.mark:
        details["checkpoint"] = run.mark.name
    if found.task:
        completed = cause is not None and cause.run == run.authority.run
        details["state"], followed = task_lifecycle.ended(keys, found.task, outcome, completed, now)
        txn.include(followed)
    txn.write(_event(keys, ctx, now, EventKind.RUN_ENDED, run, outcome.ending, **details))
    return txn


def _learned(
    keys: IntentKeys, ctx: RequestContext, now: int, run: Run, learned: Learned, cause: Revocation | None
) -> Txn:
    """With a cause, this is the run acknowledging its own stop."""
    reason = "" if cause is None else "pausing" if cause.kind in SUSPENSIONS else "cancelling"
    details: dict[str, Any] = {"revocation": learned.epoch or (cause.epoch if cause else 0)}
    details |= {"via": learned.via, "learned_at": timestamps.to_date(learned.at)}
    details |= {} if learned.epoch else {"of_group": True}
    txn = Txn(writes=[_event(keys, ctx, now, EventKind.RUN_LEARNED, run, reason, **details)])
    if cause:
        txn.measure(measures.PROPAGATION.since(cause.at, min(learned.at, now), learned.via))
    return txn


def _event(
    keys: IntentKeys,
    ctx: RequestContext,
    now: int,
    kind: EventKind,
    run: Run,
    reason: str = "",
    **details: Any,
) -> Append:
    return history.append(
        keys, ctx, now, kind, run.authority, reason, **rules.named(run.authority), **details
    )
