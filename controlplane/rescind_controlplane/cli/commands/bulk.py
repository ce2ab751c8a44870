"""Cancelling a list of intents."""

import asyncio
import itertools
import unicodedata
from collections.abc import Callable
from typing import Annotated

import typer
from msgspec import Struct, field
from rich.console import Group, RenderableType

import rescind
from rescind import Archived, Forbidden, Impact, Invalid, NotFound, Outcome, RescindError, Unavailable
from rescind._client import bulk
from rescind_controlplane.cli.inputs.id_lists import AT_ONCE, PassedOver, check_skipped, read_ids
from rescind_controlplane.cli.options import Column, DryRun, Json, Reason, Source, read_file
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import Exit, exit_for, exit_of, progress_bar, show, table, text
from rescind_fence import limits

app = typer.Typer()


class CancelReport(Struct):
    """What `cancel-many` did. Each id on the list is in exactly one of the first five fields."""

    # In a dry run the outcomes are None.
    found: dict[str, Outcome | None] = field(default_factory=dict)
    not_found: list[str] = field(default_factory=list)
    # The cancel may or may not have been made.
    unanswered: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    # With the error that each was answered with.
    failed: dict[str, str] = field(default_factory=dict)
    impact: Impact | None = None
    passed_over: list[PassedOver] = field(default_factory=list)
    # Those of `found` whose work is observe-only, and may go on.
    not_fenced: list[str] = field(default_factory=list)


@app.command("cancel-many", rich_help_panel="Many at once")
def cancel_many(
    file: Annotated[str, typer.Argument(help="Intent ids, as text or CSV; - is standard input.")] = "-",
    column: Column = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    source: Source = None,
    as_json: Json = False,
) -> None:
    """Cancel every intent on a list, and name the ids that were not found. Safe to repeat."""
    listing = read_ids(read_file(file), column)
    limits.text("the reason", reason.encode(errors="replace").decode(), limits.REASON_BYTES)
    ids, unchecked = listing.items, check_skipped(listing)
    with progress_bar("Counting" if dry_run else "Cancelling", len(ids), quiet=as_json) as advance_to:
        report, worst = asyncio.run(_cancel_all(ids, reason, source, dry_run, advance_to))
    report.passed_over = listing.passed_over
    report.unanswered += unchecked
    show(report, _render, as_json=as_json)
    raise typer.Exit(Exit.UNAVAILABLE if unchecked else worst)


async def _cancel_all(
    ids: list[str], reason: str, source: str | None, dry_run: bool, advance_to: Callable[[int], None]
) -> tuple[CancelReport, Exit]:
    report, exits, counter = CancelReport(impact=Impact() if dry_run else None), [Exit.OK], itertools.count(1)

    async def cancel(id: str) -> Outcome | None:
        try:
            _require_possible(id)
            if report.impact is None:
                receipt = await client.cancel(id, reason=reason, source=source)
                exits.append(exit_for(receipt))
                if not receipt.fenced:
                    report.not_fenced.append(id)
                return receipt.outcome
            impact = await _preview(client, id)
            report.impact += impact
            return None
        finally:
            advance_to(next(counter))

    async with rescind.connect() as client:
        done = await bulk.each(client, ids, cancel, AT_ONCE)
    for id, result in done.items():
        if isinstance(result, NotFound):
            report.not_found.append(id)
        elif isinstance(result, Unavailable):
            report.unanswered.append(id)
        elif isinstance(result, RescindError):
            report.failed[id] = f"{result.code}: {result}"
        else:
            report.found[id] = result
    report.not_tried = [id for id in ids if id not in done]
    errors = [error for id, error in done.items() if id in report.failed and isinstance(error, RescindError)]
    if errors and not (report.found or report.unanswered) and all(type(e) is Forbidden for e in errors):
        # The token is at fault, so report that once instead of for every intent.
        raise errors[0]
    # An exit code that means work may still be running outranks one for an unsettled receipt.
    by_severity = [
        (report.unanswered or report.not_tried, Exit.UNAVAILABLE),
        (errors, max(map(exit_of, errors), default=Exit.FAILED)),
        (report.not_found, Exit.NOT_FOUND),
    ]
    return report, next((code for found, code in by_severity if found), max(exits))


def _require_possible(id: str) -> None:
    try:
        limits.name("id", id)
    except Invalid as error:
        raise NotFound(str(error)) from None


async def _preview(client: rescind.Client, id: str) -> Impact:
    try:
        return await client.preview(id)
    except Archived:
        return Impact(already_ended=1)


def _with_cause(id: str) -> str:
    """Explain an id that was not found although it looks just like one that exists."""
    return id if unicodedata.is_normalized("NFC", id) else f"{id} (an accent is stored apart from its letter)"


def _render(report: CancelReport) -> RenderableType:
    parts: list[RenderableType] = []
    if report.impact is not None:
        parts.append(intents.impact(report.impact))
    elif report.found:
        parts.append(
            table(["intent", "outcome"], ((id, intents.marked(o or "")) for id, o in report.found.items()))
        )
    parts += [text(f"Passed over {line}", "dim") for line in report.passed_over]
    problems = {
        "Failed, so perhaps not fenced": [f"{id}: {why}" for id, why in report.failed.items()],
        "Not found": list(map(_with_cause, report.not_found)),
        "No answer, so perhaps not fenced; it is safe to repeat": report.unanswered,
        "Not tried, and NOT fenced": report.not_tried,
        "Observe-only, and NOT fenced": report.not_fenced,
    }
    for heading, ids in problems.items():
        if ids:
            parts.append(text(f"{heading} ({len(ids)}):", "bold red"))
            parts += (text(f"  {id}", most=600) for id in ids)
    return Group(*parts)
