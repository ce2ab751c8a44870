"""Checks of the History guarantee: each answered request is recorded once, in order, and for good."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, IntentTrace, Violation
from rescind_controlplane.devtools.chaos.logs import STOPS, Change, History

_EVENTS = {
    "create": "created",
    "amend": "amended",
    "supersede": "superseded",
    "pause": "paused",
    "resume": "resumed",
    "cancel": "cancel_requested",
    "cancel_group": "cancel_requested",
    "stop_turn": "cancel_requested",
    "reopen": "reopened",
}
# Refusals that the SDK cannot have made by itself.
_FROM_THE_GATE = ("operation_unresolved", "predecessor_unresolved", "predecessor_committed", "key_conflict")


def history(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for fetched in trace.histories:
        yield from _numbering(fetched, evidence)
    for earlier, later in itertools.pairwise(trace.histories):
        yield from _kept(earlier, later, evidence)
    if trace.audit:
        yield from _changes(trace, trace.audit.history, evidence)
        yield from _decisions(trace, trace.audit.history, evidence)


def _numbering(fetched: History, evidence: Evidence) -> Iterator[Violation]:
    last = 0
    for event in fetched.events:
        recovered = event.kind == "recovered"
        if event.sequence <= last or (event.sequence > last + 1 and not recovered):
            yield Violation("History", fetched.intent, f"event {event.sequence} follows {last}", [fetched])
        if recovered and not evidence.doubt_before(fetched.at):
            what = "Redis had to be restored, though no fault should have lost anything"
            yield Violation("Durable", fetched.intent, what, [fetched])
        last = event.sequence


def _kept(earlier: History, later: History, evidence: Evidence) -> Iterator[Violation]:
    found = {event.sequence: event for event in later.events}
    may_be_lost = evidence.loss_between(earlier.asked, later.at)
    for event in earlier.events:
        if (now := found.get(event.sequence)) != event and (now or not may_be_lost):
            what = f"event {event.sequence}, {event.kind}, " + ("was rewritten" if now else "has gone")
            yield Violation("History", earlier.intent, what, [earlier, later])
            return


def _changes(trace: IntentTrace, final: History, evidence: Evidence) -> Iterator[Violation]:
    places = defaultdict[tuple[str, str], list[int]](list)
    for event in final.events:
        places[event.kind, event.reason].append(event.sequence)
    made: list[tuple[Change, int]] = []
    for change in trace.changes:
        found = places[_EVENTS[change.kind], change.tag]
        # A group's cancel, and one that had to wait, leave nothing on what was cancelled already.
        sure = change.answer == "made" and (change.epoch > 0 or not change.kind.startswith("cancel"))
        journalled = change.kind in (*STOPS, "reopen") and not change.unjournalled
        if len(found) > (change.answer in ("made", "unknown")):
            what = f"the {change.kind} was answered as {change.answer}, and is in the history at {found}"
            yield Violation("History", trace.intent, what, [change, final])
        elif sure and found:
            made.append((change, found[0]))
        elif sure and (journalled or not evidence.loss_between(change.asked, final.at)):
            what = f"the {change.kind} was acknowledged, and is not in the history"
            yield Violation("History", trace.intent, what, [change, final])
    for (first, place), (second, next_place) in itertools.pairwise(made):
        if next_place < place:
            yield Violation("History", trace.intent, "two changes are out of order", [first, second, final])


def _decisions(trace: IntentTrace, final: History, evidence: Evidence) -> Iterator[Violation]:
    recorded = {(event.kind, event.run, event.key) for event in final.events}
    for told in trace.told:
        kinds = ("admitted", "replayed") if told.result else ("refused",) * (told.refusal in _FROM_THE_GATE)
        missing = kinds and not any((kind, told.run, told.key) in recorded for kind in kinds)
        if missing and not evidence.loss_between(told.asked, final.at):
            what = f"the gate's answer about {told.key} is not in the history"
            yield Violation("History", trace.intent, what, [told, final])
