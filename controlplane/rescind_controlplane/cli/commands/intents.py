"""Commands that make, change and show intents."""

from functools import partial
from typing import Annotated

import typer

from rescind import Status
from rescind.blocking import connect
from rescind_controlplane.cli import options as opt
from rescind_controlplane.cli.options import fetch_pages, parse_budget, parse_json, parse_time
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import show

app = typer.Typer()
command = app.command(rich_help_panel="Intents")

Objective = Annotated[str, typer.Argument(help="What is wanted.")]


@command
def create(
    objective: Objective,
    id: Annotated[str | None, typer.Option(help="Made up if not given.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    parameters: opt.Parameters = None,
    constraints: opt.Constraints = None,
    ceiling: opt.Ceiling = None,
    deadline: opt.Deadline = None,
    needs: opt.Needs = None,
    done_when: opt.DoneWhen = None,
    budget: opt.Budget = None,
    reason: opt.Reason = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Make version 1 of an intent."""
    with connect() as client:
        made = client.create(
            objective,
            id=id,
            groups=group or (),
            parameters=parse_json("--parameters", parameters),
            constraints=constraints,
            ceiling=ceiling,
            deadline=parse_time("--deadline", deadline),
            needs=needs or (),
            done_when=done_when or (),
            budget=parse_budget(budget),
            reason=reason,
            source=source,
        )
    show(made, intents.intent, as_json=as_json)


@command
def get(
    id: opt.Id,
    version: Annotated[int | None, typer.Option(help="A past version.")] = None,
    as_json: opt.Json = False,
) -> None:
    """Show an intent."""
    with connect() as client:
        show(client.get(id, version), intents.intent, as_json=as_json)


@app.command("list", rich_help_panel="Intents")
def list_intents(
    status: Annotated[
        Status | None, typer.Option(metavar="STATUS", help="Only those with this status.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Only those in this group.")] = None,
    words: Annotated[
        str | None,
        typer.Option("--text", help="Only those with these words in their id, objective or groups."),
    ] = None,
    needs_person: Annotated[
        bool, typer.Option("--needs-person", help="Only those that are blocked.")
    ] = False,
    limit: opt.Limit = 50,
    cursor: opt.Cursor = None,
    as_json: opt.Json = False,
) -> None:
    """List intents, newest first."""
    with connect() as client:
        listing = partial(client.list, status=status, group=group, text=words, needs_person=needs_person)
        found = fetch_pages(listing, limit, cursor)
    show(found, intents.intents, as_json=as_json)


@command
def supersede(
    id: opt.Id,
    objective: Objective,
    expected_version: opt.Expected,
    scope: opt.Scope = "",
    parameters: opt.Parameters = None,
    constraints: opt.Constraints = None,
    ceiling: opt.Ceiling = None,
    deadline: opt.Deadline = None,
    reason: opt.Reason = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Replace the objective, and fence the work done for the old one."""
    with connect() as client:
        made = client.supersede(
            id,
            objective,
            expected_version=expected_version,
            scope=scope,
            parameters=parse_json("--parameters", parameters),
            constraints=constraints,
            ceiling=ceiling,
            deadline=parse_time("--deadline", deadline),
            reason=reason,
            source=source,
        )
    show(made, intents.intent, as_json=as_json)


@command
def pause(
    id: opt.Id,
    scope: opt.Scope = "",
    reason: opt.Reason = "",
    dry_run: opt.DryRun = False,
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Fence the work, and keep new work out until it is resumed."""
    with connect() as client:
        if dry_run:
            show(client.preview(id, scope=scope), intents.impact, as_json=as_json)
        else:
            show(client.pause(id, scope=scope, reason=reason, source=source), intents.intent, as_json=as_json)


@command
def defer(
    id: opt.Id,
    until: Annotated[str, typer.Argument(help="A time such as 2030-01-02T10:00Z, or a wait such as 2h.")],
    scope: opt.Scope = "",
    reason: opt.Reason = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Fence the work, and put it back until a set time."""
    moment = parse_time("UNTIL", until)
    assert moment is not None
    with connect() as client:
        made = client.defer(id, moment, scope=scope, reason=reason, source=source)
    show(made, intents.intent, as_json=as_json)


@command
def resume(
    id: opt.Id,
    scope: opt.Scope = "",
    pause: Annotated[
        int | None, typer.Option(help="The epoch of the pause to lift; refuse any other.")
    ] = None,
    reason: opt.Reason = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Lift a pause, a deferral or a block."""
    with connect() as client:
        made = client.resume(id, scope=scope, pause=pause, reason=reason, source=source)
    show(made, intents.intent, as_json=as_json)


@command
def reopen(
    id: opt.Id,
    expected_version: opt.Expected,
    objective: Annotated[str | None, typer.Argument(help="Kept if not given.")] = None,
    scope: opt.Scope = "",
    deadline: opt.Deadline = None,
    reason: opt.Reason = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Go on from a cancel or another ending, as a new version. A deadline that has passed is dropped."""
    with connect() as client:
        made = client.reopen(
            id,
            objective,
            expected_version=expected_version,
            scope=scope,
            deadline=parse_time("--deadline", deadline),
            reason=reason,
            source=source,
        )
    show(made, intents.intent, as_json=as_json)


@command
def history(
    id: opt.Id,
    after: Annotated[int, typer.Option(help="Start after this sequence number.")] = 0,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing events, one to a line.")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Show every change and gate decision, in order."""
    with connect() as client:
        if follow:
            for event in client.watch(id, after=after):
                show(event, intents.event, as_json=as_json)
        else:
            show(client.history(id, after=after), intents.history, as_json=as_json)
