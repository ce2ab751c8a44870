"""Commands that list and stop the turns of a conversation."""

import contextlib
from functools import partial
from typing import Annotated

import typer
from msgspec.structs import asdict

from rescind import NotFound, Page, TurnEntry, Unavailable
from rescind.blocking import Client, connect
from rescind_controlplane.cli import options as opt
from rescind_controlplane.cli.commands.operations import follow_receipt
from rescind_controlplane.cli.render import conversations
from rescind_controlplane.cli.render.output import show, text

app = typer.Typer()
command = app.command(rich_help_panel="Conversations")

Conversation = Annotated[str, typer.Argument(help="The conversation's id.")]
_OPERATIONS = 20


@command
def turns(
    conversation: Conversation, limit: opt.Limit = 10, cursor: opt.Cursor = None, as_json: opt.Json = False
) -> None:
    """List a conversation's turns, newest first, with what each did."""
    with connect() as client:
        page = opt.fetch_pages(partial(client.turns, conversation), limit, cursor)
        accounts = Page([_account(client, turn) for turn in page], page.cursor)
    show(accounts, conversations.turns, as_json=as_json)


@command
def stop_turn(
    conversation: Conversation,
    turn: Annotated[
        str | None, typer.Argument(help="The turn's id, from `turns`; default: the latest.")
    ] = None,
    reason: opt.Reason = "",
    wait: opt.Wait = 30,
    as_json: opt.Json = False,
) -> None:
    """Stop one turn, then show the receipt of that turn alone. The conversation can go on."""
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(connect())
        except Unavailable as error:
            raise Unavailable(f"the turn is NOT stopped: {error}") from None
        if receipt := client.stop_turn(conversation, turn, reason=reason):
            follow_receipt(client, receipt, wait, as_json)
        show(None, lambda _: text(_no_turn(client, conversation, turn)), as_json=as_json)


def _no_turn(client: Client, conversation: str, turn: str | None) -> str:
    said = "There was no turn to stop."
    if turn is not None:
        said = f"No turn with the id {turn!r} was under way. If it had yet to begin, it now never will."
    try:
        client.turns(conversation, limit=1)
    except NotFound:
        return f"{said} There is no conversation {conversation!r}: check the spelling."
    return said


def _account(client: Client, turn: TurnEntry) -> conversations.TurnAccount:
    if turn.epoch is None:
        return conversations.TurnAccount(**asdict(turn))
    page = client.operations(turn.intent, since=turn.epoch, epoch=turn.receipt, limit=_OPERATIONS)
    # One with no receipt was the latest, but a message may have come since the turns were listed.
    operations = [op for op in page if turn.receipt or op.version == turn.version]
    return conversations.TurnAccount(
        **asdict(turn),
        operations=operations,
        more_operations=page.cursor is not None,
        observe_only=client.get(turn.intent, turn.version).observe_only,
    )
