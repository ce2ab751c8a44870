"""Commands that queue and show tasks, and set what they may use."""

from functools import partial
from typing import Annotated, Any

import typer

from rescind import Invalid, TaskCall
from rescind.blocking import connect
from rescind_controlplane.cli import options as opt
from rescind_controlplane.cli.render import tasks as task_views
from rescind_controlplane.cli.render.output import show

app = typer.Typer()
command = app.command(rich_help_panel="Tasks")

Slots = Annotated[
    str | None, typer.Option(metavar="NUMBER|none", help="The most tasks of this kind that may run at once.")
]


@command
def submit(
    id: opt.Id,
    name: Annotated[str, typer.Argument(help="The task function's name.")],
    version: Annotated[int, typer.Option(help="The intent version that this work is for.")],
    arguments: Annotated[str, typer.Argument(help="The function's arguments, as a JSON object.")] = "{}",
    scope: opt.Scope = "",
    task_id: Annotated[
        str | None, typer.Option(help="An id for the task, which makes a repeat safe.")
    ] = None,
    priority: Annotated[int, typer.Option(help="From -10 to 10; the highest starts first.")] = 0,
    delay: Annotated[float, typer.Option(help="Seconds before it may start.")] = 0,
    speculative: Annotated[bool, typer.Option("--speculative", help="Start it after other work.")] = False,
    goal: Annotated[str, typer.Option(help="What this task is for, in words.")] = "",
    effects: Annotated[
        list[str] | None, typer.Option("--effect", help="Allow only this effect; may be repeated.")
    ] = None,
    ceiling: opt.Ceiling = None,
    budget: opt.Budget = None,
    artifact: Annotated[str | None, typer.Option(help="A field that its result must have.")] = None,
    evidence: Annotated[
        list[str] | None, typer.Option(help="Another field it must have; repeatable.")
    ] = None,
    restart: Annotated[bool, typer.Option(help="Start it again if its version is superseded.")] = True,
    as_json: opt.Json = False,
) -> None:
    """Queue a task."""
    call = TaskCall(name, opt.parse_json("ARGUMENTS", arguments))
    bounds: dict[str, Any] = {"effects": effects, "ceiling": ceiling, "artifact": artifact}
    with connect() as client:
        made = client.submit(
            call,
            id,
            version=version,
            scope=scope,
            task_id=task_id,
            restart=restart,
            priority=priority,
            delay=delay,
            speculative=speculative,
            goal=goal,
            evidence=evidence or (),
            budget=opt.parse_budget(budget),
            **{name: bound for name, bound in bounds.items() if bound is not None},
        )
    show(made, task_views.task, as_json=as_json)


@command
def tasks(
    id: opt.Id,
    version: Annotated[int | None, typer.Option(help="Only tasks of this intent version.")] = None,
    scope: opt.Scope = "",
    parent: Annotated[str | None, typer.Option(help="Only this task's children.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Leave out tasks that have ended.")] = False,
    limit: opt.Limit = 100,
    cursor: opt.Cursor = None,
    as_json: opt.Json = False,
) -> None:
    """List an intent's tasks, at every depth."""
    with connect() as client:
        listing = partial(client.tasks, id, version=version, scope=scope, parent=parent, live=live)
        found = opt.fetch_pages(listing, limit, cursor)
        show(found, lambda page: task_views.tasks(page, client.count_tasks(id, scope=scope)), as_json=as_json)


@command
def task(
    id: opt.Id, task: Annotated[str, typer.Argument(help="The task's id.")], as_json: opt.Json = False
) -> None:
    """Show a task, with its attempts and its result."""
    with connect() as client:
        show(client.task(id, task), task_views.task, as_json=as_json)


@command
def budget(
    id: opt.Id,
    set: opt.Budget = None,
    version: Annotated[int | None, typer.Option(help="Show what is left for work of this version.")] = None,
    reason: opt.Reason = "",
    as_json: opt.Json = False,
) -> None:
    """Show an intent's budget, or change its allowances with --set."""
    with connect() as client:
        if amounts := opt.parse_budget(set):
            client.set_budget(id, amounts, reason=reason)
        show(client.budget(id, version=version), task_views.budget, as_json=as_json)


@command
def limits(running: Slots = None, speculative: Slots = None, as_json: opt.Json = False) -> None:
    """Show the tenant's admission limits, or change those that are given."""
    with connect() as client:
        given = {"running": running, "speculative": speculative}
        changes = {name: _slots(value) for name, value in given.items() if value is not None}
        show(client.set_limits(**changes) if changes else client.limits(), task_views.limits, as_json=as_json)


def _slots(given: str) -> int | None:
    if given != "none" and not (given.isascii() and given.isdecimal() and len(given) < 16):
        raise Invalid(f"a limit is a whole number, or none, not {given!r}")
    return None if given == "none" else int(given)
