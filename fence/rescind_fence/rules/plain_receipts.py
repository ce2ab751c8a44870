"""What a plain receipt may say of each operation, and of each approval that led to none."""

from rescind_fence import scopes
from rescind_fence.model import plain_lines
from rescind_fence.model.inbox import Approval, RequestState
from rescind_fence.model.intents import SUSPENSIONS, Revocation
from rescind_fence.model.operations import Reversibility
from rescind_fence.model.plain_lines import Verdict
from rescind_fence.model.plain_words import Action
from rescind_fence.records import intents
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.records.ledger import Attempt, Record


def action(
    record: Record, attempt: Attempt, sentence: str, undo: CleanupJob | None, has_arguments: bool
) -> Action:
    said = _verdict(attempt)
    if said is Verdict.DONE and record.undoing:
        said = Verdict.UNDO_FAILED if undo and undo.progress is Progress.FAILED else Verdict.UNDO_ASKED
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
    waits = approval.state is RequestState.OPEN and cause.kind in SUSPENSIONS and current
    return Verdict.AWAITS_APPROVAL if waits else Verdict.NOT_APPROVED


def overtaken(cause: Revocation, state: intents.State) -> bool:
    """Whether the stop is no longer what holds its scope."""
    holds = [*(fence.hold for fence in state.fences if fence.hold), *state.holds]
    of_group = cause.group, cause.generation
    return not any(
        hold.epoch == cause.epoch or (cause.group is not None and (hold.group, hold.generation) == of_group)
        for hold in holds
    )


def _verdict(it: Attempt) -> Verdict:
    return plain_lines.verdict(
        it.state, failed=it.failed, needs_person=it.needs_person, reversibility=it.effect.reversibility
    )
