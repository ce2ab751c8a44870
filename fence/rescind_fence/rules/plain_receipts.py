"""What a plain receipt may say of each operation, and of each approval that led to none."""

from rescind_fence import scopes
from rescind_fence.model import plain_lines
from rescind_fence.model.inbox import Approval
from rescind_fence.model.intents import SUSPENSIONS, Revocation
from rescind_fence.model.operations import Reversibility
from rescind_fence.model.plain_lines import Verdict
from rescind_fence.model.plain_words import Action
from rescind_fence.records import intents
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.transactions import Stored

# An undo's job, and its own operation.
Undoing = tuple[Stored[CleanupJob] | None, Stored[Record] | None]


def action(
    record: Record, attempt: Attempt, sentence: str, undo: Undoing | None, has_arguments: bool
) -> Action:
    said = _verdict(attempt)
    if said is Verdict.DONE and record.undoing:
        job, tried = undo or (None, None)
        said = Verdict.UNDO_ASKED
        if job and job.record.progress is Progress.FAILED:
            said = plain_lines.given_up(tried.record.deciding.state if tried else None)
    if said is Verdict.NOT_DONE and _verdict(record.deciding) is not Verdict.NOT_DONE:
        said = Verdict.TRIED_AGAIN
    return Action(said, attempt.effect.name, sentence, may_undo(record, attempt) and has_arguments)


def may_undo(record: Record, attempt: Attempt) -> bool:
    """An undo would be accepted now, as long as its arguments have not been erased."""
    effect = attempt.effect
    possible = effect.compensable and effect.reversibility is not Reversibility.IRREVERSIBLE
    landed = _verdict(attempt) is _verdict(record.deciding) is Verdict.DONE
    return possible and landed and not (record.undoing or record.duplicated)


def covers(cause: Revocation, approval: Approval) -> bool:
    """It was asked for by the work that this receipt is of."""
    first = cause.turn.version if cause.turn else 0
    last = cause.version if cause.kind in SUSPENSIONS else cause.ends_versions_through
    within = scopes.covers(cause.scope, approval.scope) and first <= approval.version <= last
    return within and approval.at <= cause.at and not (approval.aftermath or approval.used)


def unapproved(cause: Revocation, approval: Approval, state: intents.State) -> Verdict:
    """For an approval whose key the ledger does not have. Only a suspension leaves it open."""
    current = state.head is not None and state.head.current.version == approval.version
    pending = plain_lines.PENDING.get(approval.state) if cause.kind in SUSPENSIONS and current else None
    return pending or Verdict.NOT_APPROVED


def overtaken(cause: Revocation, state: intents.State) -> bool:
    """Whether the stop is no longer what holds its scope."""
    return not any(hold.epoch == cause.epoch or hold.is_group_stop(cause) for hold in _holds(state))


def stopped_again(cause: Revocation, state: intents.State) -> bool:
    return any(hold.at >= cause.at for hold in _holds(state)) and overtaken(cause, state)


def _holds(state: intents.State) -> list[Revocation]:
    return [*(fence.hold for fence in state.fences if fence.hold), *state.holds]


def _verdict(it: Attempt) -> Verdict:
    return plain_lines.verdict(
        it.state,
        failed=it.failed,
        needs_person=it.needs_person,
        was_partial=it.was_partial,
        reversibility=it.effect.reversibility,
    )
