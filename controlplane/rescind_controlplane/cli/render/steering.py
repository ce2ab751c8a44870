"""How differences, artifacts, progress, ledgers and undos look in a terminal."""

from collections.abc import Sequence
from datetime import UTC, datetime

from rich.console import Group, RenderableType

from rescind import Artifact, Constraint, Difference, Forecast, Ledgers, Page, Progress, UndoReport
from rescind_controlplane.cli.render import inbox
from rescind_controlplane.cli.render.intents import NOT_FENCED, compact, marked, moment, more
from rescind_controlplane.cli.render.output import facts, table, text


def difference(shown: Difference) -> RenderableType:
    def value(held: object) -> object:
        return text("(none)", "dim") if held is None else text(compact(held), most=300)

    where = f" in the scope {shown.scope!r}" if shown.scope else ""
    about = f"Version {shown.old_version} to {shown.new_version}: {shown.relation}{where}; {shown.guidance}"
    rows = [(change.part, value(change.before), value(change.after)) for change in shown.changes]
    return Group(text(about, "bold"), *_section(["part", "before", "after"], rows))


def forecast(shown: Forecast) -> RenderableType:
    impact = shown.impact
    counts = ", ".join(f"{count} {validity}" for validity, count in shown.artifacts.items())
    about = [
        ("mode", NOT_FENCED if impact.observed else None),
        ("runs that stop", None if impact.observed else impact.runs),
        ("waiting tasks", impact.queued_tasks),
        ("unsettled operations", impact.unsettled_operations),
        ("operations that stay committed", impact.committed_operations),
        ("artifacts", counts or 0),
        ("requests that lapse", len(shown.lapsing)),
    ]
    parts = [text("A dry run; nothing was changed."), difference(shown.difference), "", facts(about)]
    parts += _artifacts([*shown.not_kept, *shown.kept])
    return Group(*parts, *(["", inbox.inbox(Page(shown.lapsing))] if shown.lapsing else []))


def artifacts(page: Page[Artifact]) -> RenderableType:
    return Group(*_artifacts(page.items)[1:] or [text("No artifacts.")], *more(page.cursor))


def artifact(shown: Artifact) -> RenderableType:
    rests_on = shown.depends_on
    states = (f"{state.resource} at {state.reference}" for state in rests_on.states)
    return facts(
        [
            ("artifact", text(f"{shown.name} ({shown.id})", "bold")),
            ("kind", _kind(shown)),
            ("validity", marked(shown.validity)),
            ("why", shown.why),
            ("made", f"under version {shown.version} at {moment(shown.at)}"),
            ("scope", shown.scope),
            ("depends on", ", ".join([*rests_on.parts, *states, *rests_on.artifacts, *rests_on.operations])),
            ("value", None if shown.value is None else compact(shown.value)),
        ]
    )


def progress(shown: Progress) -> RenderableType:
    steps = [
        (step.name, step.scope, marked(step.state), "; ".join(filter(None, (step.writes, step.why))))
        for step in shown.steps
    ]
    writes = [(op.key, op.effect, marked(op.state)) for op in shown.writes]
    return Group(
        text(shown.line, "bold"),
        *_section(["step", "scope", "state", "why"], steps),
        *_section(["key", "effect", "state"], writes),
    )


def ledgers(shown: Ledgers) -> RenderableType:
    state = [(r.id, r.found, r.current, r.left, ", ".join(r.changed_by)) for r in shown.state]
    decisions = [(c.text, c.version, c.reason, "; ".join(c.abandoned)) for c in shown.decisions]
    waits = [(w.id, marked(w.state), w.next_look and moment(w.next_look), w.detail) for w in shown.waits]
    parts = [
        *_constraints(shown.constraints),
        *_section(["resource", "found at", "now", "we left it at", "changed by"], state),
        *_artifacts(shown.evidence),
        *_section(["decision", "v", "because", "abandoned"], decisions),
        *_section(["job", "state", "next look", "note"], waits),
    ]
    return Group(*parts[1:]) if parts else text("Nothing is recorded.")


def constraint(shown: Constraint) -> RenderableType:
    return _constraints([shown])[1]


def undo(shown: UndoReport) -> RenderableType:
    rows = [
        (op.key, op.effect, "call failed" if op.call_failed else marked(op.remedy), op.detail)
        for op in shown.operations
    ]
    about = facts([("intent", text(shown.intent, "bold")), ("summary", shown.summary)])
    return Group(about, *_section(["key", "effect", "remedy", "note"], rows))


def _constraints(found: Sequence[Constraint]) -> list[RenderableType]:
    def standing(each: Constraint) -> str:
        if not each.in_force(datetime.now(UTC)):
            return f"lifted by {each.lifted_by}" if each.lifted_by else "expired"
        return f"until {moment(each.until)}" if each.until else "in force"

    rows = [
        (c.id, c.text, f"{c.actor} ({c.source})", c.scope, standing(c), ", ".join(c.withholds)) for c in found
    ]
    return _section(["id", "constraint", "from", "scope", "state", "withholds"], rows)


def _artifacts(found: Sequence[Artifact]) -> list[RenderableType]:
    rows = [(each.name, _kind(each), each.version, marked(each.validity), each.why) for each in found]
    return _section(["artifact", "kind", "v", "validity", "why"], rows)


def _kind(shown: Artifact) -> str:
    return shown.kind + {None: "", True: " (passed)", False: " (failed)"}[shown.passed]


def _section(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[RenderableType]:
    return ["", table(headings, rows)] if rows else []
