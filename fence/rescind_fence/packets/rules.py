"""Putting what the ledgers hold into words."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.artifacts.model import Artifact, Validity
from rescind_fence.inbox import rules as inbox
from rescind_fence.inbox.model import Approval, Matter, MatterState, Question
from rescind_fence.intents import fences
from rescind_fence.intents.fences import Fence
from rescind_fence.intents.model import ENDINGS, Intent, Status, StopKind
from rescind_fence.notes.model import Choice, Constraint, Plan, PlanStep, Resource, StepState, Wait, WaitState
from rescind_fence.operations.model import OperationEntry, State
from rescind_fence.packets.model import Item, Packet, Part, Progress

ITEMS = 20
_OBJECTIVE = 4000
LANDED = (State.COMMITTED, State.PARTIAL, State.COMPENSATED)
IN_DOUBT = (State.AMBIGUOUS, State.IN_FLIGHT, State.NOT_FOUND)
_UNFINISHED = (StepState.PENDING, StepState.IN_PROGRESS)


class Dossier(Struct, frozen=True):
    """One more of each than a part shows, where there are more."""

    intent: Intent
    steps: list[PlanStep]
    landed: list[OperationEntry]
    in_doubt: list[OperationEntry]
    constraints: list[Constraint]
    resources: list[Resource]
    choices: list[Choice]
    waits: list[Wait]
    matters: list[Matter]
    checks: list[Artifact]
    work: list[Artifact]
    policy: int


def steps_of(plan: Plan, path: Sequence[Fence]) -> list[PlanStep]:
    """What a version had not finished when it ended is not going to be done as planned."""
    if (fate := fences.fate(path, plan.version)) is None:
        return list(plan.steps)
    causes = [c for f in path for c in (f.hold if fate is StopKind.CANCELLED else None, f.replaced_by) if c]
    why = (
        f"the work was {max(causes, key=lambda cause: cause.epoch).describe()}"
        if causes
        else "the work ended"
    )
    return [
        replace(s, state=StepState.REPLACED, why=why) if s.state in _UNFINISHED else s for s in plan.steps
    ]


def progress(
    intent: Intent, steps: list[PlanStep], writes: list[OperationEntry], landed: int, in_doubt: int
) -> Progress:
    def named(state: StepState) -> list[str]:
        return [step.name for step in steps if step.state is state]

    done, replaced, now = named(StepState.COMPLETED), named(StepState.REPLACED), named(StepState.IN_PROGRESS)
    parts = [f"{intent.status.replace('_', ' ')} at version {intent.version}"]
    if intent.waiting_for:
        parts.append(f"waiting for {limits.clip(intent.waiting_for)}")
    elif intent.status is Status.ACTIVE and intent.version > 1 and not intent.taken_up:
        parts.append("no run has taken it up yet")
    if steps:
        parts.append(f"{len(done)} of {len(steps) - len(replaced)} steps done")
        parts += [f"now: {', '.join(now[:3])}"] if now else []
        parts += [f"{len(replaced)} replaced"] if replaced else []
    shown = [
        f"{op.effect} {op.key!r}" + (" (undone)" if op.state is State.COMPENSATED else "")
        for op in writes
        if op.state in LANDED
    ]
    some = ", ".join(shown[:3]) + (f" and {landed - 3} more" if landed > 3 else "")
    parts.append(
        f"written so far: {some}" if landed else "no write is known yet" if in_doubt else "nothing written"
    )
    parts += [f"{in_doubt} unsettled, which may have taken effect"] if in_doubt else []
    return Progress(
        intent.id, "; ".join(parts), limits.fit(steps, 256 * limits.KIB), writes, landed + in_doubt
    )


def packet(found: Dossier, at: datetime, sequence: int) -> Packet:
    parts = (_wanted, _allowed, _resources, _changed, _checked, _unknown, _next)
    intent = found.intent
    return Packet(
        intent.id, intent.version, intent.status, at, sequence, *(_part(part(found)) for part in parts)
    )


def _part(items: Iterable[Item]) -> Part:
    taken = list(islice(items, ITEMS + 1))
    shown = [
        item if item.kind == "objective" else replace(item, text=limits.clip(item.text))
        for item in taken[:ITEMS]
    ]
    return Part(shown, more=len(taken) > ITEMS)


def _wanted(found: Dossier) -> Iterator[Item]:
    intent = found.intent
    cut = "… (cut short)" if len(intent.objective) > _OBJECTIVE else ""
    yield Item("objective", intent.objective[:_OBJECTIVE] + cut)
    if intent.done_when:
        yield Item("done when", f"these checks have passed: {', '.join(intent.done_when)}")
    else:
        yield Item("done when", "no check is named; completion needs evidence in words")
    if intent.deadline:
        yield Item("deadline", _moment(intent.deadline))
    if intent.relation:
        why = f": {intent.reason}" if intent.reason else ""
        yield Item("latest change", f"{intent.relation}, by {intent.actor} ({intent.source}){why}")
    for name, value in intent.parameters.items():
        yield Item("parameter", f"{name} = {_json(value)}", name[: limits.NAME_LENGTH])


def _allowed(found: Dossier) -> Iterator[Item]:
    intent = found.intent
    policy = f"policy {found.policy} applies" if found.policy else "there is no policy"
    labels = f"; a worker needs the labels {', '.join(intent.needs)}" if intent.needs else ""
    yield Item(
        "authority", f"effects up to {intent.ceiling}; privileged ones need an approval; {policy}{labels}"
    )
    # A worker's own notes must not push an owner's off the page.
    for each in sorted(found.constraints, key=lambda each: each.source == "worker"):
        terms = [f"from {each.actor} ({each.source})", *([f"in {each.scope}"] if each.scope else [])]
        terms += [f"until {_moment(each.until)}"] if each.until else []
        terms += [f"withholds {', '.join(each.withholds)}"] if each.withholds else []
        yield Item("constraint", f"{each.text} [{'; '.join(terms)}]", each.id)
    for matter in found.matters:
        if isinstance(matter, Approval) and matter.state in (MatterState.APPROVED, MatterState.REJECTED):
            until = (
                f", until {_moment(matter.expires)}"
                if matter.expires and matter.state is MatterState.APPROVED
                else ""
            )
            yield Item(
                "approval",
                f"{matter.effect} {matter.key!r} was {matter.state} by {matter.decided_by}{until}",
                matter.id,
            )


def _resources(found: Dossier) -> Iterator[Item]:
    for each in found.resources:
        text = f"{each.id} was found at {each.found}"
        if each.left:
            text += f"; this intent left it at {each.left}"
        if each.current != (each.left or each.found):
            text += f"; it has since been seen at {each.current}"
        yield Item("resource", text, each.id)


def _changed(found: Dossier) -> Iterator[Item]:
    for op in found.landed:
        moved = (
            f", from {op.state_before} to {op.state_after or 'an unknown state'}" if op.state_before else ""
        )
        about = f"{op.reversibility}; version {op.version}"
        text = f"{op.effect} {op.key!r} on {op.target} is {op.state} ({about}){moved}"
        yield Item("operation", text, op.key)


def _checked(found: Dossier) -> Iterator[Item]:
    for each in found.checks:
        result = {None: "", True: " passed", False: " FAILED"}[each.passed]
        shown = "" if each.value in (None, "") else f": {limits.clip(_json(each.value))[:300]}"
        yield Item(each.kind, f"{each.name}{result} [{_validity(each)}]{shown}", each.id)
    for matter in found.matters:
        if isinstance(matter, Question) and matter.state is MatterState.ANSWERED:
            yield Item("answer", f"{matter.decided_by} said {matter.answer!r} to: {matter.text}", matter.id)


def _unknown(found: Dossier) -> Iterator[Item]:
    for op in (*(op for op in found.landed if op.needs_person), *found.in_doubt):
        waiting = f"; waiting for {op.waiting_for}" if op.waiting_for else ""
        yield Item(
            "operation", f"{op.effect} {op.key!r} is {op.state}, and may have taken effect{waiting}", op.key
        )
    for hold in found.intent.holds:
        if (left := hold.remainder) and (left.blocker or left.tried):
            kind = f"{left.blocker}: " if left.blocker else ""
            yield Item(hold.kind, f"{kind}{hold.reason}; tried: {'; '.join(left.tried) or 'nothing'}")
    for matter in found.matters:
        if matter.state is MatterState.OPEN or (
            isinstance(matter, Question) and matter.state is MatterState.EXPIRED
        ):
            about = f"{matter.effect} {matter.key!r}: " if isinstance(matter, Approval) else ""
            yield Item(inbox.kind(matter), f"{matter.state} ({matter.id}): {about}{matter.text}", matter.id)
    for wait in found.waits:
        if wait.state is not WaitState.DONE:
            then = f"next look at {_moment(wait.next_look)}" if wait.next_look else "given up"
            yield Item(
                "job",
                f"{wait.id} is {wait.state}; {then}" + (f" ({wait.detail})" if wait.detail else ""),
                wait.id,
            )


def _next(found: Dossier) -> Iterator[Item]:
    intent = found.intent
    for hold in intent.holds:
        left = hold.remainder
        needs = (
            f" Needed{f' from {left.owner}' if left.owner else ''}: {left.needs}."
            if left and left.needs
            else ""
        )
        unless = f"unless an owner {'reopens' if hold.kind in ENDINGS else 'resumes'} it"
        where = " there" if hold.scope else ""
        yield Item("condition", f"do nothing{where} {unless}.{needs} It was {hold.describe()}")
    if any(hold.kind in ENDINGS and not hold.scope for hold in intent.holds):
        return
    if intent.waiting_for and not intent.holds:
        yield Item("condition", f"wait for {intent.waiting_for}")
    if found.in_doubt:
        yield Item(
            "condition", "wait for the operations in doubt to be settled; never repeat one under another key"
        )
    if waiting := [matter.id for matter in found.matters if matter.state is MatterState.OPEN]:
        yield Item("condition", f"do not guess what a person has yet to decide: {', '.join(waiting)}")
    yield Item("run", f"work under version {intent.version}")
    unfinished = [step for step in found.steps if step.state in _UNFINISHED]
    for step in unfinished[: ITEMS // 2]:
        yield Item(
            "step", f"{step.name} ({step.state}{f', in {step.scope}' if step.scope else ''})", step.name
        )
    if not unfinished:
        yield Item("step", "no planned step remains: plan, or verify and complete")
    for choice in found.choices:
        abandoned = f"; abandoned: {'; '.join(choice.abandoned)}" if choice.abandoned else ""
        yield Item(
            "decided",
            f"under version {choice.version}: {choice.text}, because {choice.reason}{abandoned}",
            choice.id,
        )
    for each in found.work:
        yield Item(each.kind, f"{each.name} [{_validity(each)}]", each.id)
    for step in unfinished[ITEMS // 2 :]:
        yield Item("step", f"{step.name} ({step.state})", step.name)


def _validity(artifact: Artifact) -> str:
    return (
        artifact.validity
        if artifact.validity is Validity.REUSABLE
        else f"{artifact.validity}: {artifact.why}"
    )


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"
