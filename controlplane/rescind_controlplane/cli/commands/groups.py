"""Commands about a group of intents, or the whole tenant."""

import contextlib
import time
from typing import Annotated, NoReturn

import typer

from rescind import WHOLE_TENANT, Invalid, Unavailable
from rescind._client.groups import Group
from rescind.blocking import Client, connect
from rescind_controlplane.cli.options import DryRun, Json, Reason, Source, Wait
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import Exit, exit_for, progress_bar, show

app = typer.Typer(
    help="Cancel, pause and resume a group of intents, or the whole tenant.", no_args_is_help=True
)

Name = Annotated[str | None, typer.Argument(metavar="[GROUP]", help="The group's name.")]
WholeTenant = Annotated[bool, typer.Option("--whole-tenant", help="Every intent of the tenant, not a group.")]
_POLL_SECONDS = 0.2


@app.command()
def cancel(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    reason: Reason = "",
    dry_run: DryRun = False,
    wait: Wait = 30,
    source: Source = None,
    as_json: Json = False,
) -> None:
    """Fence every intent now in the group, then show the reconciler's progress and the receipt."""
    group = _group(name, whole_tenant)
    with connect() as client:
        if dry_run:
            show(client.preview_group(group), intents.impact, as_json=as_json)
            return
        client.cancel_group(group, reason=reason, source=source)
        try:
            give_up, status = time.monotonic() + wait, client.group(group)
        except Unavailable as error:
            raise Unavailable(f"the stop is in force, but its progress cannot be read yet: {error}") from None
        with (
            contextlib.suppress(KeyboardInterrupt),
            progress_bar("In force. Cleaning up", status.intents, quiet=as_json) as advance_to,
        ):
            while status.reached < status.intents and time.monotonic() < give_up:
                time.sleep(_POLL_SECONDS)
                with contextlib.suppress(Unavailable):
                    status = client.group(group)
                advance_to(status.reached)
        if status.reached < status.intents or not wait:
            show(status, intents.group, as_json=as_json)
            raise typer.Exit(Exit.UNSETTLED)
        _receipt(client, group, give_up, as_json)


@app.command()
def pause(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    reason: Reason = "",
    dry_run: DryRun = False,
    source: Source = None,
    as_json: Json = False,
) -> None:
    """Fence the group's work and keep new work out, that of intents created later included."""
    group = _group(name, whole_tenant)
    with connect() as client:
        if dry_run:
            show(client.preview_group(group), intents.impact, as_json=as_json)
        else:
            client.pause_group(group, reason=reason, source=source)
            show(client.group(group), intents.group, as_json=as_json)


@app.command()
def resume(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    pause: Annotated[
        int | None, typer.Option(help="Lift only the pause with this number, which `group get` shows.")
    ] = None,
    reason: Reason = "",
    source: Source = None,
    as_json: Json = False,
) -> None:
    """Lift the group's pause. Its members' own pauses stay."""
    group = _group(name, whole_tenant)
    with connect() as client:
        client.resume_group(group, pause=pause, reason=reason, source=source)
        show(client.group(group), intents.group, as_json=as_json)


@app.command()
def get(name: Name = None, whole_tenant: WholeTenant = False, as_json: Json = False) -> None:
    """Show the group's size, whether it is paused, and its latest changes."""
    with connect() as client:
        show(client.group(_group(name, whole_tenant)), intents.group, as_json=as_json)


@app.command()
def receipt(
    name: Name = None, whole_tenant: WholeTenant = False, wait: Wait = 0, as_json: Json = False
) -> None:
    """Show what had happened, in all its intents, by the group's latest cancel or pause."""
    with connect() as client:
        _receipt(client, _group(name, whole_tenant), time.monotonic() + wait, as_json)


def _receipt(client: Client, group: Group, give_up: float, as_json: bool) -> NoReturn:
    with progress_bar("Counting", client.group(group).intents, quiet=as_json) as advance_to:
        while True:
            counted = client.group_receipt(group, progress=advance_to)
            if counted.settled or counted.needs_person or time.monotonic() >= give_up:
                break
            time.sleep(_POLL_SECONDS)
    show(counted, intents.group_receipt, as_json=as_json)
    found = counted.outcomes or counted.already_ended or counted.damaged
    raise typer.Exit(exit_for(counted) if found else Exit.NOT_FOUND)


def _group(name: str | None, whole_tenant: bool) -> Group:
    if (name is None) != whole_tenant:
        raise Invalid("name a group, or pass --whole-tenant, and not both")
    return WHOLE_TENANT if name is None else name
