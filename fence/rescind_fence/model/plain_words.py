"""From a full receipt to a plain one. What it claims of the whole comes from the receipt's own counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import State
from rescind_fence.model.plain_lines import Verdict, line
from rescind_fence.model.plain_receipts import PlainReceipt
from rescind_fence.model.receipts import GroupReceipt, Receipt
from rescind_fence.model.unfenced import ARCHIVED_TURNS, OBSERVE_ONLY

_DONE = (Verdict.UNDO_FAILED, Verdict.DONE, Verdict.UNDO_ASKED, Verdict.REVERSED, Verdict.OFFSET)
# Something happened, and just what is not known. They are listed as both.
_BOTH = (Verdict.REPEATED, Verdict.PARTIAL)
_UNKNOWN = (Verdict.FOR_A_PERSON, Verdict.AMBIGUOUS, Verdict.IN_FLIGHT, Verdict.FAILED, Verdict.NOT_FOUND)
_NOT_DONE = (Verdict.NOT_DONE, Verdict.TRIED_AGAIN)
# The ledger has no operation for these, so the receipt does not count them.
_NEVER_BEGUN = (Verdict.STOPPED, Verdict.NOT_APPROVED, Verdict.AWAITS_APPROVAL)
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


def plain(receipt: Receipt | GroupReceipt, listing: Listing | None = None) -> PlainReceipt:
    """With no listing, it gives counts alone."""
    listing = listing or Listing()
    fenced = receipt.fenced if isinstance(receipt, Receipt) else not receipt.observed
    done, not_done, unknown = _done(receipt, listing), _not_done(receipt, listing), _unknown(receipt, listing)
    undoable = _lines(it._replace(verdict=Verdict.UNDOABLE) for it in listing.actions if it.undoable)
    notes = _notes(receipt, listing, fenced)
    headline = f"{_became(receipt, fenced)} {_overall(receipt, bool(done))}"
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


def _became(receipt: Receipt | GroupReceipt, fenced: bool) -> str:
    cause = receipt.cause
    if not fenced:
        which = "This work" if isinstance(receipt, Receipt) else "Some of this work"
        return f"{which} was only being watched, so it was NOT stopped, and it may go on."
    if cause.turn:
        return f"Work on this message has {'stopped' if cause.stops_turn else 'ended'}."
    when = f"on {cause.at.day} {cause.at:%B %Y at %H:%M} UTC"
    if cause.idle:
        return f"This conversation was closed {when}, after it had gone quiet."
    return f"{'One part of this work' if cause.scope else 'This work'} {_BECAME[cause.kind]} {when}."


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
    undone = receipt.counts[State.COMPENSATED] - len(_having(listing, Verdict.REVERSED, Verdict.OFFSET))
    more = f"{_actions(rest, listed)} happened{', in whole or in part' if partly else ''}."
    if undone > 0:
        more += f" {undone} of those {'was' if undone == 1 else 'were'} later undone or offset."
    return [*_lines(listed), more]


def _not_done(receipt: Receipt | GroupReceipt, listing: Listing) -> list[str]:
    # A retry may have another key, and then the same words would be both done and not done.
    others = {(it.effect, it.sentence) for it in _having(listing, *_BOTH, *_DONE, *_UNKNOWN)}

    def worded(actions: list[Action]) -> list[str]:
        return _lines(
            it._replace(verdict=Verdict.ONE_ATTEMPT)
            if (it.effect, it.sentence) in others and it.verdict is not Verdict.AWAITS_APPROVAL
            else it
            for it in actions
        )

    listed = _having(listing, *_NOT_DONE)
    lines = worded(listed)
    if (rest := receipt.counts[State.NOT_COMMITTED] - len(listed)) > 0 and not listing.all_not_done:
        lines.append(f"{_actions(rest, listed)} did not happen at that time.")
    # If records were lost, the lack of one proves nothing.
    if not receipt.incomplete and (never_begun := _having(listing, *_NEVER_BEGUN)):
        lines += worded(never_begun)
        lines += ["There may be other steps that did not go ahead."] * listing.more_never_begun
    if receipt.dropped_tasks:
        lines.append(f"{_count(receipt.dropped_tasks, 'waiting task')} will not be run.")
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
        "This leaves out work that had already ended.": group and group.already_ended,
        "There was no work under that name to stop.": (
            group and not (group.outcomes or group.already_ended or group.archived or group.damaged)
        ),
        "Nothing had ever run in that part, so the wrong part may have been named.": (
            receipt.cause.scope_unused
        ),
    }
    return [*_not_covered(receipt.cause, listing.overtaken), *(words for words, on in notes.items() if on)]


def _not_covered(cause: Revocation, overtaken: bool) -> list[str]:
    if cause.turn:
        return ["This covers one message, and not the rest of the conversation."]
    notes = ["This covers one part of the work. Other parts may have done more."] if cause.scope else []
    if cause.idle:
        notes.append("This does not cover any later message.")
    elif cause.kind is StopKind.SUPERSEDED:
        notes.append("This does not cover what is done under the new instructions.")
    elif overtaken:
        notes.append("The work has since been restarted or changed, and this does not cover what followed.")
    return notes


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
