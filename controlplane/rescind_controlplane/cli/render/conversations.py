"""How a conversation's turns look in a terminal."""

from collections.abc import Iterator
from shlex import quote

from msgspec import field
from rich.console import Group, RenderableType
from rich.text import Text

from rescind import OperationEntry, Page, TurnEntry
from rescind_controlplane.cli.render.intents import NOT_FENCED, marked, moment, more, note_on, state_of
from rescind_controlplane.cli.render.output import facts, text


class TurnAccount(TurnEntry, frozen=True):
    """A turn, with the first of its operations."""

    operations: list[OperationEntry] = field(default_factory=list)
    more_operations: bool = False
    observe_only: bool = False


def turns(page: Page[TurnAccount]) -> RenderableType:
    if not page.items:
        return text("No turns: this intent is not a conversation.")
    blocks = [part for turn in page for part in (facts(_rows(turn)), "")]
    return Group(*blocks[:-1], *more(page.cursor))


def _rows(turn: TurnAccount) -> Iterator[tuple[str, object]]:
    yield (
        "turn",
        Text.assemble(text(turn.number, "bold"), ", ", marked(turn.state), f", at {moment(turn.at)}"),
    )
    yield "id", turn.id
    yield "message", turn.text
    yield "mode", NOT_FENCED if turn.observe_only else None
    for op in turn.operations:
        note = text(f" ({said})" if (said := note_on(op)) else "")
        yield "did", Text.assemble(text(f"{op.effect} {op.key!r}: "), state_of(op), note)
    if turn.version and not turn.operations:
        yield "did", text("no operation is recorded", "dim")
    if turn.more_operations:
        until = f" --epoch {turn.receipt}" if turn.receipt else ""
        yield "more", text(f"rescind operations {quote(turn.intent)} --since {turn.epoch}{until}", "dim")
    if turn.receipt:
        yield "receipt", text(f"rescind receipt {quote(turn.intent)} --epoch {turn.receipt}", "dim")
