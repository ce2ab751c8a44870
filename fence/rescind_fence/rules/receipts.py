"""From counts in the ledger to an outcome and a status."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.model.intents import Revocation, Status, StopKind
from rescind_fence.model.operations import OperationEntry, State
from rescind_fence.model.receipt_summary import summarise
from rescind_fence.model.receipts import LastCheckpoint, Outcome, Receipt, RunCounts
from rescind_fence.model.runs import Authority
from rescind_fence.records.ledger import BEING_CHECKED, FOR_A_PERSON, UNSETTLED, Bucket
from rescind_fence.records.receipts import Stage, Tally
from rescind_fence.records.runs import Mark, Run, RunState
from rescind_fence.wire import Page


def outcome(cause: Revocation, tally: Tally) -> Outcome:
    rows = (
        (tally.count(*FOR_A_PERSON), Outcome.RECONCILIATION_REQUIRED),
        (tally.count(*BEING_CHECKED), Outcome.PENDING),
        (tally.runs[RunState.BLOCKED], Outcome.BLOCKED),
        # An operation that was compensated did commit: a refund is not a rollback.
        (tally.count(Bucket.COMMITTED, Bucket.COMPENSATED), Outcome.COMMITTED_BEFORE_CANCEL),
        (
            tally.count(Bucket.COMMITTED_REVERSIBLE, Bucket.COMPENSATED_REVERSIBLE),
            Outcome.CANCELLED_AFTER_PARTIAL_WORK,
        ),
        (tally.unproven, Outcome.NO_EFFECT_FOUND),
        (cause.kind is StopKind.SUPERSEDED, Outcome.SUPERSEDED),
    )
    return next((found for fits, found in rows if fits), Outcome.CANCELLED_BEFORE_EXECUTION)


def cancelled_status(tally: Tally) -> Status:
    """The status of an intent whose cancel has this tally."""
    if tally.count(Bucket.PARTIAL):
        return Status.PARTIALLY_COMMITTED
    if tally.count(*FOR_A_PERSON):
        return Status.RECONCILIATION_REQUIRED
    live = tally.runs[RunState.RUNNING] + tally.runs[RunState.BLOCKED]
    if tally.count(*BEING_CHECKED) or live or tally.cleanups.pending:
        return Status.CANCELLING if tally.stage else Status.CANCEL_REQUESTED
    return Status.CANCELLED


def run_counts(runs: Mapping[RunState, int]) -> RunCounts:
    return RunCounts(
        total=sum(runs.values()),
        stopped=runs[RunState.ENDED],
        running=runs[RunState.RUNNING],
        blocked=runs[RunState.BLOCKED],
        lost=runs[RunState.LOST],
    )


def _last_checkpoint(held: Authority, mark: Mark) -> LastCheckpoint:
    return LastCheckpoint(held.run, held.mandate.task or None, mark.name, timestamps.to_date(mark.at))


def receipt(
    intent: str, cause: Revocation, tally: Tally, first: Page[OperationEntry], marked: Sequence[Run] = ()
) -> Receipt:
    settled = not tally.count(*UNSETTLED)
    facts = Receipt(
        intent=intent,
        outcome=outcome(cause, tally),
        summary="",
        cause=cause,
        # A revocation is stored by the transaction that raises its fence, and a fence never falls.
        fenced=not tally.observed,
        settled=settled,
        certain=settled and not tally.unproven,
        reconciled=tally.stage is Stage.FINISHED and not tally.count(*BEING_CHECKED),
        runs=run_counts(tally.runs),
        checkpoints=[_last_checkpoint(run.authority, run.mark) for run in marked if run.mark],
        dropped_tasks=tally.dropped_tasks,
        cleanups=tally.cleanups,
        counts={state: tally.count(*(b for b in Bucket if b.state is state)) for state in State},
        needs_person=tally.count(*FOR_A_PERSON),
        operations=first.items,
        cursor=first.cursor,
        incomplete=tally.incomplete,
        failed=tally.count(Bucket.FAILED),
        unfenced=tally.unfenced,
    )
    return replace(facts, summary=summarise(facts))
