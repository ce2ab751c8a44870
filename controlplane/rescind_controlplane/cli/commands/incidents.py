"""Commands for an incident: hold what is doing harm, and find what it has done."""

from functools import partial
from typing import Annotated

import typer

from rescind import Page, State
from rescind.blocking import connect
from rescind_controlplane.cli.commands.groups import warn_if_unused
from rescind_controlplane.cli.options import Cursor, Json, Limit, Reason, parse_time
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render import search as search_views
from rescind_controlplane.cli.render.output import show, text
from rescind_fence.limits import PAGE_ITEMS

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
        warn_if_unused(client, effect=effect, label=label)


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
    value: Annotated[
        str | None, typer.Option(help="Only operations with an argument that equals this, at any depth.")
    ] = None,
    argument: Annotated[
        str | None, typer.Option(help="With --value, the argument's name, such as order or order.id.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Only operations of this group's intents.")] = None,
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
    """Find operations across all intents, newest first, such as those on one order."""
    start, end = parse_time("--since", since, -1), parse_time("--until", until, -1)
    with connect() as client:
        fetch = partial(client.search_operations, value=value, argument=argument, group=group, effect=effect)
        fetch = partial(fetch, state=state, since=start, until=end, needs_person=needs_person, failed=failed)
        found = fetch(limit=min(limit, PAGE_ITEMS), cursor=cursor)
        while found.cursor and len(found) < limit:
            found += fetch(limit=min(limit - len(found), PAGE_ITEMS), cursor=found.cursor)
    show(found, partial(search_views.results, continued=cursor is not None), as_json=as_json)
