"""Commands for an incident: hold what is doing harm, and find what it has done."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from rescind import Invalid, Page, State
from rescind.blocking import connect
from rescind_controlplane.cli import views
from rescind_controlplane.cli.options import Cursor, Json, Limit, Reason, fill
from rescind_controlplane.cli.output import show, text

app = typer.Typer()
command = app.command(rich_help_panel="Many at once")

Effect = Annotated[str | None, typer.Option(help="The effect's name.")]
Label = Annotated[str | None, typer.Option(help="A label that workers connect with.")]
Moment = Annotated[str | None, typer.Option(help="A time such as 2030-01-02T10:00Z, or an age such as 15m.")]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@command
def hold(effect: Effect = None, label: Label = None, reason: Reason = "", as_json: Json = False) -> None:
    """Admit no operation of an effect, or from workers with a label. Runs go on, and wait."""
    with connect() as client:
        held = client.hold(effect=effect, label=label, reason=reason)
    show(held, lambda fence: views.holds(Page([fence])), as_json=as_json)


@command
def release(effect: Effect = None, label: Label = None, reason: Reason = "", as_json: Json = False) -> None:
    """Lift a hold."""
    with connect() as client:
        released = client.release(effect=effect, label=label, reason=reason)
    show(released, lambda fence: text(f"Released {fence.selector}."), as_json=as_json)


@command
def holds(cursor: Cursor = None, as_json: Json = False) -> None:
    """List the effects and labels that are held, and the groups that are paused."""
    with connect() as client:
        show(client.holds(cursor=cursor), views.holds, as_json=as_json)


@command
def search(
    effect: Effect = None,
    state: Annotated[State | None, typer.Option(metavar="STATE", help="Only those in this state.")] = None,
    since: Moment = None,
    until: Moment = None,
    limit: Limit = 100,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """Find operations across all intents, newest first."""
    start, end = _moment("--since", since), _moment("--until", until)
    with connect() as client:
        found = fill(
            lambda room, at: client.search_operations(
                effect=effect, state=state, since=start, until=end, limit=room, cursor=at
            ),
            limit,
            cursor,
        )
    show(found, views.found_operations, as_json=as_json)


def _moment(option: str, given: str | None) -> datetime | None:
    if given is None:
        return None
    if age := re.fullmatch(r"([0-9]{1,4})([smhd])", given):
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    try:
        moment = datetime.fromisoformat(given)
    except ValueError:
        raise Invalid(f"{option} must be a time such as 2030-01-02T10:00Z, or an age such as 15m") from None
    # Times are shown in UTC, so one that is pasted back means UTC.
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
