"""One line about one operation, for a person who has never heard of Rescind.

An effect's own sentence is in the past tense. So unless it simply happened, the line first says what is
known, and then quotes the sentence.
"""

import re
import unicodedata
from enum import StrEnum

from rescind_fence.model.inbox import RequestState
from rescind_fence.model.operations import Reversibility, State

SENTENCE_LENGTH = 300
# Control characters, lone surrogates and invisible formatting, which includes the bidirectional controls.
_UNSEEN = frozenset({"Cc", "Cs", "Cf"})
# Emoji and several scripts need these.
_JOINERS = "\u200c\u200d"
_QUOTES = dict.fromkeys(map(ord, '"\u201c\u201d\u201e\u201f\uff02'), "'")
_BETWEEN_WORDS = re.compile(r"[_.:/-]+|(?<=[a-z])(?=[A-Z])")


class Verdict(StrEnum):
    """What a line says of its operation."""

    DONE = "This happened"
    REVERSED = "This happened, and was later undone"
    OFFSET = "This happened, and was later undone or offset"
    PART_UNDONE = "At least part of this happened, and was later undone or offset"
    UNDO_ASKED = "This happened. Undoing it has been asked for, and is not known to have finished"
    UNDO_FAILED = "This happened. An attempt to undo it did not succeed, and someone needs to look into it"
    UNDO_UNKNOWN = "This happened. It is not known whether an attempt to undo it worked"
    REPEATED = "This or something like it happened more than once, and someone needs to check it"
    PARTIAL = "Only part of this happened, and someone needs to check how much"
    FOR_A_PERSON = "It is not known whether this happened, and someone needs to check"
    AMBIGUOUS = "It is not yet known whether this happened"
    IN_FLIGHT = "This was under way, and it is not yet known whether it happened"
    FAILED = "This ended in an error, and it is not known whether any of it happened"
    NOT_FOUND = "No sign of this was found, but it is not known for sure that it will not happen"
    NOT_DONE = "This did not happen"
    TRIED_AGAIN = "This did not happen at that time, and was tried again separately"
    ONE_ATTEMPT = "One attempt at this did not go through"
    ONE_OF_ITS_KIND = "One action of this kind did not happen"
    STOPPED = "This did not happen, since the work had been stopped"
    NOT_APPROVED = "This did not happen, since it needed an approval and did not go ahead"
    AWAITS_APPROVAL = "This has not happened, and is waiting for approval"
    APPROVED = "This has been approved, and has not happened yet"
    UNDOABLE = "This can be undone"


# The states of an approval in which its call may still go ahead.
PENDING: dict[str, Verdict] = {
    RequestState.OPEN: Verdict.AWAITS_APPROVAL,
    RequestState.APPROVED: Verdict.APPROVED,
}
_BY_STATE = {
    State.IN_FLIGHT: Verdict.IN_FLIGHT,
    State.AMBIGUOUS: Verdict.AMBIGUOUS,
    State.PARTIAL: Verdict.PARTIAL,
    State.COMMITTED: Verdict.DONE,
    State.COMPENSATED: Verdict.OFFSET,
    State.NOT_FOUND: Verdict.NOT_FOUND,
    State.NOT_COMMITTED: Verdict.NOT_DONE,
}
_FOR_A_PERSON = {State.COMMITTED: Verdict.REPEATED, State.PARTIAL: Verdict.PARTIAL}


def verdict(
    state: State,
    *,
    failed: bool,
    needs_person: bool,
    was_partial: bool,
    reversibility: Reversibility = Reversibility.UNKNOWN,
) -> Verdict:
    if failed:
        return Verdict.FAILED
    if needs_person:
        return _FOR_A_PERSON.get(state, Verdict.FOR_A_PERSON)
    if state is State.COMPENSATED and was_partial:
        return Verdict.PART_UNDONE
    if state is State.COMPENSATED and reversibility is Reversibility.REVERSIBLE:
        return Verdict.REVERSED
    return _BY_STATE[state]


def given_up(undo: str | None) -> Verdict:
    """For an undo that is tried no more. `undo` is the state of its own operation, if it became one."""
    return Verdict.UNDO_FAILED if undo in (None, State.NOT_COMMITTED) else Verdict.UNDO_UNKNOWN


def line(said: Verdict, effect: str, sentence: str = "", times: int = 1) -> str:
    """With no sentence it names the effect, and none of its arguments."""
    again = f" ({times} times)" if times > 1 else ""
    if not (sentence := one_line(sentence)):
        name = one_line(_BETWEEN_WORDS.sub(" ", effect)).lower().translate(_QUOTES)
        return f'{said}: the step "{name}"{again}.'
    if said is Verdict.DONE:
        stop = "" if unicodedata.category(sentence[-1]) == "Po" and sentence[-1] not in "%\"'" else "."
        return f"{sentence.removesuffix('.')}{again}." if again else sentence + stop
    # With no quotation mark of its own, it cannot seem to end early.
    return f'{said}: "{sentence.removesuffix(".").translate(_QUOTES)}"{again}.'


def one_line(text: str) -> str:
    """Empty if the text is too long, since half a sentence could mislead: 5000 is not 50."""
    if len(text) > SENTENCE_LENGTH:
        return ""
    seen = (c for c in text if c.isspace() or c in _JOINERS or unicodedata.category(c) not in _UNSEEN)
    return " ".join("".join(seen).split()).strip(_JOINERS + " ")
