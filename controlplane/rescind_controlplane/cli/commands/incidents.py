"""Commands for an incident: hold what is doing harm, and find what it has done."""

from functools import partial
from typing import Annotated

import typer

from rescind import Page, State
from rescind.blocking import connect
from rescind_controlplane.cli.options import Cursor, Json, Limit, Reason, fetch_pages, parse_time
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import show, text

app = typer.Typer()
command = app.command(rich_help_panel="Many at once")

Effect = Annotated[str | None, typer.Option(help="Select by the name of an effect.")]
Label = Annotated[str | None, typer.Option(help="Select by a label that workers connect with.")]
Moment = Annotated[str | None, typer.Option(help="A time such as 2030-01-02T10:00Z, or an age such as 15m.")]


@command
def hold(effect: Effect = None, label: Label = None, reason: Reason = "", as_json: Json = False) -> None:
    """Block new operations of an effect, or from workers with a label. Their runs wait for a release."""
    with connect() as client:
        held = client.hold(effect=effect, label=label, reason=reason)
    show(held, lambda fence: intents.holds(Page([fence])), as_json=as_json)


@command
def release(effect: Effect = None, label: Label = None, reason: Reason = "", as_json: Json = False) -> None:
    """Lift the hold on an effect or a label."""
    with connect() as client:
        released = client.release(effect=effect, label=label, reason=reason)
    show(released, lambda fence: text(f"Released {fence.selector}."), as_json=as_json)


@command
def holds(cursor: Cursor = None, as_json: Json = False) -> None:
    """List the effects and labels that are held, and the groups that are paused."""
    with connect() as client:
        show(client.holds(cursor=cursor), intents.holds, as_json=as_json)


@command
def search(
    effect: Effect = None,
    state: Annotated[
        State | None, typer.Option(metavar="STATE", help="Only operations in this state.")
    ] = None,
    since: Moment = None,
    until: Moment = None,
    needs_person: Annotated[
        bool, typer.Option("--needs-person", help="Only operations that wait for a person.")
    ] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only tool calls that failed.")] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """Find operations across all intents, newest first."""
    start, end = parse_time("--since", since, -1), parse_time("--until", until, -1)
    with connect() as client:
        search = partial(client.search_operations, effect=effect, state=state, since=start, until=end)
        found = fetch_pages(partial(search, needs_person=needs_person, failed=failed), limit, cursor)
    show(found, intents.found_operations, as_json=as_json)
