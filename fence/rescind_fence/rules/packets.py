"""Putting what the ledgers hold into a packet's seven parts. In each, what matters most comes first."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, limits
from rescind_fence.model.artifacts import Artifact, Validity
from rescind_fence.model.differences import Difference
from rescind_fence.model.inbox import Approval, InboxRequest, Proposal, Question, RequestState
from rescind_fence.model.intents import ENDINGS, Revocation, StopKind
from rescind_fence.model.notes import Choice, Constraint, Resource
from rescind_fence.model.packets import Item, Packet, Part
from rescind_fence.model.tasks import Task
from rescind_fence.policy.rulebook import Rulebook, Then
from rescind_fence.records import ledger
from rescind_fence.rules import inbox, outstanding
from rescind_fence.rules.progress import UNFINISHED, ProgressSnapshot

ITEMS = 20
_OBJECTIVE = 4000


class PacketInputs(Struct, frozen=True):
    """One more of each than a part shows, where there are more."""

    snapshot: ProgressSnapshot
    change: Difference | None
    # Why each of `done_when` does not stand; empty if it does.
    unmet: list[str]
    policy: int
    rules: Rulebook
    constraints: list[Constraint]
    resources: list[Resource]
    # The arguments and the result of each operation that landed.
    values: list[tuple[Any, Any]]
    recent_requests: list[InboxRequest]
    checks: list[Artifact]
    waiting_tasks: list[Task]
    cleanups_pending: int
    cleanups_failed: int
    choices: list[Choice]
    work: list[Artifact]


def packet(found: PacketInputs, at: datetime, sequence: int) -> Packet:
    parts = (_wanted, _allowed, _resources, _changed, _checked, _unknown, _next)
    intent = found.snapshot.intent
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


def _wanted(found: PacketInputs) -> Iterator[Item]:
    intent = found.snapshot.intent
    yield Item(
        "objective",
        intent.objective[:_OBJECTIVE] + ("… (cut short)" if intent.objective[_OBJECTIVE:] else ""),
    )
    for check, unmet in zip(intent.done_when, found.unmet, strict=True):
        yield Item("done when", f"{check!r} passes; so far, {unmet or 'it has'}", check)
    if not intent.done_when:
        yield Item("done when", "no check is named; completion needs evidence in words")
    if intent.deadline:
        yield Item("deadline", _moment(intent.deadline))
    if change := found.change:
        where, why = _if(" in the scope {!r} alone", change.scope), _if(" ({})", intent.reason)
        moved = "".join(
            f"; {c.part} from {_json(c.before, 60)} to {_json(c.after, 60)}" for c in change.changes[:4]
        )
        yield Item("latest change", f"{change.relation}{where}, by {intent.actor}{why}{moved}")
    for name, value in intent.parameters.items():
        yield Item("parameter", f"{name} = {_json(value)}", name[: limits.NAME_LENGTH])


def _allowed(found: PacketInputs) -> Iterator[Item]:
    intent, book = found.snapshot.intent, found.rules
    policy = f"policy {found.policy} applies" if found.policy else "there is no policy"
    policy += ", and forbids what no rule fits" if book.deny_by_default else ""
    labels = _if("; a worker needs the labels {}", ", ".join(intent.needs))
    yield Item(
        "authority", f"effects up to {intent.ceiling}; privileged ones need an approval; {policy}{labels}"
    )
    # What the gate enforces leads, and a worker's own notes must not push an owner's off the page.
    for each in sorted(found.constraints, key=lambda each: (each.source == "worker", not each.withholds)):
        terms = _if("; in {}", each.scope) + _if("; until {}", each.until and _moment(each.until))
        terms += _if("; withholds {}", ", ".join(each.withholds))
        yield Item("constraint", f"{each.text[:300]} [from {each.actor} ({each.source}){terms}]", each.id)
    for item in found.recent_requests:
        if isinstance(item, Approval) and item.state in (RequestState.APPROVED, RequestState.REJECTED):
            until = _if(
                ", until {}", item.state is RequestState.APPROVED and item.expires and _moment(item.expires)
            )
            decided = f"{item.state} by {item.decided_by}{until}{_if(': {}', item.note)}"
            yield Item("approval", f"{_about(item)} was {decided}", item.id)
    for rule in book.rules:
        if rule.then is not Then.ALLOW or book.deny_by_default:
            checks = _if(" ({})", ", ".join(rule.checks))
            yield Item("rule", f"{rule.then}{checks}: {rule.match}{_if('; {}', rule.reason)}")
    for certificate in book.competence or ():
        yield Item("competence", f"{certificate.worker_class}: {certificate.match}")


def _resources(found: PacketInputs) -> Iterator[Item]:
    for each in found.resources:
        text = f"{each.id} was found at {each.found}"
        if each.left:
            text += f"; this intent left it at {each.left}"
        if each.current != (each.left or each.found):
            text += f"; it has since been seen at {each.current}"
        yield Item("resource", text, each.id)


def _changed(found: PacketInputs) -> Iterator[Item]:
    for record, (arguments, result) in zip(found.snapshot.landed, found.values, strict=True):
        op = ledger.entry(record.key, record.deciding)
        what = f"{op.effect} {op.key!r} on {op.target} is {op.state}"
        kind = f"it undoes {op.undoes!r}" if op.undoes else f"{op.reversibility}; version {op.version}"
        moved = (
            f", from {op.state_before} to {op.state_after or 'an unknown state'}" if op.state_before else ""
        )
        gave = "" if result is None else f" gave {_json(encoding.visible(result), 100)}"
        given = _json(encoding.visible(arguments), 150)
        yield Item("operation", f"{what} ({kind}){moved}: {given}{gave}", op.key)


def _checked(found: PacketInputs) -> Iterator[Item]:
    for each in found.checks:
        result = {None: "", True: " passed", False: " FAILED"}[each.passed]
        shown = "" if each.value in (None, "") else f": {_json(each.value)}"
        yield Item(each.kind, f"{each.name}{result} [{_validity(each)}]{shown}", each.id)
    for item in found.recent_requests:
        if isinstance(item, Question) and item.state is RequestState.ANSWERED:
            yield Item("answer", f"{item.decided_by} said {item.answer!r} to: {item.text}", item.id)


def _unknown(found: PacketInputs) -> Iterator[Item]:
    snapshot, intent = found.snapshot, found.snapshot.intent
    undos = [setback for setback in snapshot.outstanding.setbacks if setback.undo]
    for setback, words in zip(undos, outstanding.describe(undos), strict=True):
        yield Item("undo", words + _if(": {}", setback.detail), setback.key)
    if snapshot.incomplete:
        yield Item("loss", "the store lost data, so writes may be missing: check the targets")
    if snapshot.failed_count:
        calls = f"{snapshot.failed_count} tool call{'s' * (snapshot.failed_count > 1)}"
        yield Item("operation", f"{calls} failed, and may have taken effect in part")
    if snapshot.unfenced:
        yield Item("unfenced", f"what was done outside the gate is not known: {', '.join(snapshot.unfenced)}")
    for record in (*snapshot.landed, *snapshot.in_doubt):
        op = ledger.entry(record.key, record.deciding)
        if any(setback.key == op.key for setback in undos):
            continue
        if record.to_be_undone:
            yield Item("undo", f"{op.effect} {op.key!r} is to be undone, and has not been", op.key)
        elif op.needs_person or record in snapshot.in_doubt:
            waiting = _if("; waiting for {}", op.waiting_for)
            text = f"{op.effect} {op.key!r} is {op.state}, and may have taken effect{waiting}"
            yield Item("operation", text, op.key)
    for hold in intent.holds:
        if (left := hold.remainder) and (left.blocker or left.tried):
            yield Item(
                hold.kind,
                f"{_if('{}: ', left.blocker)}{hold.reason}; tried: {'; '.join(left.tried) or 'nothing'}",
            )
    if intent.waiting_for and not intent.holds:
        yield Item(intent.status, f"waiting for {intent.waiting_for}")
    for item in (*snapshot.open_requests, *_unanswered(found)):
        yield Item(
            inbox.kind(item), f"{item.id} is {item.state}: {_if('{}: ', _about(item))}{item.text}", item.id
        )
    for failed in snapshot.failed_tasks:
        yield Item("task", f"{failed.name} failed under version {failed.version}: {failed.error}", failed.id)
    if found.cleanups_failed or found.cleanups_pending:
        yield Item(
            "clean-up", f"{found.cleanups_failed} failed, and {found.cleanups_pending} are still to do"
        )
    for wait in snapshot.waits:
        watched = wait.next_look and wait.version == intent.version and not _whole_hold(found)
        then = "nobody may be watching it"
        if wait.next_look and watched:
            then = f"next look at {_moment(wait.next_look)}"
        text = f"{wait.id} was {wait.state} at {_moment(wait.at)}; {then}{_if(' ({})', wait.detail)}"
        yield Item("job", text, wait.id)
    for task in found.waiting_tasks:
        yield Item("task", f"{task.name} waits for {task.waiting_for}", task.id)


def _next(found: PacketInputs) -> Iterator[Item]:
    snapshot, intent, whole = found.snapshot, found.snapshot.intent, _whole_hold(found)
    yield from map(_condition, intent.holds[: ITEMS // 4])
    if whole and whole.kind in ENDINGS:
        return
    if intent.waiting_for and not intent.holds:
        yield Item("condition", f"wait for {intent.waiting_for}")
    if snapshot.in_doubt:
        yield Item(
            "condition", "wait for the operations in doubt to be settled; never repeat one under another key"
        )
    for item in snapshot.open_requests[: ITEMS // 4]:
        if isinstance(item, Approval) and item.hold is not None:
            yield Item(
                "condition", f"no effect{_if(' in {!r}', item.hold)} is admitted until {item.id} is decided"
            )
    if undecided := [item.id for item in (*snapshot.open_requests, *_unanswered(found))]:
        yield Item("condition", f"do not guess what a person has not decided: {', '.join(undecided)}")
    unfinished = [step for step in snapshot.steps if step.state in UNFINISHED]
    if snapshot.outdated:
        advice = "the plan is of an earlier version: plan again, and keep what is still good"
    elif snapshot.failed_tasks or found.waiting_tasks:
        advice = "first see to the tasks that failed or are waiting"
    else:
        remaining = unfinished or snapshot.more_plans
        advice = (
            "go on with the plan" if remaining else "no planned step remains: plan, or verify and complete"
        )
    yield Item("run", f"{'then, ' if whole else ''}under version {intent.version}, {advice}")
    shown = [step for step in snapshot.steps if snapshot.outdated or step.state in UNFINISHED]
    steps = [
        Item(
            "step",
            f"{s.name}{_if(' in {}', s.scope)} is {s.state}{_if(' ({})', s.writes)}{_if(': {}', s.why)}",
            s.name,
        )
        for s in shown
    ]
    yield from steps[: ITEMS // 2]
    for choice in found.choices:
        older = choice.version != intent.version
        when = f"under version {choice.version}, so it may no longer hold: " if older else ""
        abandoned = _if("; abandoned: {}", "; ".join(choice.abandoned))
        yield Item("decided", f"{when}{choice.text}, because {choice.reason}{abandoned}", choice.id)
    yield from (Item(each.kind, f"{each.name} [{_validity(each)}]", each.id) for each in found.work)
    yield from steps[ITEMS // 2 :]


def _condition(hold: Revocation) -> Item:
    left, verb = hold.remainder, "reopens" if hold.kind in ENDINGS else "resumes"
    needs = f" Needed{_if(' from {}', left.owner)}: {left.needs}." if left and left.needs else ""
    advice = f"do nothing{' there' if hold.scope else ''} unless an owner {verb} it"
    if hold.kind is StopKind.CONDITIONALLY_COMPLETE:
        advice = "an owner completes it once the last step is done"
    return Item("condition", f"{advice}.{needs} It was {hold.describe()}")


def _whole_hold(found: PacketInputs) -> Revocation | None:
    return next((hold for hold in found.snapshot.intent.holds if not hold.scope), None)


def _unanswered(found: PacketInputs) -> list[InboxRequest]:
    expired = (
        m for m in found.recent_requests if isinstance(m, Question) and m.state is RequestState.EXPIRED
    )
    return [item for item in expired if item.version == found.snapshot.intent.version]


def _about(item: InboxRequest) -> str:
    if isinstance(item, Approval):
        return f"{item.effect} {item.key!r} {_json(item.arguments, 150)}"
    return (_json(item.patch, 200) if item.patch else item.stop or "") if isinstance(item, Proposal) else ""


def _validity(artifact: Artifact) -> str:
    reusable = artifact.validity is Validity.REUSABLE
    return artifact.validity if reusable else f"{artifact.validity}: {artifact.why}"


def _if(template: str, value: object) -> str:
    return template.format(value) if value else ""


def _json(value: object, most: int = limits.DETAIL_LENGTH) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= most else text[: most - 1] + "…"


def _moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"
