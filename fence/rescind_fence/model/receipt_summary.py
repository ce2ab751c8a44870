"""A receipt in plain words. It leads with what changed the world, and claims nothing unproven."""

from collections.abc import Sequence

from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import OperationEntry, State
from rescind_fence.model.receipts import GroupReceipt, Receipt, RunCounts
from rescind_fence.model.unfenced import ARCHIVED_TURNS, OBSERVE_ONLY

_NAMED = 3
_STATES = {
    State.COMMITTED: "{n} took effect: {names}.",
    State.PARTIAL: "{n} took effect in part, and a person must settle that: {names}.",
    State.COMPENSATED: "{n} took effect and was since undone or offset: {names}.",
    State.AMBIGUOUS: "The outcome of {n} is unknown, and it may have taken effect: {names}.",
    State.IN_FLIGHT: "{n} is in flight and may still take effect: {names}.",
    State.NOT_FOUND: "{n} was not found at the target, but could still land: {names}.",
}
_FAILED = "{n} failed with an error, and may have taken effect in part before that: {names}."
_RESUMED = "The pause has since been lifted, and this does not cover what followed. "
_PLURAL = {" was ": " were ", " is in ": " are in ", " it may ": " they may "}
# "Cancelled" would read as an outcome, which the request alone does not justify.
_REQUESTS = {
    StopKind.CANCELLED: "cancel",
    StopKind.SUPERSEDED: "change to version {version}",
    StopKind.PAUSED: "pause",
    StopKind.DEFERRED: "deferral",
    StopKind.COMPLETED: "completion",
    StopKind.CONDITIONALLY_COMPLETE: "conditional completion",
    StopKind.ALREADY_SATISFIED: "finding of 'already satisfied'",
    StopKind.UNACHIEVABLE: "finding of 'unachievable'",
    StopKind.BLOCKED: "block",
}


def summarise(receipt: Receipt) -> str:
    return _summary(receipt, receipt.operations)


def summarise_group(receipt: GroupReceipt, group: str) -> str:
    since = _since(receipt)
    if receipt.found_nothing:
        return f"No intent was there to stop{f'.{since}' if since else ': check the spelling.'}"
    part = "" if receipt.cause.group == group else f"This is the account of the group {group!r} alone. "
    covered = f"{part}It covers {_count(sum(receipt.outcomes.values()), 'intent')}"
    if receipt.ended_earlier:
        covered += f", of which {receipt.ended_earlier} had ended earlier"
    if receipt.already_ended:
        covered += f", and leaves out {receipt.already_ended} that had already ended with no effect"
    return f"{_RESUMED * receipt.resumed_since}{_summary(receipt, [])} {covered}.{since}"


def _since(receipt: GroupReceipt) -> str:
    counts = {"created": receipt.created_since, "reopened": receipt.reopened_since}
    later = " and ".join(f"{_count(count, 'intent')} {how}" for how, count in counts.items() if count)
    return later and f" This does not cover the later work of {later} since."


def _summary(receipt: Receipt | GroupReceipt, shown: Sequence[OperationEntry]) -> str:
    counts, cleanups = dict(receipt.counts), receipt.cleanups
    counts[State.AMBIGUOUS] -= receipt.failed
    sentences = [
        _about(template, counts[state], [op for op in shown if op.state is state and not op.failed])
        for state, template in _STATES.items()
        if counts[state]
    ]
    if receipt.failed:
        sentences.append(_about(_FAILED, receipt.failed, [op for op in shown if op.failed]))
    if observed := _observed(receipt):
        sentences.insert(0, observed)
    if ARCHIVED_TURNS in receipt.unfenced:
        sentences.append("This leaves out what was done in earlier turns, which have been archived.")
    if unfenced := [name for name in receipt.unfenced if name not in (OBSERVE_ONLY, ARCHIVED_TURNS)]:
        names = ", ".join(map(repr, unfenced[:_NAMED]))
        more = " and more" if len(unfenced) > _NAMED else ""
        sentences.append(f"What was done outside the gate is not known; the work had {names}{more}.")
    cleanup_counts = {
        "done": cleanups.done,
        "still to do": cleanups.pending,
        "failed, for a person to do": cleanups.failed,
    }
    if receipt.incomplete:
        sentences.append(
            "The store lost data, so this may leave out something that took effect: check the targets."
        )
    if isinstance(receipt, GroupReceipt) and receipt.archived:
        sentences.append(
            f"This leaves out what was done in {_count(receipt.archived, 'intent')} since archived."
        )
    if isinstance(receipt, GroupReceipt) and receipt.damaged:
        names = ", ".join(map(repr, receipt.damaged[:_NAMED]))
        more = " and more" if len(receipt.damaged) > _NAMED else ""
        sentences.append(f"What was done in {names}{more} is not known, since a stored record is damaged.")
    if receipt.cause.scope_unused:
        return " ".join([_unused(receipt.cause), *sentences])
    if not sentences:
        sentences.append(
            "Nothing took effect, clean-up aside." if any(cleanup_counts.values()) else "Nothing took effect."
        )
    if absent := counts[State.NOT_COMMITTED]:
        sentences.append(f"{_count(absent, 'operation')} did not take effect and never will.")
    if waits := dict.fromkeys(op.waiting_for for op in shown if op.waiting_for):
        sentences.append(f"Waiting for {'; '.join(list(waits)[:_NAMED])}.")
    sentences += [] if observed else _authority(receipt.cause, receipt.runs)
    if receipt.dropped_tasks:
        sentences.append(f"{_count(receipt.dropped_tasks, 'waiting task')} will not run.")
    if any(cleanup_counts.values()):
        sentences.append(
            f"Clean-up: {', '.join(f'{count} {how}' for how, count in cleanup_counts.items() if count)}."
        )
    return " ".join(sentences)


def _unused(cause: Revocation) -> str:
    """That nothing took effect would reassure somebody who had mistyped the scope."""
    request = _REQUESTS[cause.kind].format(version=cause.version)
    return (
        f"NO work was stopped by the {request}, since none had used the scope {cause.scope!r}: "
        "check its spelling. Work in other scopes was not touched."
    )


def _observed(receipt: Receipt | GroupReceipt) -> str:
    if isinstance(receipt, Receipt):
        what = "" if receipt.fenced else "This work was"
    else:
        what = f"The work of {_count(receipt.observed, 'intent')} was" if receipt.observed else ""
    return what and f"{what} observe-only, and was NOT FENCED: it was not stopped, and may go on."


def _whole(cause: Revocation) -> str:
    return f" in the group {cause.group!r}" if cause.group else " in the tenant"


def _about(template: str, count: int, shown: Sequence[OperationEntry]) -> str:
    if count > 1:
        for singular, plural in _PLURAL.items():
            template = template.replace(singular, plural)
    names = [f"{op.effect} {op.key!r}" + f" ({op.detail[:80]!r})" * op.failed for op in shown[:_NAMED]]
    if not names:
        template = template.replace(": {names}", "")
    rest = f" and {count - len(names)} more" if count > len(names) else ""
    return template.format(n=_count(count, "operation"), names=", ".join(names) + rest)


def _authority(cause: Revocation, runs: RunCounts) -> list[str]:
    request = _REQUESTS[cause.kind].format(version=cause.version)
    where = cause.where() if cause.group is None else _whole(cause)
    sentences = [f"The {request} by {cause.actor!r} has fenced all earlier work{where}."]
    if cause.turn:
        request = f"{'stop' if cause.stops_turn else request} by {cause.actor!r}"
        request = "next message" if cause.kind is StopKind.SUPERSEDED else request
        request = "conversation's idle ending" if cause.closes_idle_turn else request
        sentences = [
            f"This is the account of turn {cause.turn.number} alone, which the {request} has fenced."
        ]
    if cause.idle:
        sentences = ["The conversation ended when it had been idle, and a later message reopens it."]
    elif cause.kind is StopKind.COMPLETED:
        sentences.append("The intent stays completed; a cancel has nothing left to stop.")
    if runs.total:
        others = {
            "not yet seen to stop": runs.running,
            "told but still going": runs.blocked,
            "out of contact": runs.lost,
        }
        rest = "".join(f", {count} {how}" for how, count in others.items() if count)
        sentences.append(f"{runs.stopped} of {_count(runs.total, 'run')} stopped{rest}.")
    return sentences


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
