"""From a full receipt to a plain one. What it claims of the whole comes from the receipt's own counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rescind_fence.model.intents import SUSPENSIONS, Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.model.plain_lines import PENDING, Verdict, line
from rescind_fence.model.plain_receipts import PlainReceipt
from rescind_fence.model.receipts import GroupReceipt, Receipt
from rescind_fence.model.unfenced import ARCHIVED_TURNS, OBSERVE_ONLY

_STANDING = (Verdict.DONE, Verdict.UNDO_ASKED, Verdict.UNDO_FAILED, Verdict.UNDO_UNKNOWN)
_UNDONE = (Verdict.REVERSED, Verdict.OFFSET, Verdict.PART_UNDONE)
_DONE = (*_STANDING, *_UNDONE)
# Something happened, and just what is not known. They are listed as both.
_BOTH = (Verdict.REPEATED, Verdict.PARTIAL)
_UNKNOWN = (Verdict.FOR_A_PERSON, Verdict.AMBIGUOUS, Verdict.IN_FLIGHT, Verdict.FAILED, Verdict.NOT_FOUND)
_NOT_DONE = (Verdict.NOT_DONE, Verdict.TRIED_AGAIN)
# The ledger has no operation for these, so the receipt does not count them.
_NEVER_BEGUN = (Verdict.STOPPED, Verdict.NOT_APPROVED, *PENDING.values())
_BECAME = {
    StopKind.CANCELLED: "was stopped",
    StopKind.SUPERSEDED: "was given new instructions",
    StopKind.PAUSED: "was paused",
    StopKind.DEFERRED: "was put off until later",
    StopKind.COMPLETED: "was marked as finished",
    StopKind.CONDITIONALLY_COMPLETE: "was marked as finished but for one step",
    StopKind.ALREADY_SATISFIED: "was ended as no longer needed",
    StopKind.UNACHIEVABLE: "was ended as not possible",
    StopKind.BLOCKED: "was held up",
}


class Action(NamedTuple):
    """An operation to be named in a plain receipt, or a call that never became one."""

    verdict: Verdict
    effect: str
    sentence: str = ""
    undoable: bool = False


class Listing(NamedTuple):
    actions: Sequence[Action] = ()
    # Every operation that happened, or every one that did not, is among them.
    all_done: bool = False
    all_not_done: bool = False
    # There were more calls that never began than could be looked at.
    more_never_begun: bool = False
    # The stop has since been lifted or replaced.
    overtaken: bool = False
    # A later stop holds the work now.
    stopped_again: bool = False
    erased: bool = False


def plain(receipt: Receipt | GroupReceipt, listing: Listing | None = None) -> PlainReceipt:
    """With no listing, it gives counts alone."""
    listing = listing or Listing()
    fenced = receipt.fenced if isinstance(receipt, Receipt) else not receipt.observed
    done, not_done, unknown = _done(receipt, listing), _not_done(receipt, listing), _unknown(receipt, listing)
    undoable, notes = _undoable(receipt, listing), _notes(receipt, listing, fenced)
    headline = _no_such_work(receipt) or f"{_became(receipt, fenced)} {_overall(receipt, bool(done))}"
    sections = {
        "What was done": done,
        "What was not done": not_done,
        "What is not known": unknown,
        "What can be undone": undoable,
        "Please note": notes,
    }
    blocks = ("\n- ".join([f"{heading}:", *lines]) for heading, lines in sections.items() if lines)
    text = "\n\n".join([headline, *blocks])
    flags = fenced, receipt.settled, receipt.certain, receipt.needs_person
    return PlainReceipt(text, headline, done, not_done, unknown, undoable, notes, *flags)


def _no_such_work(receipt: Receipt | GroupReceipt) -> str:
    """That nothing had been done would reassure somebody who had mistyped a name."""
    if isinstance(receipt, GroupReceipt):
        return "NO work was stopped, since there was none under that name." * receipt.found_nothing
    unused = receipt.cause.scope_unused
    return "NO work was stopped, since none had run in the part that was named." if unused else ""


def _became(receipt: Receipt | GroupReceipt, fenced: bool) -> str:
    cause = receipt.cause
    if not fenced:
        which = "This work" if isinstance(receipt, Receipt) else "Some of this work"
        return f"{which} was only being watched, so it was NOT stopped, and it may go on."
    when = f"on {cause.at.day} {cause.at:%B %Y at %H:%M} UTC"
    if cause.turn:
        halted = cause.kind in SUSPENSIONS or (cause.stops_turn and not cause.closes_idle_turn)
        return f"Work on this message {_BECAME[cause.kind] if halted else 'had ended'} {when}."
    if isinstance(receipt, GroupReceipt) and _all_had_ended(receipt):
        return f"This work had already ended {when}."
    if cause.idle:
        return f"This conversation was closed {when}, after it had gone quiet."
    return f"{'One part of this work' if cause.scope else 'This work'} {_BECAME[cause.kind]} {when}."


def _all_had_ended(group: GroupReceipt) -> bool:
    return sum(group.outcomes.values()) == group.ended_earlier and not (group.archived or group.damaged)


def _overall(receipt: Receipt | GroupReceipt, any_done: bool) -> str:
    where = " for it" if receipt.cause.turn else " in that part" if receipt.cause.scope else ""
    if not receipt.certain and any_done:
        return f"Something had been done{where}, and not everything is known."
    if not receipt.certain:
        return f"It is not known whether anything had been done{where}."
    if any_done:
        return f"Something had been done{where} by then."
    aside = ", apart from tidying up" if _tidying(receipt) else ""
    return f"Nothing had been done{where} by then{aside}."


def _done(receipt: Receipt | GroupReceipt, listing: Listing) -> list[str]:
    listed = _having(listing, *_BOTH, *_DONE)
    total = sum(receipt.counts[state] for state in (State.COMMITTED, State.PARTIAL, State.COMPENSATED))
    if (rest := total - len(listed)) <= 0 or (listed and listing.all_done):
        return _lines(listed)
    partly = receipt.counts[State.PARTIAL] > len(_having(listing, Verdict.PARTIAL))
    undone = receipt.counts[State.COMPENSATED] - len(_having(listing, *_UNDONE))
    more = f"{_actions(rest, listed)} happened{', in whole or in part' if partly else ''}."
    if undone > 0:
        more += f" {undone} of those {'was' if undone == 1 else 'were'} later undone or offset."
    return [*_lines(listed), more]


def _not_done(receipt: Receipt | GroupReceipt, listing: Listing) -> list[str]:
    listed = _having(listing, *_NOT_DONE)
    lines = _lines(_guarded(it, listing) for it in listed)
    if (rest := receipt.counts[State.NOT_COMMITTED] - len(listed)) > 0 and not listing.all_not_done:
        lines.append(f"{_actions(rest, listed)} did not happen at that time.")
    # If records were lost, the lack of one proves nothing.
    if not receipt.incomplete and (never_begun := _having(listing, *_NEVER_BEGUN)):
        lines += _lines(_guarded(it, listing) for it in never_begun)
        lines += ["There may be other steps that did not go ahead."] * listing.more_never_begun
    if receipt.dropped_tasks:
        lines.append(f"{_count(receipt.dropped_tasks, 'waiting task')} will not be run.")
    return lines


def _guarded(action: Action, listing: Listing) -> Action:
    """A retry may have another key. Unless that is ruled out, the line speaks of this one call alone."""
    alike = (
        it.effect == action.effect
        and (it.sentence == action.sentence or not (it.sentence and action.sentence))
        for it in _having(listing, *_BOTH, *_DONE, *_UNKNOWN)
    )
    if action.verdict in PENDING.values() or (listing.all_done and not any(alike)):
        return action
    # With just a name to go by, the other call may be of another order, and no retry.
    return action._replace(verdict=Verdict.ONE_ATTEMPT if action.sentence else Verdict.ONE_OF_ITS_KIND)


def _undoable(receipt: Receipt | GroupReceipt, listing: Listing) -> list[str]:
    lines = _lines(it._replace(verdict=Verdict.UNDOABLE) for it in listing.actions if it.undoable)
    unlisted = receipt.counts[State.COMMITTED] > len(_having(listing, *_STANDING, Verdict.REPEATED))
    if unlisted and not (listing.all_done or (isinstance(receipt, Receipt) and receipt.archived_at)):
        lines.append("This does not say whether the actions that are only counted can be undone.")
    return lines


def _unknown(receipt: Receipt | GroupReceipt, listing: Listing) -> list[str]:
    lines, listed = _lines(_having(listing, *_BOTH, *_UNKNOWN)), _having(listing, *_UNKNOWN)
    total = sum(receipt.counts[state] for state in (State.AMBIGUOUS, State.IN_FLIGHT, State.NOT_FOUND))
    if (rest := total - len(listed)) > 0:
        lines.append(f"It is not known whether {_actions(rest, listed)} happened.")
    group = receipt if isinstance(receipt, GroupReceipt) else None
    gaps = {
        "Someone needs to check some actions that are not listed here.": (
            receipt.needs_person > len(_having(listing, *_BOTH, Verdict.FOR_A_PERSON))
        ),
        "More may have happened, since the work was free to carry on.": OBSERVE_ONLY in receipt.unfenced,
        "More may have happened, since the work could also act in ways that are not recorded.": (
            set(receipt.unfenced) - {OBSERVE_ONLY, ARCHIVED_TURNS}
        ),
        "More may have happened, since some records were lost or cannot be read.": (
            receipt.incomplete or (group and group.damaged)
        ),
        "More may have happened in older work, whose records have been put away.": (
            ARCHIVED_TURNS in receipt.unfenced or (group and group.archived)
        ),
    }
    lines += [words for words, applies in gaps.items() if applies]
    return lines or ([] if receipt.certain else ["More may have happened than is listed here."])


def _notes(receipt: Receipt | GroupReceipt, listing: Listing, fenced: bool) -> list[str]:
    cleanups, contained = receipt.cleanups, fenced and not receipt.unfenced
    group = receipt if isinstance(receipt, GroupReceipt) else None
    notes = {
        "Some of the work has not yet been seen to stop"
        + (", but it cannot start any new action." if contained else "."): (
            fenced and (receipt.runs.running or receipt.runs.blocked)
        ),
        f"Tidying up: {_count(cleanups.done, 'step')} finished.": cleanups.done,
        f"Tidying up: {_count(cleanups.pending, 'step')} still to do.": cleanups.pending,
        f"Tidying up: {_count(cleanups.failed, 'step')} failed, for someone to finish.": cleanups.failed,
        "The details have been put away, so only the numbers are given.": (
            isinstance(receipt, Receipt) and receipt.archived_at
        ),
        "The details have been erased, so steps are only named, and any undoing must be done by hand.": (
            listing.erased
        ),
        "This leaves out work that had already ended.": group and group.already_ended,
        "Some of this work had already ended, and what it did is included.": (
            group and group.ended_earlier and not _all_had_ended(group)
        ),
        "Some work has since been started or restarted, and this does not cover it.": (
            group and (group.created_since or group.reopened_since)
        ),
        "The pause has since been lifted, and this does not cover what followed.": (
            group and group.resumed_since
        ),
        "The name may be wrong, and the work that was meant may still be going on.": _no_such_work(receipt),
    }
    return [*_not_covered(receipt.cause, listing), *(words for words, on in notes.items() if on)]


def _not_covered(cause: Revocation, listing: Listing) -> list[str]:
    if cause.turn:
        # A turn goes on after a suspension, and after nothing else.
        since = _since(listing) if cause.kind in SUSPENSIONS else []
        return [*since, "This covers one message, and not the rest of the conversation."]
    notes = ["This covers one part of the work. Other parts may have done more."] if cause.scope else []
    if cause.idle:
        notes.append("This does not cover any later message.")
    elif cause.kind is StopKind.SUPERSEDED:
        notes.append("This does not cover what is done under the new instructions.")
    else:
        notes += _since(listing)
    return notes


def _since(listing: Listing) -> list[str]:
    if not listing.overtaken:
        return []
    if listing.stopped_again:
        return ["The work was paused or ended again later, and this does not cover any time in between."]
    return ["The work has since been restarted or changed, and this does not cover what followed."]


def _tidying(receipt: Receipt | GroupReceipt) -> int:
    return receipt.cleanups.done + receipt.cleanups.pending + receipt.cleanups.failed


def _having(listing: Listing, *verdicts: Verdict) -> list[Action]:
    return [action for action in listing.actions if action.verdict in verdicts]


def _lines(actions: Iterable[Action]) -> list[str]:
    alike = Counter((action.verdict, action.effect, action.sentence) for action in actions)
    return [line(*action, times) for action, times in alike.items()]


def _actions(count: int, listed: Sequence[Action]) -> str:
    return _count(count, "more action" if listed else "action")


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
