"""Cancelling a list of intents."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from msgspec import Struct, field
from rich.console import Group, RenderableType

import rescind
from rescind import Archived, Impact, Invalid, NotFound, Outcome, Unavailable
from rescind_controlplane.cli import views
from rescind_controlplane.cli.id_lists import read_ids
from rescind_controlplane.cli.options import DryRun, Json, Reason, Source, read_file
from rescind_controlplane.cli.output import Exit, exit_for, progress_bar, show, table, text
from rescind_fence import limits

app = typer.Typer()

_AT_ONCE = 32


class Account(Struct):
    """Every id on the list is in exactly one of the first four."""

    # With no outcome in a dry run.
    found: dict[str, Outcome | None] = field(default_factory=dict)
    not_found: list[str] = field(default_factory=list)
    # The cancel may or may not have been made.
    unanswered: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    impact: Impact | None = None


@app.command("cancel-many", rich_help_panel="Many at once")
def cancel_many(
    file: Annotated[str, typer.Argument(help="Text or CSV; - is standard input.")] = "-",
    column: Annotated[
        str | None, typer.Option(help="A heading, a number from 1, or 0 for whole lines.")
    ] = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    source: Source = None,
    as_json: Json = False,
) -> None:
    """Cancel every intent on a list, and name the ids that were not found. Safe to repeat."""
    ids = read_ids(read_file(file), column)
    limits.text("the reason", reason.encode(errors="replace").decode(), limits.REASON_BYTES)
    with progress_bar("Counting" if dry_run else "Cancelling", len(ids), quiet=as_json) as advance_to:
        account, worst = asyncio.run(_cancel_all(ids, reason, source, dry_run, advance_to))
    show(account, _render, as_json=as_json)
    raise typer.Exit(
        Exit.UNAVAILABLE if account.unanswered else Exit.NOT_FOUND if account.not_found else worst
    )


async def _cancel_all(
    ids: list[str], reason: str, source: str | None, dry_run: bool, advance_to: Callable[[int], None]
) -> tuple[Account, Exit]:
    account, exits = Account(impact=Impact() if dry_run else None), [Exit.OK]

    async def work(client: rescind.Client, remaining: Iterator[str]) -> None:
        # After one goes unanswered, each of the rest would only wait out the same outage.
        while not account.unanswered and (id := next(remaining, None)) is not None:
            try:
                limits.name("id", id)
            except Invalid:
                account.not_found.append(id)
                continue
            try:
                if account.impact is None:
                    receipt = await client.cancel(id, reason=reason, source=source)
                    account.found[id] = receipt.outcome
                    exits.append(exit_for(receipt))
                else:
                    impact = await client.preview(id)
                    account.found[id], account.impact = None, account.impact + impact
            except Archived:
                # A cancel is answered with a receipt, so this was a preview.
                account.found[id] = None
                account.impact = account.impact and account.impact + Impact(already_ended=1)
            except NotFound:
                account.not_found.append(id)
            except Unavailable:
                account.unanswered.append(id)
            advance_to(len(account.found) + len(account.not_found))

    remaining = iter(ids)
    async with rescind.connect() as client:
        await asyncio.gather(*(work(client, remaining) for _ in range(_AT_ONCE)))
    position = {id: at for at, id in enumerate(ids)}
    account.found = {id: account.found[id] for id in ids if id in account.found}
    account.not_found.sort(key=position.__getitem__)
    account.not_tried = list(remaining)
    return account, max(exits)


def _render(account: Account) -> RenderableType:
    parts: list[RenderableType] = []
    if account.impact is not None:
        parts.append(views.impact(account.impact))
    elif account.found:
        parts.append(
            table(["intent", "outcome"], ((id, views.marked(o or "")) for id, o in account.found.items()))
        )
    problems = {
        "Not found": account.not_found,
        "No answer, so perhaps not fenced; it is safe to repeat": account.unanswered,
        "Not tried, and NOT fenced": account.not_tried,
    }
    for heading, ids in problems.items():
        if ids:
            parts += [
                text(f"{heading} ({len(ids)}):", "bold red"),
                *(text(f"  {id}", most=220) for id in ids),
            ]
    return Group(*parts)
