"""Commands about a group of intents, or the whole tenant."""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, NoReturn

import typer

from rescind import WHOLE_TENANT, Invalid, NotFound, Outcome, OutcomePage, RescindError, Unavailable
from rescind._client.groups import Group
from rescind.blocking import Client, connect
from rescind_controlplane.cli.options import Cursor, DryRun, Json, Limit, Reason, Source, Wait, fetch_pages
from rescind_controlplane.cli.render import groups, intents
from rescind_controlplane.cli.render.output import Exit, exit_for, progress_bar, show, text

app = typer.Typer(
    help="List groups of intents; cancel, pause and resume one, or the whole tenant.", no_args_is_help=True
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
            _preview(client, group, as_json)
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
            _show(client, group, as_json)
            raise typer.Exit(Exit.UNSETTLED if status.intents else Exit.NOT_FOUND)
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
            _preview(client, group, as_json)
        else:
            client.pause_group(group, reason=reason, source=source)
            _show(client, group, as_json)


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
        _show(client, group, as_json)


@app.command()
def get(name: Name = None, whole_tenant: WholeTenant = False, as_json: Json = False) -> None:
    """Show the group's size, whether it is paused, and its latest changes."""
    with connect() as client:
        _show(client, _group(name, whole_tenant), as_json)


@app.command("list")
def list_groups(
    words: Annotated[str | None, typer.Option("--text", help="Words that the name must have.")] = None,
    prefix: Annotated[str | None, typer.Option(help="What the name must start with.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """List the groups that have intents, by name, with each one's size and latest stop."""
    with connect() as client:
        found = fetch_pages(partial(client.list_groups, prefix=prefix, text=words), limit, cursor)
        tenant = client.group(WHOLE_TENANT).fence
    show(found, partial(groups.listing, tenant=tenant), as_json=as_json)


@app.command()
def receipt(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    plain: Annotated[
        bool, typer.Option("--plain", help="Say it in words that can be pasted to a customer.")
    ] = False,
    wait: Wait = 0,
    as_json: Json = False,
) -> None:
    """Show what had happened, in all its intents, by the latest cancel or pause to cover the group."""
    with connect() as client:
        _receipt(client, _group(name, whole_tenant), time.monotonic() + wait, as_json, plain=plain)


@app.command()
def outcomes(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    outcome: Annotated[
        Outcome | None, typer.Option("--outcome", metavar="OUTCOME", help="Only intents with this outcome.")
    ] = None,
    notable: Annotated[
        bool, typer.Option("--notable", help="Only intents where something did or may have happened.")
    ] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """List each intent's line in the group's receipt."""
    group = _group(name, whole_tenant)
    with connect() as client, _checking_spelling(client, group, as_json):
        archived = 0

        def fetch(limit: int, cursor: str | None) -> OutcomePage:
            nonlocal archived
            page = client.group_outcomes(group, outcome=outcome, notable=notable, limit=limit, cursor=cursor)
            archived = page.archived
            return page

        found = fetch_pages(fetch, limit, cursor)
        show(
            OutcomePage(found.items, found.cursor, found.damaged, archived), groups.outcomes, as_json=as_json
        )


@app.command()
def export(
    name: Name = None,
    whole_tenant: WholeTenant = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print errors as JSON.")] = False,
) -> None:
    """Print every intent's line in the group's receipt, as CSV for a spreadsheet."""
    group = _group(name, whole_tenant)
    with connect() as client, _checking_spelling(client, group, as_json):
        sys.stdout.buffer.writelines(line.encode() for line in client.export_group(group))
    sys.stdout.flush()


def warn_if_unused(client: Client, **name: str | None) -> None:
    """On standard error. The stop or the hold stands, whether or not its name can be checked."""
    with contextlib.suppress(RescindError):
        if warning := client.check_name(**name).warning:
            print(f"rescind: {text(warning)}", file=sys.stderr)


def _check_spelling(client: Client, group: Group) -> None:
    if isinstance(group, str):
        warn_if_unused(client, group=group)


@contextlib.contextmanager
def _checking_spelling(client: Client, group: Group, as_json: bool) -> Iterator[None]:
    """An error in JSON is all that goes to standard error, since programs parse it."""
    try:
        yield
    except NotFound:
        if not as_json:
            _check_spelling(client, group)
        raise
    _check_spelling(client, group)


def _preview(client: Client, group: Group, as_json: bool) -> None:
    show(client.preview_group(group), intents.impact, as_json=as_json)
    _check_spelling(client, group)


def _show(client: Client, group: Group, as_json: bool) -> None:
    show(client.group(group), groups.status, as_json=as_json)
    _check_spelling(client, group)


def _receipt(client: Client, group: Group, give_up: float, as_json: bool, *, plain: bool = False) -> NoReturn:
    with (
        _checking_spelling(client, group, as_json),
        progress_bar("Counting", client.group(group).intents, quiet=as_json) as advance_to,
    ):
        while True:
            counted = client.group_receipt(group, progress=advance_to)
            if counted.settled or counted.needs_person or time.monotonic() >= give_up:
                break
            time.sleep(_POLL_SECONDS)
    if not plain:
        show(counted, groups.receipt, as_json=as_json)
    elif as_json:
        show(client.plain_receipt(counted), str, as_json=True)
    else:
        # Not through rich, which would wrap it.
        print(client.plain_receipt(counted), flush=True)
    raise typer.Exit(Exit.NOT_FOUND if counted.found_nothing else exit_for(counted))


def _group(name: str | None, whole_tenant: bool) -> Group:
    if (name is None) != whole_tenant:
        raise Invalid("name a group, or pass --whole-tenant, and not both")
    return WHOLE_TENANT if name is None else name
