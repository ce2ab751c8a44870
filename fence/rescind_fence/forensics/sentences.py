"""An explanation in words. Users' text is quoted with `repr`, so it cannot pass for ours."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from rescind_fence import limits
from rescind_fence.forensics import model
from rescind_fence.model import plain_lines
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import OPEN_STATES, Evidence, State
from rescind_fence.model.plain_lines import Verdict

# Of each kind of survivor. The data has them all.
_TOLD = 10
_CHANNELS = {"event": "from the event", "heartbeat": "from a heartbeat", "gate": "from the gate"}
_GROUNDS: dict[str | None, str] = {
    Evidence.REPORTED: "on its worker's report",
    Evidence.PROBED: "on a probe of the target",
    Evidence.SEALED: "on a seal at the target",
    Evidence.ATTESTED: "on a person's word",
}
_DEVELOPMENTS: dict[str, str] = {
    EventKind.REPORTED: "{actor!r} reported on attempt {attempt}{said}, which left it {state}",
    EventKind.EXAMINED: "the reconciler found attempt {attempt} {state}",
    EventKind.HANDED_OVER: "attempt {attempt} was handed to a person",
    EventKind.RESOLVED: "{actor!r} resolved attempt {attempt} as {state}",
    EventKind.RECEIPT_CORRECTED: "the receipt was corrected, since it had said {was}",
    EventKind.UNDO_REQUESTED: "{actor!r} asked for it to be undone",
    EventKind.UNDONE: "it was undone by {by!r}",
    EventKind.UNDO_FAILED: "its undo, {by!r}, failed or was left in doubt",
    EventKind.ACKNOWLEDGED: "newer work, {by!r}, acknowledged that it had committed",
}
_FAILURE = "{actor!r} reported that attempt {attempt} failed with an error, which settled it"
_UNDOS = (EventKind.UNDO_REQUESTED, EventKind.UNDO_FAILED)


def plainly(facts: model.Explanation, others: Mapping[str, model.OperationTrace], sentence: str) -> str:
    """Its line in a plain receipt. A state that this release does not know is taken as unknown."""
    operation = facts.operation
    state = next((it for it in State if it == (operation.state or State.NOT_COMMITTED)), State.AMBIGUOUS)
    landed = [it.state for it in operation.developments if it.state in (State.PARTIAL, State.COMMITTED)]
    was_partial = landed[-1:] == [State.PARTIAL]
    said = plain_lines.verdict(
        state, failed=operation.failed, needs_person=operation.needs_person, was_partial=was_partial
    )
    if operation.state is None and facts.approvals:
        said = plain_lines.PENDING.get(facts.approvals[-1].state, said)
    if said is Verdict.DONE and (undos := [it for it in operation.developments if it.kind in _UNDOS]):
        said, tried = Verdict.UNDO_ASKED, others.get(undos[-1].by or "")
        if undos[-1].kind == EventKind.UNDO_FAILED:
            said = plain_lines.given_up(tried.state if tried else None)
    return plain_lines.line(said, operation.effect, sentence)


def tell(facts: model.Explanation) -> Iterator[str]:
    """The outcome, where it came from, what happened in order of sequence, and what outlived each stop."""
    operation = facts.operation
    yield _outcome(operation, facts.sequence)
    yield from (_provenance(provenance, facts.stops) for provenance in facts.versions)
    observed = {each.version.version for each in facts.versions if each.version.observe_only}
    # A task is fenced even in an intent that is observe-only.
    unfenced = any(run.version in observed and not run.task for run in facts.runs)
    if unfenced:
        yield "That work was observe-only, and was NOT FENCED: no stop or refusal applied to it."
    for task in facts.tasks:
        if task.parent:
            yield f"Task {task.id!r} is a child of {task.parent!r}."
    for run in facts.runs:
        if run.unfenced:
            outside = f"{_run(run.id, run.task)} did outside the gate, where it had {_listed(run.unfenced)}"
            yield f"The history does not show what {outside}."
    story = [
        *_passages(operation.passages),
        *((each.sequence, _development(each)) for each in operation.developments),
        *((stop.sequence, _stop(stop, unfenced)) for stop in facts.stops),
        *(line for run in facts.runs for line in _learning(run, facts.stops)),
        *(line for request in facts.approvals for line in _approval(request)),
    ]
    yield from (f"Event {sequence}: {words}." for sequence, words in sorted(story))
    for stop in facts.stops:
        yield from _after_stop(facts, stop)
    if facts.unknown_kinds:
        yield f"Events of kinds unknown to this release were passed over: {_listed(facts.unknown_kinds)}."


def moment(at: datetime) -> str:
    return at.isoformat(" ", "milliseconds").replace("+00:00", " UTC")


def stop_words(made: Revocation) -> str:
    """Its kind and extent. A turn's stop is stored as a cancel, and an idle ending as a completion."""
    if made.turn:
        how = "stopped" if made.kind is StopKind.CANCELLED else "ended by the next message"
        return f"turn {made.turn.number} {'closed when idle' if made.closes_idle_turn else how}"
    return "ended when idle" if made.idle else f"{made.kind}{made.where()}"


def _outcome(operation: model.OperationTrace, last: int) -> str:
    target = f" on {operation.target!r}" if operation.target else ""
    named = f"As of event {last}, {operation.key!r} ({operation.effect!r}{target})"
    if operation.state is None:
        return f"{named} has never been admitted: the gate refused it each time."
    if operation.failed:
        return f"{named} failed with an error, and may have taken effect in part before that."
    open_ = ", so it may or may not have taken effect" * (operation.state in OPEN_STATES)
    unproven = ", which does not prove that it never will land" * (operation.state == State.NOT_FOUND)
    person = " It needs a person." * operation.needs_person
    return f"{named} is {_state(operation.state, operation.evidence)}{open_}{unproven}.{person}"


def _provenance(provenance: model.Provenance, stops: Sequence[model.Stop]) -> str:
    version, made, scope = provenance.version, provenance.replaced, provenance.scope
    came = f"It came from version {version.version} ({limits.clip(version.objective)!r}){_within(scope)}"
    if made is None:
        return f"{came}, which no later version has replaced{' there' * bool(scope)}."
    of_turns = {stop.sequence: stop_words(stop.revocation) for stop in stops if stop.revocation.turn}
    how = of_turns.get(made.sequence, made.kind)
    return f"{came}, which version {made.version} replaced at event {made.sequence} ({how})."


def _passages(passages: Sequence[model.Passage]) -> Iterator[tuple[int, str]]:
    """A run that polls may be refused thousands of times alike, which is said once."""
    for words, alike in itertools.groupby(passages, _passage):
        first, *rest = alike
        more = f", and the same {len(rest)} more times up to event {rest[-1].sequence}" if rest else ""
        yield first.sequence, f"at {moment(first.at)} {words}{more}"


def _passage(gate: model.Passage) -> str:
    holder = f"{gate.holder!r}, through the gateway {gate.actor!r}" if gate.holder else repr(gate.actor)
    if gate.cleanup:
        cleanup = f"the undo of {gate.undoes!r}" if gate.undoes else "a clean-up or an undo"
        who, fence = f"{holder} as {cleanup}", "No fence applies to that"
    else:
        who = f"{_run(gate.run, gate.task)} of {holder}"
        fence = (
            f"It held version {gate.version} and epoch {gate.epoch}{_within(gate.scope)}, where the fence "
            f"required at least version {gate.min_version} and epoch {gate.min_epoch}"
        )
    if gate.decision == EventKind.REPLAYED:
        return f"the gate gave the recorded result to {who}, and admitted nothing. {fence}"
    if gate.decision == EventKind.REFUSED:
        compared = gate.expected is not None or gate.current is not None
        causes = (
            (gate.revocation, f"because of revocation {gate.revocation}"),
            (compared and not gate.revocation, f"expected {gate.expected!r}, found {gate.current!r}"),
            (gate.keys, f"about {_listed(gate.keys)}"),
            (gate.awaits, f"awaiting {gate.awaits}"),
        )
        why = ", ".join([str(gate.reason_code), *(words for applies, words in causes if applies)])
        return f"the gate refused {'a resent request from ' * gate.resent}{who}: {why}. {fence}"
    grounds = (
        (gate.policy, f"policy {gate.policy}"),
        (gate.approval, f"approval {gate.approval}"),
        (gate.candidate, f"the candidate {gate.candidate}"),
        (gate.checks, f"the checks {_listed(gate.checks)}"),
        (gate.reasoned_on, f"the state {gate.reasoned_on!r}"),
    )
    rested = ", ".join(words for applies, words in grounds if applies)
    cleared = f". It rested on {rested}" * bool(rested) + ". It used no approval" * (not gate.approval)
    if gate.would_refuse:
        cleared += f". Had it not been observe-only, it would have been refused: {gate.would_refuse}"
    return f"the gate admitted attempt {gate.attempt} for {who}. {fence}{cleared}"


def _development(found: model.Development) -> str:
    template = _FAILURE if found.failed and found.kind == EventKind.REPORTED else _DEVELOPMENTS[found.kind]
    words = template.format(
        actor=found.actor,
        attempt=found.attempt,
        said=f" ({found.said})" if found.said else "",
        state=_state(found.state, None if found.kind == EventKind.REPORTED else found.evidence),
        was=found.was,
        by=found.by,
    )
    if found.kind not in (EventKind.HANDED_OVER, EventKind.RECEIPT_CORRECTED):
        words += _because(found.reason) + "; the target had it under way" * found.pending
        words += "; the target was asked to abort it" * found.aborted
        words += "".join(f"; this changed attempt {other} too" for other in found.others)
    return f"at {moment(found.at)} {words}"


def _stop(stop: model.Stop, unfenced: bool) -> str:
    made = stop.revocation
    what = f"revocation {made.epoch} ({stop_words(made)}, by {made.actor!r}{_because(made.reason)})"
    if made.group is None:
        return f"at {moment(made.at)} {what} {'was recorded' if unfenced else 'raised the fence'}"
    issued = f"at {moment(made.at)}" if made.at != stop.recorded_at else "no later than that"
    return (
        f"at {moment(stop.recorded_at)} {what} entered this history. It was issued {issued}, "
        "and may have been in force before the events just above"
    )


def _learning(run: model.RunTrace, stops: Sequence[model.Stop]) -> Iterator[tuple[int, str]]:
    issued = {stop.revocation.epoch: stop.revocation.at for stop in stops}
    for heard in run.learned:
        if heard.epoch in issued:
            # The worker's estimate errs early, so it can fall before the revocation itself.
            delay = round((heard.learned_at - issued[heard.epoch]).total_seconds() * 1000)
            after = f", about {delay} ms after it" if delay > 0 else ""
            how = _CHANNELS.get(heard.via, f"by {heard.via}")
            words = f"{_run(run.id, run.task)} reported that it had learned of revocation {heard.epoch} {how}"
            yield heard.sequence, f"{words}, at {moment(heard.learned_at)} by its own estimate{after}"


def _approval(request: model.RequestTrace) -> Iterator[tuple[int, str]]:
    yield request.asked, f"approval {request.id} was asked for{_because(request.text)}"
    for verdict in request.verdicts:
        words = (
            f"approval {request.id} was marked {verdict.state} by {verdict.actor!r}{_because(verdict.reason)}"
        )
        yield verdict.sequence, f"at {moment(verdict.at)} {words}{', too late to count' * verdict.late}"


def _after_stop(facts: model.Explanation, stop: model.Stop) -> Iterator[str]:
    made = stop.revocation
    for run in facts.runs:
        if made.epoch in run.unreported:
            lacking = f"no report that {_run(run.id, run.task)} learned of revocation {made.epoch}"
            yield f"The history has {lacking}; it may have known all the same."
        elif run.state == "ended" and (run.ended or 0) < stop.sequence:
            early = f"{_run(run.id, run.task)} had already ended, at event {run.ended}"
            yield f"When revocation {made.epoch} was recorded, {early}."
    survivors = [found for found in facts.survivors if found.epoch == made.epoch]
    for kind in dict.fromkeys(found.kind for found in survivors):
        alike = [found for found in survivors if found.kind == kind]
        yield from (f"After revocation {made.epoch}, {_survivor(found)}." for found in alike[:_TOLD])
        if len(alike) > _TOLD:
            yield f"After revocation {made.epoch}, there were {len(alike) - _TOLD} more of the kind {kind!r}."
    if not any(found.kind in ("retry", "rerun", "child") for found in survivors):
        yield f"The history shows no retry, and no run of a child task, after revocation {made.epoch}."


def _survivor(found: model.Survivor) -> str:
    authority = "under the revoked authority" if found.fenced else "under authority that it did not fence"
    if found.kind == "attempt":
        end = f"was settled at event {found.ended}, and is" if found.ended else "is still"
        return f"attempt {found.attempt} was still unsettled: it {end} {found.outcome}"
    if found.kind == "retry":
        return f"the key was tried again {authority}, and was {found.outcome} at event {found.began}"
    end = f"ended at event {found.ended}" if found.ended else "has not been seen to end"
    landed = f"; {_listed(found.landed)} came to be recorded as taking effect" if found.landed else ""
    role = {"child": "the child's ", "rerun": "a new "}.get(found.kind, "")
    return f"{role}{_run(found.run, found.task)} was open {authority}, and {end} ({found.outcome}){landed}"


def _state(state: str | None, evidence: str | None) -> str:
    return f"{state}, {_GROUNDS.get(evidence, evidence)}" if evidence else str(state)


def _run(id: str, task: str | None) -> str:
    return f"run {id[:8]}" + (f" (task {task!r})" if task else "")


def _within(scope: str) -> str:
    return f" in scope {scope!r}" if scope else ""


def _because(reason: str) -> str:
    return f": {limits.clip(reason)!r}" if reason else ""


def _listed(names: Sequence[str] | dict[str, int]) -> str:
    shown = ", ".join(map(repr, itertools.islice(names, _TOLD)))
    return shown + (f" and {len(names) - _TOLD} more" if len(names) > _TOLD else "")
