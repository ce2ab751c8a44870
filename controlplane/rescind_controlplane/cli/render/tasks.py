"""How tasks, budgets and admission limits look in a terminal."""

from rich.console import Group, RenderableType

from rescind import AdmissionLimits, Balance, Page, Pot, Task, TaskCounts
from rescind_controlplane.cli.render.intents import compact, marked, moment, more
from rescind_controlplane.cli.render.output import facts, table, text


def task(shown: Task) -> RenderableType:
    result = shown.result
    about = facts(
        [
            ("task", text(shown.id, "bold")),
            ("state", marked(shown.state)),
            ("call", f"{shown.name} {compact(shown.arguments)}"),
            ("goal", shown.terms.goal),
            ("version", shown.version),
            ("scope", shown.scope),
            ("parent", shown.parent),
            ("due", shown.due and moment(shown.due)),
            ("waiting for", shown.waiting_for),
            ("error", shown.error),
            ("stale result" if result and result.stale else "result", result and compact(result.value)),
        ]
    )
    rows = ((a.number, a.version, moment(a.started_at), a.ending, a.error) for a in shown.attempts)
    attempts = table(["attempt", "v", "started", "ending", "error"], rows)
    return Group(about, "", attempts) if shown.attempts else about


def tasks(page: Page[Task], counts: TaskCounts) -> RenderableType:
    rows = (
        (t.id, t.name, marked(t.state), t.version, t.scope, t.parent, text(t.waiting_for or t.error, most=60))
        for t in page
    )
    headings = ["task", "name", "state", "v", "scope", "parent", "note"]
    listed = table(headings, rows) if page.items else text("No tasks.")
    total = f"In all: {counts.running} running, {counts.waiting} waiting, {counts.ended} ended."
    return Group(listed, text(total, "dim"), *more(page.cursor))


def budget(pots: dict[Pot, Balance]) -> RenderableType:
    rows = ((pot, *map(_amount, (b.allowed, b.spent, b.left))) for pot, b in pots.items())
    return table(["pot", "allowed", "spent", "left"], rows)


def limits(shown: AdmissionLimits) -> RenderableType:
    return facts([("running", _amount(shown.running)), ("speculative", _amount(shown.speculative))])


def _amount(value: float | None) -> str:
    return "no limit" if value is None else f"{value:f}".rstrip("0").rstrip(".")
