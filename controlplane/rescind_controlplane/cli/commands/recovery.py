"""The commands that erase an intent's content, and that reopen a store that may have lost data."""

import sys
from typing import Annotated

import typer
from rich.console import RenderableType

from rescind.blocking import connect
from rescind_controlplane.cli.options import Id, Json, Reason
from rescind_controlplane.cli.render.output import Exit, show, table, text
from rescind_fence.errors import Invalid
from rescind_fence.model.erasure import Erasure
from rescind_fence.model.recovery import PartitionStatus, Ruling

app = typer.Typer()


@app.command(rich_help_panel="Looking back")
def erase(
    id: Id,
    reason: Annotated[str, typer.Option("--reason", "-r", help="Why. It is kept, so name no person.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    despite_failures: Annotated[
        bool, typer.Option("--despite-failures", help="Erase it even if an undo or a clean-up has failed.")
    ] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to be done.")] = 30,
    as_json: Json = False,
) -> None:
    """Erase an ended intent's content for good, and keep its account. It needs an admin's token."""
    if not yes:
        if not sys.stdin.isatty():
            raise Invalid("an erasure cannot be taken back, and there is no terminal to ask at; pass --yes")
        typer.confirm(f"Erase the content of {id!r}? It cannot be restored or reopened", abort=True, err=True)
    with connect() as client:
        found = client.erase(id, reason=reason, despite_failures=despite_failures, wait=wait)
    _report(found, as_json)


@app.command(rich_help_panel="Looking back")
def erasure(id: Id, as_json: Json = False) -> None:
    """Show how far an intent's erasure has got. It erases nothing, and needs an admin's token."""
    with connect() as client:
        found = client.erasure(id)
    _report(found, as_json)


def _report(found: Erasure, as_json: bool) -> None:
    show(found, _erasure, as_json=as_json)
    raise typer.Exit(Exit.OK if found.done else Exit.NEEDS_PERSON if found.journal_until else Exit.UNSETTLED)


def _erasure(found: Erasure) -> RenderableType:
    names = ", ".join(map(repr, (found.intent, *found.continued_in)))
    if found.journal_until is None:
        return text(f"The content of {names} is still being erased. `rescind erasure` says when it is done.")
    said = f"The content of {names} is erased"
    if found.files_left:
        said += (
            f" from Redis, but may still be in the archive, as {', '.join(found.files_left)}. "
            "Put that in the folder of a replica that has --archive, or delete it"
        )
    return text(f"{said}. The journal drops its copy by {found.journal_until:%Y-%m-%d %H:%M:%S} UTC.")


@app.command(rich_help_panel="Running Rescind")
def recover(
    accept_loss: Annotated[
        bool,
        typer.Option(
            "--accept-loss", help="Reopen despite lost data. Receipts will say that they are incomplete."
        ),
    ] = False,
    nothing_lost: Annotated[
        bool,
        typer.Option("--nothing-lost", help="Assert that Redis lost nothing, if the journal cannot tell."),
    ] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Show which partitions are closed and why, or reopen them. It needs the root token."""
    if accept_loss and nothing_lost:
        raise Invalid("give --accept-loss or --nothing-lost, not both")
    with connect() as client:
        if accept_loss or nothing_lost:
            ruled = client.recover(Ruling.ACCEPT_LOSS if accept_loss else Ruling.NOTHING_LOST, reason=reason)
            opening = f"{len(ruled)} partitions will open in a few seconds."
            show(ruled, lambda _: text(opening if ruled else "No partition needed you."), as_json=as_json)
            return
        found = client.partitions()
    show(found, _closed, as_json=as_json)
    closed = _not_open(found)
    raise typer.Exit(
        Exit.NEEDS_PERSON if any(p.needs_admin for p in closed) else Exit.UNSETTLED if closed else Exit.OK
    )


def _closed(found: list[PartitionStatus]) -> RenderableType:
    if not (closed := _not_open(found)):
        return text(f"All {len(found)} partitions are open.")
    rows = [(p.partition, p.closed or "it has yet to be compared with the journal") for p in closed]
    return table(["partition", "closed because"], rows)


def _not_open(partitions: list[PartitionStatus]) -> list[PartitionStatus]:
    return [p for p in partitions if p.closed or not p.verified]
