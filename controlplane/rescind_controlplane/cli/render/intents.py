"""How intents, receipts, operations and history look in a terminal."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

import rescind
from rescind_controlplane.cli.render.output import facts, table, text
from rescind_fence.forensics.sentences import stop_words
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.rules import outstanding

T = TypeVar("T")

_NEEDS_PERSON, _CHANGED, _OPEN, _CLEAN = "bold red", "bold yellow", "cyan", "green"
_STYLES: dict[str, str] = {
    rescind.Outcome.RECONCILIATION_REQUIRED: _NEEDS_PERSON,
    rescind.Outcome.BLOCKED: _NEEDS_PERSON,
    rescind.Outcome.PENDING: _OPEN,
    rescind.Outcome.COMMITTED_BEFORE_CANCEL: _CHANGED,
    rescind.Outcome.CANCELLED_AFTER_PARTIAL_WORK: _CHANGED,
    rescind.Outcome.NO_EFFECT_FOUND: _OPEN,
    rescind.Outcome.CANCELLED_BEFORE_EXECUTION: _CLEAN,
    rescind.State.PARTIAL: _NEEDS_PERSON,
    rescind.State.AMBIGUOUS: _NEEDS_PERSON,
    rescind.State.COMMITTED: _CHANGED,
    rescind.State.IN_FLIGHT: _OPEN,
    rescind.State.NOT_FOUND: _OPEN,
    rescind.State.NOT_COMMITTED: _CLEAN,
    rescind.Status.PARTIALLY_COMMITTED: _NEEDS_PERSON,
    rescind.Status.CANCEL_REQUESTED: _OPEN,
    rescind.Status.CANCELLING: _OPEN,
    rescind.Status.PAUSED: _OPEN,
    rescind.Status.DEFERRED: _OPEN,
    rescind.Status.ACTIVE: _CLEAN,
    rescind.Status.BLOCKED_BY_POLICY: _NEEDS_PERSON,
    rescind.Validity.REUSABLE: _CLEAN,
    rescind.Validity.REVERIFY: _CHANGED,
    rescind.RequestState.OPEN: _OPEN,
    rescind.RequestState.VOID: _CHANGED,
    rescind.RequestState.EXPIRED: _CHANGED,
    rescind.Remedy.BEYOND_RECALL: _CHANGED,
    rescind.Remedy.BY_HAND: _NEEDS_PERSON,
    rescind.TurnState.LOST: _CHANGED,
    rescind.TaskState.FAILED: _NEEDS_PERSON,
    rescind.TaskState.BLOCKED: _CHANGED,
    rescind.TaskState.SUCCEEDED: _CLEAN,
}
# Enough of a random id to tell runs apart by eye.
_RUN_ID = 8
NOT_FENCED = text(
    "observe-only, and NOT FENCED: its runs are recorded, and never stopped or refused", _NEEDS_PERSON
)


def intent(shown: rescind.Intent, turn: rescind.TurnEntry | None = None) -> RenderableType:
    """`turn` is the latest, if the intent is a conversation."""
    latest = "" if shown.version == shown.latest_version else f" (the latest is {shown.latest_version})"
    last = shown.last_revocation
    note = f"nothing had ever used the scope {last.scope!r}" if last and last.scope_unused else None
    return facts(
        [
            ("intent", text(shown.id, "bold")),
            ("status", status_of(shown.status, shown.holds)),
            ("mode", NOT_FENCED if shown.observe_only else None),
            (
                "conversation",
                turn and f"its latest turn is {turn.number} ({turn.state}); see `rescind turns`",
            ),
            ("version", f"{shown.version}{latest}, by {shown.actor} at {moment(shown.at)}"),
            ("epoch", shown.epoch),
            ("objective", shown.objective),
            ("parameters", compact(shown.parameters) if shown.parameters else None),
            *(("constraint", constraint) for constraint in shown.constraints),
            *(("group", group) for group in shown.groups),
            ("ceiling", shown.ceiling),
            ("deadline", shown.deadline and moment(shown.deadline)),
            ("needs", ", ".join(shown.needs)),
            ("done when", ", ".join(shown.done_when)),
            ("change", _change(shown, bool(turn))),
            ("reason", shown.reason),
            ("changed", _set_by(shown).plain),
            ("taken up", None if turn else _uptake(shown)),
            ("waiting for", shown.waiting_for),
            *(("tried", tried) for hold in shown.holds if hold.remainder for tried in hold.remainder.tried),
            *(("not enforced" if shown.observe_only else "in force", _hold(hold)) for hold in shown.holds),
            ("note", note),
        ]
    )


def intents(page: rescind.Page[rescind.Intent]) -> RenderableType:
    def status(i: rescind.Intent) -> Text:
        return status_of(i.status, i.holds) + text(", NOT FENCED" * i.observe_only, _NEEDS_PERSON)

    rows = ((i.id, status(i), i.version, moment(i.at), text(i.objective, most=60)) for i in page)
    return paged(page, ["intent", "status", "version", "changed", "objective"], rows, "No intents.")


def receipt(shown: rescind.Receipt, undos: Sequence[rescind.Setback] = ()) -> RenderableType:
    runs, ended = shown.runs, "stopped" if shown.fenced else "ended"
    rows: list[tuple[str, object]] = [
        ("intent", text(shown.intent, "bold")),
        ("covers", _coverage(shown.cause)),
        ("mode", None if shown.fenced else NOT_FENCED),
        ("outcome", marked(shown.outcome)),
        ("summary", shown.summary),
        *(("warning", text(words, _NEEDS_PERSON)) for words in outstanding.describe(undos)),
        ("reason", shown.cause.reason),
        ("state", flags(fenced=shown.fenced, settled=shown.settled, certain=shown.certain)),
        *outside(shown.unfenced),
        ("runs", f"{runs.stopped} of {runs.total} {ended}" if runs.total else None),
        *(("last saved", f"{c.name}, by {c.task or c.run[:_RUN_ID]}") for c in shown.checkpoints),
    ]
    parts: list[RenderableType] = [facts(rows)]
    if shown.operations:
        parts += ["", _operations(shown.operations)]
    if shown.cursor:
        parts.append(
            text(f"More: rescind operations ID --epoch {shown.cause.epoch} --cursor {shown.cursor}", "dim")
        )
    if any(op.undoable for op in shown.operations):
        # Without keys, it would take back what every turn did.
        which = " --key KEY" if shown.cause.turn else ""
        parts.append(text(f"To take back what can be: rescind undo ID{which}", "dim"))
    if shown.needs_person:
        parts.append(text("Look at the target, then: rescind resolve ID KEY STATE --reason '...'", "dim"))
    return Group(*parts)


def operations(page: rescind.Page[rescind.OperationEntry]) -> RenderableType:
    return Group(_operations(page.items) if page.items else text("No operations."), *more(page.cursor))


def operation(shown: rescind.OperationEntry) -> RenderableType:
    attempt = f"attempt {shown.attempt} under version {shown.version}"
    rows: list[tuple[str, object]] = [
        ("key", text(shown.key, "bold")),
        ("state", state_of(shown)),
        ("evidence", shown.evidence),
        ("not fenced", _would_refuse(shown)),
        ("effect", f"{shown.effect} on {shown.target} ({shown.reversibility})"),
        ("scope", shown.scope),
        ("admitted", f"{moment(shown.admitted_at)}, as {attempt}"),
        ("target before", shown.state_before),
        ("target after", shown.state_after),
        ("undoes", shown.undoes),
        ("waiting for", shown.waiting_for),
        ("error" if shown.failed else "detail", shown.detail),
        ("note", "it may have taken effect in part before it failed" if shown.failed else None),
    ]
    if isinstance(shown, rescind.OperationDetail):
        rows += [("idempotency key", shown.idempotency_key), ("arguments", compact(shown.arguments))]
        rows += [("result", compact(shown.result))] if shown.state is rescind.State.COMMITTED else []
    return facts(rows)


def found_operations(page: rescind.Page[rescind.FoundOperation]) -> RenderableType:
    def state(op: rescind.FoundOperation) -> Text:
        return state_of(op) + text(f" ({_would_refuse(op)})" if op.would_refuse else "")

    rows = ((moment(op.admitted_at), op.intent, op.key, op.effect, op.target, state(op)) for op in page)
    return paged(page, ["admitted", "intent", "key", "effect", "target", "state"], rows, "No operations.")


def impact(shown: rescind.Impact) -> RenderableType:
    fields = msgspec.structs.asdict(shown) | {"damaged": shown.damaged or None, "observed": None}
    counts = ((name.replace("_", " "), count) for name, count in fields.items())
    if not (shown.intents or shown.already_ended or shown.damaged):
        return text("A dry run; nothing was changed. No intent is there: check the spelling.", "bold")
    heading = text("A dry run; nothing was changed. It would touch:", "bold")
    observed = f"{shown.observed} of the intents would NOT be fenced: observe-only runs go on after a stop."
    return Group(heading, facts(counts), *([text(observed, _NEEDS_PERSON)] if shown.observed else []))


def holds(page: rescind.Page[rescind.GroupFence]) -> RenderableType:
    rows = ((f.selector, moment(f.pause.at), f.pause.actor, f.pause.reason) for f in page if f.pause)
    return paged(page, ["held", "since", "by", "reason"], rows, "Nothing is held.")


def history(events: Sequence[rescind.Event]) -> RenderableType:
    shown = table(["#", "time (UTC)", "event", "v", "actor", "about"], map(_event_cells, events))
    for column in shown.columns[:4]:
        column.no_wrap = True
    return shown


def event(shown: rescind.Event) -> RenderableType:
    return text("  ".join(map(str, _event_cells(shown))))


def principals(page: rescind.Page[rescind.Principal]) -> RenderableType:
    def grants(principal: rescind.Principal) -> str:
        return ", ".join(
            f"{g.effect or '(any)'} on {g.target or '(any)'}{' (remote)' * g.remote}"
            for g in principal.grants
        )

    rows = (
        (
            p.id,
            p.tenant,
            p.actor,
            p.role + " (turns)" * p.turns + " (observe-only)" * p.observe_only,
            p.worker_class,
            grants(p),
            p.ends_at and moment(p.ends_at),
        )
        for p in page
    )
    return Group(
        table(["id", "tenant", "actor", "role", "class", "grants", "ends"], rows), *more(page.cursor)
    )


def with_mode(render: Callable[[T], RenderableType], observed: bool) -> Callable[[T], RenderableType]:
    """For an answer that does not itself say whether its work is observe-only."""
    return (lambda shown: Group(facts([("mode", NOT_FENCED)]), render(shown))) if observed else render


def status_of(status: rescind.Status, holds: Iterable[rescind.Revocation]) -> Text:
    """To the API, a conversation that went idle is `completed`. Nothing was achieved, so this says idle."""
    idle = status is rescind.Status.COMPLETED and any(hold.idle for hold in holds)
    return text("idle") if idle else marked(status)


def note_on(op: rescind.OperationEntry) -> str:
    note = op.reversibility if op.state is rescind.State.COMMITTED else op.detail
    notes = f"waiting for {op.waiting_for}" if op.waiting_for else note, _would_refuse(op)
    return "; ".join(filter(None, notes))


def _would_refuse(op: rescind.OperationEntry) -> str | None:
    return op.would_refuse and f"observe-only, and would have been refused: {op.would_refuse}"


def outside(unfenced: Sequence[str]) -> list[tuple[str, object]]:
    return [("outside the gate", name) for name in unfenced if name != OBSERVE_ONLY]


def _coverage(cause: rescind.Revocation) -> str | None:
    if cause.turn:
        return f"turn {cause.turn.number} alone, whose id is {cause.turn.id!r}"
    return "every turn until the conversation went idle" if cause.idle else None


def _hold(hold: rescind.Revocation) -> str:
    if hold.idle:
        return f"idle since {moment(hold.at)}; a later message reopens it"
    return hold.describe() + (f", epoch {hold.epoch}" if hold.epoch else "")


def _change(shown: rescind.Intent, conversation: bool) -> str | None:
    last, stop = shown.last_revocation, shown.relation is rescind.Relation.CANCELLED
    made_by = last if stop and last and last.version == shown.version else None
    if made_by and made_by.turn:
        return f"{stop_words(made_by)}; the conversation can go on"
    if stop and conversation and not any(hold.version == shown.version for hold in shown.holds):
        return f"a stop of a turn, or a cancel; `rescind history` says which ({shown.source})"
    return shown.relation and f"{shown.relation} ({shown.source})"


def _set_by(shown: rescind.Intent) -> Text:
    later = [f"{part} (v{version})" for part, version in shown.set_by.items() if version > 1]
    return text(", ".join(later), most=400)


def _uptake(shown: rescind.Intent) -> str | None:
    if made := shown.taken_up:
        return f"by {made.actor} at {moment(made.at)}"
    return "not yet" if shown.version > 1 and shown.status is rescind.Status.ACTIVE else None


def _operations(entries: Sequence[rescind.OperationEntry]) -> RenderableType:
    rows = ((op.key, op.effect, state_of(op), op.evidence, note_on(op)) for op in entries)
    return table(["key", "effect", "state", "evidence", "note"], rows)


def _event_cells(shown: rescind.Event) -> Sequence[object]:
    moved = shown.old_version not in (0, shown.new_version)
    version = f"{shown.old_version}→{shown.new_version}" if moved else shown.new_version
    details = {"scope": shown.scope} | shown.details | {"run": shown.details.get("run", "")[:_RUN_ID]}
    if details.pop("failed", False):
        details |= {"state": "failed", "said": None}
    hidden, kind = ["arguments", "result", "learned_at"], shown.kind
    if (made := rescind.Revocation.of(shown)) and (made.turn or made.idle):
        hidden, kind = [*hidden, "turn", "idle", "relation"], stop_words(made)
    about = " ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in details.items()
        if value and name not in hidden
    )
    time = f"{shown.at:%H:%M:%S.%f}"[:-3]
    return shown.sequence, time, kind, version, shown.actor, f"{about} {shown.reason}".strip()


def marked(value: str) -> Text:
    return text(value, _STYLES.get(value, ""))


def state_of(op: rescind.OperationEntry) -> Text:
    return text("failed", _CHANGED) if op.failed else marked(op.state)


def flags(**flags: bool) -> str:
    return ", ".join(name if true else f"not {name}" for name, true in flags.items())


def paged(
    page: rescind.Page[Any], headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str
) -> Group:
    return Group(table(headings, rows) if page.items else text(empty), *more(page.cursor))


def more(cursor: str | None) -> list[Text]:
    return [text(f"More: --cursor {cursor}", "dim")] if cursor else []


def moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def compact(value: object) -> str:
    return msgspec.json.encode(value).decode()
