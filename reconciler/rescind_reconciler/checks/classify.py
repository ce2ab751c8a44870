"""What one look at an attempt proves, and when to look again. Pure: time is an argument."""

from msgspec import Struct

from rescind_fence import limits, measures, timestamps
from rescind_fence.model.effect_checks import Reply
from rescind_fence.model.findings import Absent, Pending, Unknown
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import Evidence, State
from rescind_fence.records import fences
from rescind_fence.records.ledger import Attempt
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.rules.gate import REPORT_GRACE
from rescind_fence.transactions import Plan
from rescind_reconciler.pacing import Pacing

# Something that runs on after it was revoked is watched closely, however old it is.
_UNWANTED_PENDING_WAIT = 2_000


class Look(Struct, frozen=True):
    asked_at: int
    # None if no process that may answer for the effect did.
    reply: Reply | None


def unwanted(attempt: Attempt, snapshot: OperationSnapshot) -> bool:
    """Its version was cancelled or replaced. A pause alone is no reason to abort anything."""
    return fences.stale(snapshot.fences, attempt.version) and not (attempt.cleanup or attempt.observed)


def flag(update: AttemptUpdate, cause: Revocation, pacing: Pacing) -> Plan[None]:
    """Mark an attempt as a predecessor, and bring its examination forward."""
    attempt = update.attempt
    # A seal could shut out a call of observe-only work, which no stop may touch.
    if attempt.open and not attempt.observed:
        grace = pacing.grace if unwanted(attempt, update.snapshot) else pacing.pause_grace
        may_report = attempt.state is State.IN_FLIGHT and not attempt.pending
        due = timestamps.from_date(cause.at) + (grace if may_report else 0)
        update.set(look_at=min(due, attempt.look_at or due), since=update.now)
    update.set(revoked_by=attempt.revoked_by or cause.epoch, swept=cause.epoch)
    plan = update.plan(None, None)
    assert plan.txn is not None
    plan.txn.measure(measures.CLASSIFICATION.since(cause.at, update.now))
    return plan


def conclude(update: AttemptUpdate, look: Look, pacing: Pacing) -> Plan[None]:
    before = update.attempt
    if (
        before.state is State.IN_FLIGHT
        and not before.pending
        and update.now >= before.deadline + REPORT_GRACE
    ):
        update.advance(State.AMBIGUOUS, None, "its worker did not report in time")
    obstacle = _apply_look(update, look)
    if update.attempt.open:
        _keep_trying(update, look, obstacle, pacing)
    elif update.attempt.state is State.NOT_FOUND:
        _keep_watch(update, pacing)
    after = update.attempt
    news = (after.state, after.pending, after.aborted) != (before.state, before.pending, before.aborted)
    return update.plan(None, EventKind.EXAMINED if news else None)


def _apply_look(update: AttemptUpdate, look: Look) -> str:
    """Apply what the look found. If it settled nothing, say what is being waited for."""
    attempt, effect, reply = update.attempt, update.attempt.effect, look.reply
    if reply and reply.aborted:
        update.set(aborted=True)
    if reply is None or reply.finding is None:
        if effect.checkable or _owes_abort(update):
            verb = "check" if effect.checkable else "abort"
            return f"a process that can {verb} the effect {effect.name!r} on the target {effect.target!r}"
        return (
            "the target to finish, which a person must confirm" if attempt.pending else "its worker's report"
        )
    finding = reply.finding
    if isinstance(finding, Unknown):
        return limits.clip(
            f"the target to answer ({finding.detail})" if finding.detail else "the target to answer"
        )
    # Whatever a reply claims, it is no report and no person's word.
    evidence = Evidence.SEALED if reply.evidence is Evidence.SEALED else Evidence.PROBED
    if isinstance(finding, Absent) and evidence is Evidence.PROBED:
        if look.asked_at >= _settles_at(attempt):
            update.advance(State.NOT_FOUND, evidence)
        return "its timeout to pass, since it could still reach the target"
    if not isinstance(finding, Absent) and _retried(update):
        return "its retry to end"
    update.apply_finding(finding, evidence)
    if isinstance(finding, Pending):
        update.set(since=update.now)
    return "the target to finish"


def _keep_trying(update: AttemptUpdate, look: Look, obstacle: str, pacing: Pacing) -> None:
    attempt, now = update.attempt, update.now
    since, wanted = attempt.since or now, not unwanted(attempt, update.snapshot)
    hopeless = not (attempt.effect.checkable or _owes_abort(update) or (look.reply and look.reply.finding))
    due: int | None = now + pacing.backoff(now - since)
    if attempt.state is State.IN_FLIGHT and not attempt.pending:
        # Its worker may yet report. Stopping at the deadline keeps the receipt from lagging the truth.
        wait = pacing.longest_wait if hopeless else pacing.backoff(now - since)
        due = min(now + wait, attempt.deadline + REPORT_GRACE)
    elif hopeless and attempt.pending and wanted:
        # The next revocation's sweep will bring it back.
        due = None
    elif hopeless or now - since >= pacing.patience:
        aborted = "aborted" if attempt.aborted else "not aborted"
        update.advance(
            State.AMBIGUOUS, None, f"the target had started it; it was {aborted}, and not seen to end"
        )
        update.set(needs_person=True)
        due = None if hopeless else now + pacing.longest_wait
        obstacle = "a person" if hopeless else f"a person, or {obstacle}"
    elif attempt.pending:
        wait = pacing.backoff(now - attempt.admitted_at)
        due = now + (wait if wanted else min(wait, _UNWANTED_PENDING_WAIT))
    if due and not hopeless and look.asked_at < (settles_at := _settles_at(attempt)):
        due = min(due, settles_at)
    update.set(look_at=due, since=since, waiting_for=obstacle)


def _keep_watch(update: AttemptUpdate, pacing: Pacing) -> None:
    since = update.attempt.since or update.now
    later = update.record.attempts[update.attempt.number :]
    over = update.now - since >= pacing.watch or any(attempt.state is State.COMMITTED for attempt in later)
    update.set(look_at=None if over else update.now + pacing.backoff(update.now - since), since=since)


def _settles_at(attempt: Attempt) -> int:
    return attempt.deadline + timestamps.from_seconds(attempt.effect.settles_within)


def _owes_abort(update: AttemptUpdate) -> bool:
    attempt = update.attempt
    can_abort = attempt.pending and attempt.effect.abortable and not attempt.aborted
    return can_abort and unwanted(attempt, update.snapshot)


def _retried(update: AttemptUpdate) -> bool:
    """What was found at the target may be a later attempt's doing, and so says nothing about this one."""
    later = update.record.attempts[update.attempt.number :]
    if update.attempt.open:
        return any(attempt.open for attempt in later)
    return any(attempt.state is not State.NOT_COMMITTED for attempt in later)
