"""Commands that stop work and account for it."""

import contextlib
import sys
import time
from typing import Annotated, NoReturn

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner

from rescind import Archived, Invalid, Receipt, RescindError, Setback, Unavailable
from rescind.blocking import Client, connect
from rescind_controlplane.cli import options as opt
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import Exit, console, exit_for, show

app = typer.Typer()
command = app.command(rich_help_panel="Stopping and accounting")

Key = Annotated[str, typer.Argument(metavar="KEY", help="The operation's key.")]
Epoch = Annotated[int | None, typer.Option(help="Use the stop with this epoch, not the latest.")]
_REFRESH_SECONDS = 0.25


@command
def cancel(
    id: opt.Id,
    reason: opt.Reason = "",
    scope: opt.Scope = "",
    wait: opt.Wait = 30,
    dry_run: opt.DryRun = False,
    expected_version: opt.MaybeExpected = None,
    source: opt.Source = None,
    leave_fence: Annotated[
        bool, typer.Option("--leave-fence", help="Cancel the id in advance, even if no intent has it yet.")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Fence the work at once, then show the receipt as it settles. Safe to repeat."""
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(connect())
        except Unavailable as error:
            raise Unavailable(f"the work is NOT fenced: {error}") from None
        if dry_run:
            show(client.preview(id, scope=scope), intents.impact, as_json=as_json)
            return
        first = client.cancel(
            id,
            reason=reason,
            scope=scope,
            expected_version=expected_version,
            leave_fence=leave_fence,
            source=source,
        )
        follow_receipt(client, first, wait, as_json)


@command
def receipt(
    id: opt.Id,
    epoch: Epoch = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Say it in words that can be pasted to a customer.")
    ] = False,
    turn: Annotated[str | None, typer.Option(help="With --plain: the id of a conversation's turn.")] = None,
    wait: opt.Wait = 0,
    as_json: opt.Json = False,
) -> None:
    """Show what had happened by the latest cancel, supersede or pause, or in the latest turn to end."""
    if turn is not None and not plain:
        raise Invalid("--turn goes with --plain; `rescind turns` gives the --epoch of a turn's full receipt")
    with connect() as client:
        if not plain:
            follow_receipt(client, client.receipt(id, epoch=epoch), wait, as_json)
        found = client.plain_receipt(id, epoch=epoch, turn=turn, wait=wait)
    if as_json:
        show(found, str, as_json=True)
    else:
        # Not through rich, which would wrap it.
        print(found.text, flush=True)
    unsettled = Exit.NEEDS_PERSON if found.needs_person else Exit.UNSETTLED
    raise typer.Exit(Exit.NOT_FENCED if not found.fenced else Exit.OK if found.settled else unsettled)


@command
def operations(
    id: opt.Id,
    epoch: Epoch = None,
    since: Annotated[
        int | None, typer.Option(help="Only those from this epoch on, such as a turn's.")
    ] = None,
    limit: opt.Limit = 100,
    cursor: opt.Cursor = None,
    as_json: opt.Json = False,
) -> None:
    """List an intent's operations, led by those that changed the world."""
    with connect() as client:
        page = client.operations(id, epoch=epoch, since=since, limit=limit, cursor=cursor)
        observed = not as_json and client.get(id).observe_only
    show(page, intents.with_mode(intents.operations, observed), as_json=as_json)


@command
def operation(id: opt.Id, key: Key, as_json: opt.Json = False) -> None:
    """Show one operation, with what you need to look for it at its target."""
    with connect() as client:
        found = client.operation(id, key)
        observed = not as_json and client.get(id, found.version).observe_only
    show(found, intents.with_mode(intents.operation, observed), as_json=as_json)


@command
def resolve(
    id: opt.Id,
    key: Key,
    state: opt.Attested,
    reason: opt.Checked,
    result: Annotated[str | None, typer.Option(help="What a committed operation returned, as JSON.")] = None,
    attempt: Annotated[int | None, typer.Option(help="Refuse unless this is the latest attempt.")] = None,
    as_json: opt.Json = False,
) -> None:
    """Record how an operation ended, after checking at its target yourself."""
    with connect() as client:
        settled = client.resolve(
            id, key, state, reason=reason, result=opt.parse_json("--result", result), attempt=attempt
        )
    show(settled, intents.operation, as_json=as_json)


def follow_receipt(client: Client, receipt: Receipt, wait: float, as_json: bool) -> NoReturn:
    """Show a receipt as it settles, and exit with its code."""
    give_up, state = time.monotonic() + wait, "Fenced" if receipt.fenced else "NOT fenced"
    spinner = Spinner("dots", f"{state}. Finding out how the rest ended; Ctrl-C stops only the waiting.")

    def view() -> RenderableType:
        return Group(intents.receipt(receipt), "", spinner)

    live = Live(console=console, get_renderable=view, transient=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        live if console.is_terminal and not as_json else contextlib.nullcontext(),
    ):
        while (left := give_up - time.monotonic()) > 0:
            # Once it has settled, wait once more, so that the runs have time to stop.
            last = receipt.settled
            seconds = left if last else min(left, _REFRESH_SECONDS)
            with contextlib.suppress(Unavailable, Archived):
                receipt = client.receipt(receipt.intent, epoch=receipt.cause.epoch, wait=seconds)
            if last or (receipt.needs_person and receipt.reconciled):
                break
    show(receipt, lambda it: intents.receipt(it, _failed_undos(client, it)), as_json=as_json)
    if receipt.cause.turn:
        _warn_of_other_turns(client, receipt)
    raise typer.Exit(exit_for(receipt))


def _failed_undos(client: Client, receipt: Receipt) -> list[Setback]:
    """Those of the receipt's operations, or of the whole intent if it does not show them all."""
    keys = {op.key for op in receipt.operations if op.undoable}
    if keys or receipt.cursor:
        with contextlib.suppress(RescindError):
            setbacks = client.progress(receipt.intent).outstanding.setbacks
            return [it for it in setbacks if it.undo and (it.key in keys or receipt.cursor)]
    return []


def _warn_of_other_turns(client: Client, receipt: Receipt) -> None:
    """A turn's receipt can be settled while an operation of another turn is in doubt."""
    with contextlib.suppress(Unavailable, Archived):
        if count := client.preview(receipt.intent).unsettled_operations:
            what = "1 operation is" if count == 1 else f"{count} operations are"
            print(
                f"rescind: in the whole conversation, {what} unsettled; see `rescind turns`", file=sys.stderr
            )
