"""Works out how far an intent's plan has got, and says that in one line."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import limits, scopes
from rescind_fence.model.inbox import InboxRequest
from rescind_fence.model.intents import ACHIEVEMENTS, Intent, Status, StopKind
from rescind_fence.model.notes import Plan, PlanStep, StepState, Wait
from rescind_fence.model.operations import State
from rescind_fence.model.outstanding import Outstanding
from rescind_fence.model.packets import Progress
from rescind_fence.records import fences, ledger, tasks
from rescind_fence.rules import inbox, outstanding
from rescind_fence.rules.artifacts import Verdict

LANDED = (State.COMMITTED, State.PARTIAL, State.COMPENSATED)
IN_DOUBT = (State.AMBIGUOUS, State.IN_FLIGHT, State.NOT_FOUND)
UNFINISHED = (StepState.PENDING, StepState.IN_PROGRESS)
_NAMED = 3
# The weightiest first.
_WRITES = {
    State.COMMITTED: "took effect",
    State.PARTIAL: "took effect in part",
    State.AMBIGUOUS: "may have taken effect",
    State.IN_FLIGHT: "may still take effect",
    State.NOT_FOUND: "could still land",
    State.COMPENSATED: "took effect, and was undone",
}


class ProgressSnapshot(Struct, frozen=True):
    """The first few of each thing, with counts where the line needs them."""

    intent: Intent
    steps: list[PlanStep]
    # A plan is of a version that has been replaced; and there are more plans than were read.
    outdated: bool
    more_plans: bool
    landed: list[ledger.Record]
    in_doubt: list[ledger.Record]
    landed_count: int
    in_doubt_count: int
    open_requests: list[InboxRequest]
    waits: list[Wait]
    failed_tasks: list[tasks.Record]
    incomplete: bool
    failed_count: int
    unfenced: tuple[str, ...]
    outstanding: Outstanding


def steps_of(plan: Plan, path: Sequence[fences.Fence], verdicts: Mapping[str, Verdict]) -> list[PlanStep]:
    """A step counts as done for as long as its result does."""
    fate, hold = fences.fate(path, plan.version), next((f.hold for f in path if f.hold), None)
    causes = (hold if fate is StopKind.CANCELLED else None, *(f.replaced_by for f in path))
    cause = max(filter(None, causes), key=lambda cause: cause.epoch, default=None)
    ended = f"the work was {cause.describe()}" if cause else "the work ended"

    def current(step: PlanStep) -> PlanStep:
        if fate and step.state in UNFINISHED:
            last = step.state is StepState.IN_PROGRESS and cause is not None and cause.kind in ACHIEVEMENTS
            return replace(step, state=StepState.COMPLETED, why=ended) if last else _set_aside(step, ended)
        if step.state is not StepState.COMPLETED or fate is StopKind.CANCELLED:
            return step
        verdict = verdicts.get(step.artifact)
        if verdict.good if verdict else fate is None:
            return step
        why = f"done under version {plan.version}, but {verdict.why if verdict else ended}"
        return _set_aside(step, why) if fate else replace(step, state=StepState.PENDING, why=why)

    return list(map(current, plan.steps))


def _set_aside(step: PlanStep, why: str) -> PlanStep:
    return replace(step, state=StepState.REPLACED, why=why, reached=step.state)


def with_writes(
    plan: Plan,
    steps: Sequence[PlanStep],
    performed: Mapping[str, Sequence[str]],
    records: Iterable[ledger.Record],
) -> list[PlanStep]:
    """Setting a step aside undoes nothing, so each says what the ledger has.

    `performed` has the keys of each artifact's operations. The ledger does not name steps, so the rest are
    matched by a key that is the step's name, or else are given as the scope's.
    """
    writes = {
        record.key: record.deciding
        for record in records
        if record.deciding.state in _WRITES and not record.deciding.cleanup
    }
    local = [key for key, attempt in writes.items() if scopes.covers(plan.scope, attempt.scope)]
    own = [
        [key for key in performed.get(step.artifact) or {step.name} & {*local} if key in writes]
        for step in steps
    ]
    claimed = {key for keys in own for key in keys}
    others = [key for key in local if key not in claimed and writes[key].version <= plan.version]

    def words(keys: Sequence[str]) -> str:
        return _some([f"{writes[key].effect.name} {key!r} {_WRITES[writes[key].state]}" for key in keys])

    def shown(step: PlanStep, keys: Sequence[str]) -> PlanStep:
        # While the plan stands, a step that is writing under it is merely under way.
        earlier = any(writes[key].version < plan.version for key in keys)
        if keys and (
            step.state is StepState.REPLACED or (step.state in UNFINISHED and (earlier or step.why))
        ):
            weightiest = min((writes[key].state for key in keys), key=list(_WRITES).index)
            return replace(step, writes=words(keys), write_state=weightiest)
        # A pending step has a reason if it was tried.
        if others and (step.state is StepState.REPLACED or (step.state is StepState.PENDING and step.why)):
            return replace(step, writes=f"in this step or another, {words(others)}")
        return step

    return list(map(shown, steps, own))


def progress(found: ProgressSnapshot) -> Progress:
    writes = [ledger.entry(record.key, record.deciding) for record in (*found.landed, *found.in_doubt)]
    setbacks = outstanding.describe(found.outstanding.setbacks)
    line = "; ".join(
        [*([_some(setbacks)] if setbacks else []), *_status(found), *_plan(found), *_writes(found)]
    )
    steps = limits.fit(found.steps, 256 * limits.KIB)
    count = found.landed_count + found.in_doubt_count + found.failed_count
    return Progress(found.intent.id, line, steps, writes, count, found.outstanding)


def _status(found: ProgressSnapshot) -> list[str]:
    intent = found.intent
    status = "idle" if any(hold.idle for hold in intent.holds) else intent.status.replace("_", " ")
    parts = [f"{status} at version {intent.version}"]
    parts += ["observe-only, so NOT FENCED"] if intent.observe_only else []
    last = intent.last_revocation
    parts += [f"{hold.kind} in {hold.scope!r}" for hold in intent.holds if hold.scope][:_NAMED]
    if intent.waiting_for:
        parts.append(f"waiting for {limits.clip(intent.waiting_for)}")
    elif last and last.turn and last.stops_turn and last.version == intent.version:
        parts.append(f"turn {last.turn.number} was stopped")
    elif intent.status is Status.ACTIVE and intent.version > 1 and not intent.taken_up:
        parts.append("no run has taken it up yet")
    if found.open_requests:
        parts.append(
            "waiting for a person: " + _some([f"{inbox.kind(m)} {m.id}" for m in found.open_requests])
        )
    jobs = [f"{w.id} ({w.state})" for w in found.waits if w.next_look]
    if intent.status is Status.ACTIVE and jobs:
        parts.append(f"waiting for {_some(jobs)}")
    if found.failed_tasks:
        parts.append(f"failed: {_some([task.name for task in found.failed_tasks])}")
    return parts


def _plan(found: ProgressSnapshot) -> list[str]:
    done, now, replaced = (
        [step.name for step in found.steps if step.state is state]
        for state in (StepState.COMPLETED, StepState.IN_PROGRESS, StepState.REPLACED)
    )
    if found.outdated:
        return [f"the plan is out of date, with {len(done)} of {len(found.steps)} steps done and still good"]
    some = " in the latest plans" if found.more_plans else ""
    parts = [f"{len(done)} of {len(found.steps) - len(replaced)} steps done{some}"] if found.steps else []
    return (
        parts + ([f"now: {_some(now)}"] if now else []) + ([f"{len(replaced)} replaced"] if replaced else [])
    )


def _writes(found: ProgressSnapshot) -> list[str]:
    def name(record: ledger.Record) -> str:
        state = " (undone)" if record.deciding.state is State.COMPENSATED else ""
        return f"{record.deciding.effect.name} {record.key!r}{state}"

    doubt = [f"{found.in_doubt_count} unsettled, which may have taken effect"] if found.in_doubt_count else []
    doubt += ["the store lost data, so writes may be missing"] if found.incomplete else []
    doubt += (
        [f"{found.failed_count} failed, which may have taken effect in part"] if found.failed_count else []
    )
    doubt += [f"outside the gate: {_some(found.unfenced)}"] if found.unfenced else []
    if not found.landed:
        return doubt or ["nothing written"]
    return [f"written so far: {_some(list(map(name, found.landed)))}", *doubt]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")
