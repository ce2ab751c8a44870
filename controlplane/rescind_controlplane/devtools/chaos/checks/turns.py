"""Checks of conversations: one turn acts at a time, and each is told truly what the earlier ones did.

A `stop_turn` is checked as any stop is, and a turn's receipt as any receipt is.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, IntentTrace, Violation
from rescind_controlplane.devtools.chaos.logs import Called, Turn

# A briefing is read as a model would read it: the seat, the verdict, and the result if there is one.
_LINE = re.compile(r'^- "\w+" with \{"seat":"([^"]+)"\}: ([A-Z]+(?: [A-Z]+)?)(?:.* Result: "([^"]+)")?', re.M)
_CUT = "There were more calls than these"


def told_of(turn: Turn) -> list[tuple[str, str, str]]:
    return _LINE.findall(turn.briefing)


def replaced(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for turn in trace.turns:
        for call in trace.calls.values():
            earlier = call.run != turn.run and (call.epoch <= turn.epoch or call.opened < turn.asked)
            if earlier and call.asked > turn.at:
                what = f"{call.key} was asked for after a later turn had begun, and was admitted"
                yield Violation("Fence", trace.intent, what, [turn, call])


def receipts(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for receipt in trace.receipts:
        # After a loss, a turn's receipt may take in what was declared again for a turn that is gone.
        for entry in receipt.entries if receipt.turn and not receipt.incomplete else ():
            if entry.run != receipt.turn:
                what = f"a turn's receipt lists {entry.key}, which is another turn's"
                yield Violation("Account", trace.intent, what, [receipt])


def briefings(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for turn in trace.turns:
        yield from _true(trace, turn)
        if _CUT not in turn.briefing:
            yield from _whole(trace, turn, evidence)


def _true(trace: IntentTrace, turn: Turn) -> Iterator[Violation]:
    by_seat = defaultdict[str, list[Called]](list)
    for call in trace.calls.values():
        by_seat[call.seat].append(call)
    landed = {write.call: write.at for write in trace.writes}
    failed = {call: failure.at for call, failure in trace.failures.items()}
    for seat, verdict, result in told_of(turn):
        names = [call.call for call in by_seat[seat]]
        if verdict == "DONE":
            true = any(landed.get(name, turn.at) < turn.at for name in names if result in ("", name))
        elif verdict == "FAILED":
            true = any(failed.get(name, turn.at) < turn.at for name in names)
        elif verdict == "NOT DONE":
            # One that failed has a line of its own, and a later turn's may yet be tried again.
            over = (call.call for call in by_seat[seat] if call.epoch < turn.epoch)
            true = not any(name in landed and name not in failed for name in over)
        else:
            true = verdict == "UNKNOWN"
        if not true:
            what = f"a briefing gives {seat} as {verdict}, and that is not what happened"
            yield Violation("Briefed", trace.intent, what, [*by_seat[seat], turn])


def _whole(trace: IntentTrace, turn: Turn, evidence: Evidence) -> Iterator[Violation]:
    """What was cut short is told to each turn, until one of them has finished."""
    finished = (t for t in trace.turns if t.run in trace.finished and t.at < turn.at)
    since, seats = max((t.epoch for t in finished), default=0), [seat for seat, *_ in told_of(turn)]
    for call in trace.calls.values():
        owed = since < call.epoch < turn.epoch
        if owed and call.seat not in seats and not evidence.loss_between(call.asked, turn.at):
            what = f"a briefing leaves out {call.seat}, from a turn that was cut short"
            yield Violation("Briefed", trace.intent, what, [call, turn])
