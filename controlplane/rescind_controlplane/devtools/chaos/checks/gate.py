"""Checks of the Fence, Once and Closed guarantees: what the gate must not have admitted."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from rescind_controlplane.devtools.chaos.checks.evidence import (
    Evidence,
    IntentTrace,
    Violation,
    Write,
    covers,
    under,
)
from rescind_controlplane.devtools.chaos.logs import STOPS, Change, Turn

REVOKING_EVENTS = ("cancel_requested", "amended", "superseded", "paused")
# What lets new runs in again. A cancel takes the place of a pause, so a reopening ends both.
_LIFTED_BY = {"cancel": ("reopen",), "cancel_group": ("reopen",), "pause": ("resume", "reopen")}


def fence(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for stop in trace.changes:
        if stop.kind not in STOPS or stop.answer not in ("made", "moot"):
            continue
        held_until = _held_until(trace, stop)
        for call in trace.calls.values():
            if call.asked < stop.at or not covers(stop.scope, call.scope):
                continue
            # The runner, unlike an admin, reopens a partition without repeating the stops that it lost.
            lost = stop.unjournalled and evidence.loss_between(stop.asked, call.at)
            if lost and evidence.ruled_between(stop.asked, call.at):
                continue
            if under(stop, call) or call.opened < stop.asked or call.at < held_until:
                what = f"{call.key} was asked for after the {stop.kind} had returned, and was admitted"
                yield Violation("Fence", trace.intent, what, [stop, call])
    # The history also shows what slipped in before the answer, and what the worker then withdrew.
    for history in trace.histories[-1:]:
        stops = [event for event in history.events if event.kind in REVOKING_EVENTS]
        for event in history.events:
            if event.kind == "admitted" and not event.redeclared:
                for made in (s for s in stops if s.sequence < event.sequence and under(s, event)):
                    what = (
                        f"event {event.sequence} admits {event.key} past event {made.sequence}, {made.kind}"
                    )
                    yield Violation("Fence", trace.intent, what, [history])


def _held_until(trace: IntentTrace, stop: Change) -> float:
    """The time before which not even a new run may act."""
    if stop.kind not in _LIFTED_BY:
        return -math.inf
    lifts = (c for c in trace.changes if c.kind in _LIFTED_BY[stop.kind] and c.scope == stop.scope)
    return min((c.asked for c in lifts if c.at > stop.asked and c.answer != "refused"), default=math.inf)


def repeats(trace: IntentTrace) -> Iterator[tuple[Write, Write]]:
    by_key = defaultdict[str, list[Write]](list)
    for write in trace.writes:
        by_key[write.key].append(write)
    for writes in by_key.values():
        yield from itertools.combinations(writes, 2)


def once(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    admitted = trace.audit.history.events if trace.audit else []
    kept = {(e.run, e.key, e.attempt) for e in admitted if e.kind == "admitted" and not e.redeclared}
    for pair in repeats(trace):
        calls = sorted((trace.calls[w.call] for w in pair if w.call in trace.calls), key=lambda c: c.asked)
        # A repeat is excused if Redis and the journal both lost an admission, and the receipt says so.
        if not (
            len(calls) == 2
            and any((call.run, call.key, call.attempt) not in kept for call in calls)
            and evidence.loss_between(calls[0].asked, max(call.at for call in calls))
            and (trace.audit is None or trace.audit.receipt.incomplete)
        ):
            yield Violation("Once", trace.intent, f"{pair[0].key} committed twice", [*calls, *pair])
    written = {(write.key, write.call) for write in trace.writes}
    for told in trace.told:
        if told.result and (told.key, told.result) not in written:
            yield Violation("Once", trace.intent, f"{told.key} gave a result that no write of it had", [told])


def closed(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    creations: list[Change | Turn] = [*(c for c in trace.changes if c.kind == "create"), *trace.turns]
    created = min((creation.asked for creation in creations), default=math.inf)
    for call in trace.calls.values():
        if call.at < created:
            yield Violation("Closed", trace.intent, f"{call.key} was admitted with no such intent", [call])
        for outage in evidence.outages:
            if outage.began < call.asked and call.at < outage.at:
                yield Violation(
                    "Closed", trace.intent, f"{call.key} was admitted without Redis", [outage, call]
                )
