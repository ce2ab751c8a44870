"""One operation's story, gathered from a fold: where it came from, what overtook it, and what went on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.errors import NotFound
from rescind_fence.forensics import model, replay, sentences
from rescind_fence.forensics.fold import Fold
from rescind_fence.model.intents import Version
from rescind_fence.model.operations import State

_LANDED = (State.COMMITTED, State.PARTIAL, State.COMPENSATED)


def versions_needed(fold: Fold, key: str) -> list[int]:
    return sorted({passage.version for passage in _operation(fold, key).passages})


def explain(fold: Fold, key: str, versions: Mapping[int, Version], sentence: str = "") -> model.Explanation:
    """`versions` has at least those that `versions_needed` names. No history has the effect's `sentence`."""
    operation = _operation(fold, key)
    asked_under = dict.fromkeys((passage.version, passage.scope) for passage in operation.passages)
    # A clean-up names the run that registered it, but is not that run's doing.
    asked = [passage for passage in operation.passages if not passage.cleanup]
    ids = dict.fromkeys(passage.run for passage in asked)
    runs = [replay.observed(fold, fold.runs[id]) for id in ids if id in fold.runs]
    stops = _overtaking(fold, asked)
    facts = model.Explanation(
        intent=fold.intent,
        sequence=fold.sequence,
        operation=operation,
        versions=[
            model.Provenance(versions[n], scope, _replacement(fold, n, scope)) for n, scope in asked_under
        ],
        stops=stops,
        runs=runs,
        tasks=_lineage(fold, runs),
        approvals=[replay.current_request(fold, r) for r in fold.requests.values() if r.key == key],
        survivors=[found for stop in stops for found in _survivors(fold, operation, runs, stop)],
        unknown_kinds=dict(fold.unknown_kinds),
        sentences=[],
    )
    return replace(
        facts, sentences=[sentences.plainly(facts, fold.operations, sentence), *sentences.tell(facts)]
    )


def _operation(fold: Fold, key: str) -> model.OperationTrace:
    if key not in fold.operations:
        raise NotFound(
            f"up to event {fold.sequence}, intent {fold.intent!r} shows no operation {key!r}, "
            "admitted or refused"
        )
    return fold.operations[key]


def _replacement(fold: Fold, version: int, scope: str) -> model.Replacement | None:
    later = (made for made in fold.replacements if made.version > version)
    return next((made for made in later if scopes.covers(made.scope, scope)), None)


def _overtaking(fold: Fold, asked: Sequence[model.Passage]) -> list[model.Stop]:
    """For each authority, the first stop to fence it and the one that ended its version; and any cited."""
    epochs = {passage.revocation for passage in asked}
    for version, epoch, scope in {(passage.version, passage.epoch, passage.scope) for passage in asked}:
        later = (stop.revocation for at, stop in fold.stops.items() if at > epoch)
        over = [made for made in later if scopes.covers(made.scope, scope)]
        ending = [made for made in over if made.ends_versions_through >= version]
        epochs.update(made.epoch for made in over[:1] + ending[:1])
    return [stop for epoch, stop in fold.stops.items() if epoch in epochs]


def _lineage(fold: Fold, runs: Sequence[model.RunTrace]) -> list[model.TaskTrace]:
    found: dict[str, model.TaskTrace] = {}
    for run in runs:
        id = run.task
        while id and id not in found and id in fold.tasks:
            found[id] = fold.tasks[id]
            id = found[id].parent
    return list(found.values())


def _descendants(fold: Fold, runs: Sequence[model.RunTrace]) -> set[str]:
    children = defaultdict(list)
    for task in fold.tasks.values():
        children[task.parent].append(task.id)
    found: set[str] = set()
    parents = [run.task or run.id for run in runs]
    while parents:
        fresh = set(children[parents.pop()]) - found
        found |= fresh
        parents += fresh
    return found


def _survivors(
    fold: Fold, operation: model.OperationTrace, runs: Sequence[model.RunTrace], stop: model.Stop
) -> Iterator[model.Survivor]:
    made, at = stop.revocation, stop.sequence

    def fenced(work: model.Passage | model.RunTrace) -> bool:
        return work.epoch < made.epoch and scopes.covers(made.scope, work.scope)

    for attempt in operation.attempts:
        gate = attempt.admitted
        if gate.sequence < at < (attempt.settled or fold.sequence + 1):
            span = gate.sequence, attempt.settled, "failed" if attempt.failed else attempt.state
            yield model.Survivor(
                made.epoch, "attempt", gate.run, gate.task, attempt.number, *span, fenced(gate)
            )
    for gate in operation.passages[1:]:
        if gate.sequence > at:
            ended = (
                operation.attempts[gate.attempt - 1].settled
                if gate.decision == "admitted" and gate.attempt
                else gate.sequence
            )
            span = gate.sequence, ended, gate.decision
            yield model.Survivor(made.epoch, "retry", gate.run, gate.task, gate.attempt, *span, fenced(gate))

    landed = defaultdict(list)
    for other in fold.operations.values():
        for attempt in other.attempts:
            if attempt.state in _LANDED and (attempt.settled or 0) > at and not attempt.admitted.cleanup:
                landed[attempt.admitted.run].append(other.key)
    earlier = [run for run in runs if run.opened < at]
    own, tasks = {run.id for run in earlier}, {run.task for run in earlier if run.task}
    beneath = _descendants(fold, earlier)
    for run in fold.runs.values():
        # A lost run's process may live on, so it is never known to have ended before the stop.
        if run.state == "ended" and (run.ended or 0) < at:
            continue
        if run.task in beneath:
            kind = "child"
        elif run.id in own:
            kind = "run"
        elif run.task in tasks and run.opened > at:
            kind = "rerun"
        else:
            continue
        span = run.opened, run.ended if run.state == "ended" else None, run.ending or run.state
        keys = tuple(dict.fromkeys(landed[run.id])) if kind == "child" else ()
        yield model.Survivor(made.epoch, kind, run.id, run.task, None, *span, fenced(run), keys)
