"""What one look at an attempt proves, and when to look again. Pure: time is an argument."""

from msgspec import Struct

from rescind_fence import limits, measures, timestamps
from rescind_fence.model.effect_checks import Reply
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import Absent, Evidence, Pending, State, Unknown
from rescind_fence.records import fences
from rescind_fence.records.ledger import Attempt
from rescind_fence.rules.evidence import Amendment, Exhibit
from rescind_fence.rules.gate import REPORT_GRACE
from rescind_fence.transactions.txn import Plan
from rescind_reconciler.pacing import Pacing

# Something that runs on after it was revoked is watched closely, however old it is.
_UNWANTED_PENDING_WAIT = 2_000


class Look(Struct, frozen=True):
    asked_at: int
    # None if no process that may answer for the effect did.
    reply: Reply | None


def unwanted(attempt: Attempt, exhibit: Exhibit) -> bool:
    """Its version was cancelled or replaced. A pause alone is no reason to abort anything."""
    return fences.stale(exhibit.fences, attempt.version) and not attempt.cleanup


def flag(case: Amendment, cause: Revocation, pacing: Pacing) -> Plan[None]:
    """Mark an attempt as a predecessor, and bring its examination forward."""
    attempt = case.attempt
    if attempt.open:
        grace = pacing.grace if unwanted(attempt, case.exhibit) else pacing.pause_grace
        may_report = attempt.state is State.IN_FLIGHT and not attempt.pending
        due = timestamps.from_date(cause.at) + (grace if may_report else 0)
        case.set(look_at=min(due, attempt.look_at or due), since=case.now)
    case.set(revoked_by=attempt.revoked_by or cause.epoch, swept=cause.epoch)
    plan = case.plan(None, None)
    assert plan.txn is not None
    plan.txn.measure(measures.CLASSIFICATION.since(cause.at, case.now))
    return plan


def conclude(case: Amendment, look: Look, pacing: Pacing) -> Plan[None]:
    before = case.attempt
    if before.state is State.IN_FLIGHT and not before.pending and case.now >= before.deadline + REPORT_GRACE:
        case.advance(State.AMBIGUOUS, None, "its worker did not report in time")
    obstacle = _weigh(case, look)
    if case.attempt.open:
        _keep_trying(case, look, obstacle, pacing)
    elif case.attempt.state is State.NOT_FOUND:
        _keep_watch(case, pacing)
    after = case.attempt
    news = (after.state, after.pending, after.aborted) != (before.state, before.pending, before.aborted)
    return case.plan(None, EventKind.EXAMINED if news else None)


def _weigh(case: Amendment, look: Look) -> str:
    """Apply what the look found. If it settled nothing, say what is being waited for."""
    attempt, effect, reply = case.attempt, case.attempt.effect, look.reply
    if reply and reply.aborted:
        case.set(aborted=True)
    if reply is None or reply.finding is None:
        if effect.checkable or _owes_abort(case):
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
            case.advance(State.NOT_FOUND, evidence)
        return "its timeout to pass, since it could still reach the target"
    if not isinstance(finding, Absent) and _retried(case):
        return "its retry to end"
    case.weigh(finding, evidence)
    if isinstance(finding, Pending):
        case.set(since=case.now)
    return "the target to finish"


def _keep_trying(case: Amendment, look: Look, obstacle: str, pacing: Pacing) -> None:
    attempt, now = case.attempt, case.now
    since, wanted = attempt.since or now, not unwanted(attempt, case.exhibit)
    hopeless = not (attempt.effect.checkable or _owes_abort(case) or (look.reply and look.reply.finding))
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
        case.advance(
            State.AMBIGUOUS, None, f"the target had started it; it was {aborted}, and not seen to end"
        )
        case.set(needs_person=True)
        due = None if hopeless else now + pacing.longest_wait
        obstacle = "a person" if hopeless else f"a person, or {obstacle}"
    elif attempt.pending:
        wait = pacing.backoff(now - attempt.admitted_at)
        due = now + (wait if wanted else min(wait, _UNWANTED_PENDING_WAIT))
    if due and not hopeless and look.asked_at < (settles_at := _settles_at(attempt)):
        due = min(due, settles_at)
    case.set(look_at=due, since=since, waiting_for=obstacle)


def _keep_watch(case: Amendment, pacing: Pacing) -> None:
    since = case.attempt.since or case.now
    later = case.record.attempts[case.attempt.number :]
    over = case.now - since >= pacing.watch or any(attempt.state is State.COMMITTED for attempt in later)
    case.set(look_at=None if over else case.now + pacing.backoff(case.now - since), since=since)


def _settles_at(attempt: Attempt) -> int:
    return attempt.deadline + timestamps.from_seconds(attempt.effect.settles_within)


def _owes_abort(case: Amendment) -> bool:
    attempt = case.attempt
    return (
        attempt.pending
        and attempt.effect.abortable
        and not attempt.aborted
        and unwanted(attempt, case.exhibit)
    )


def _retried(case: Amendment) -> bool:
    """What was found at the target may be a later attempt's doing, and so says nothing about this one."""
    later = case.record.attempts[case.attempt.number :]
    if case.attempt.open:
        return any(attempt.open for attempt in later)
    return any(attempt.state is not State.NOT_COMMITTED for attempt in later)
