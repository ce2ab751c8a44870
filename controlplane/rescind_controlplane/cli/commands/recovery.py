"""The command for a store that may have lost data."""

from typing import Annotated

import typer
from rich.console import RenderableType

from rescind.blocking import connect
from rescind_controlplane.cli.options import Json, Reason
from rescind_controlplane.cli.render.output import Exit, show, table, text
from rescind_fence.errors import Invalid
from rescind_fence.model.recovery import PartitionStatus, Ruling

app = typer.Typer()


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
