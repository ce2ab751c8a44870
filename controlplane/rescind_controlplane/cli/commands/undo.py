"""Commands that undo operations, and that settle many by hand."""

import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from rescind import Invalid, NotFound, OperationEntry, Remedy, RescindError, Unavailable, UndoReport
from rescind._client.undo import attested
from rescind.blocking import Client, connect
from rescind_controlplane.cli.inputs.id_lists import Listing, check_skipped, read_ids, read_operations
from rescind_controlplane.cli.options import Attested, Checked, Column, Id, Json, Reason, Scope, read_file
from rescind_controlplane.cli.render import steering
from rescind_controlplane.cli.render.output import Exit, exit_of, show, table

T = TypeVar("T")

app = typer.Typer()

Effect = Annotated[str | None, typer.Option(help="Only operations of this effect.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait; the undo goes on either way.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what can be undone, and change nothing.")]


@app.command(rich_help_panel="Stopping and accounting")
def undo(
    id: Id,
    key: Annotated[list[str] | None, typer.Option(help="Undo only this operation key; repeatable.")] = None,
    effect: Effect = None,
    scope: Scope = "",
    reason: Reason = "",
    wait: Wait = 30,
    dry_run: DryRun = False,
    as_of: Annotated[
        int | None, typer.Option(help="From --dry-run --json; leaves alone what was admitted after that.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Reverse or offset what an intent did, latest first. Safe to repeat."""
    with connect() as client:
        report = client.undo(
            id, scope=scope, keys=key, effect=effect, reason=reason, wait=wait, dry_run=dry_run, as_of=as_of
        )
    show(report, steering.undo, as_json=as_json)
    raise typer.Exit(_exit(report))


@app.command("undo-many", rich_help_panel="Many at once")
def undo_many(
    file: Annotated[
        str | None, typer.Argument(help="Intent ids, as text or CSV; - is standard input.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Every intent of this group, in place of a file.")] = None,
    column: Column = None,
    effect: Effect = None,
    reason: Reason = "",
    wait: Wait = 30,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Undo every intent on a list, or in a group. Safe to repeat."""
    if (file is None) == (group is None):
        raise Invalid("give a file, or --group, and not both")
    listed = None if file is None else _entries(read_ids(read_file(file), column))
    with connect() as client:
        ids = listed or _members(client, group or "")
        done = client.undo_many(ids, effect=effect, reason=reason, wait=wait, dry_run=dry_run)
    _finish({(id,): result for id, result in done.items()}, ["intent"], as_json)


@app.command("resolve-many", rich_help_panel="Many at once")
def resolve_many(
    file: Annotated[
        str, typer.Argument(help="Output of `rescind search --json`, or CSV with intent and key; - is stdin.")
    ],
    state: Attested,
    reason: Checked,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the operations, and change nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Record that every operation on a list ended in the same way. Safe to repeat."""
    operations = _entries(read_operations(read_file(file), attested(state)))
    if dry_run:
        pairs = [op if isinstance(op, tuple) else (op.intent, op.key) for op in operations]
        show(pairs, lambda rows: table(["intent", "key"], rows), as_json=as_json)
        return
    with connect() as client:
        _finish(client.resolve_many(operations, state, reason=reason), ["intent", "key"], as_json)


def _entries(listing: Listing[T]) -> list[T]:
    if unchecked := check_skipped(listing):
        raise Unavailable(f"no answer came on whether {unchecked[0]!r} is an id; nothing was changed")
    for line in listing.passed_over:
        print(f"rescind: passed over {line}", file=sys.stderr)
    return listing.items


def _members(client: Client, group: str) -> list[str]:
    if not (ids := client.group_members(group)):
        raise NotFound(f"no intent is in the group {group!r}")
    return ids


def _finish(
    done: Mapping[Any, UndoReport | OperationEntry | RescindError], names: list[str], as_json: bool
) -> NoReturn:
    def item(name: Iterable[str], result: object) -> dict[str, Any]:
        which: dict[str, Any] = dict(zip(names, name, strict=True))
        if isinstance(result, RescindError):
            return which | {"error": result.code, "message": str(result)}
        return which | {"result": result}

    def words(result: UndoReport | OperationEntry | RescindError) -> str:
        if isinstance(result, RescindError):
            return f"{result.code}: {result}"
        return result.summary if isinstance(result, UndoReport) else result.state

    rows = [(*name, words(result)) for name, result in done.items()]
    show([item(*pair) for pair in done.items()], lambda _: table([*names, "result"], rows), as_json=as_json)
    # An error comes first, since it means that something was not even asked for.
    errors = [exit_of(result) for result in done.values() if isinstance(result, RescindError)]
    raise typer.Exit(
        max(errors or [_exit(r) for r in done.values() if isinstance(r, UndoReport)], default=Exit.OK)
    )


def _exit(report: UndoReport) -> Exit:
    if any(op.remedy in (Remedy.FAILED, Remedy.BY_HAND) and not op.call_failed for op in report.operations):
        return Exit.NEEDS_PERSON
    return Exit.OK if report.finished else Exit.UNSETTLED
