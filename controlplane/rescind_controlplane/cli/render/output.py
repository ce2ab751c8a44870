"""Printing and exit codes. Users' text reaches the terminal as text: no markup, no control sequences."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeVar

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from rescind_fence.errors import (
    Archived,
    Conflict,
    CursorExpired,
    Forbidden,
    Invalid,
    NotFound,
    RescindError,
    Unavailable,
)
from rescind_fence.limits import UNPRINTABLE
from rescind_fence.model.receipts import GroupReceipt, Receipt
from rescind_fence.wire import Page

T = TypeVar("T")

# Wide when piped, so that a row stays on one line for grep.
console = Console(
    markup=False, emoji=False, highlight=False, width=None if sys.stdout and sys.stdout.isatty() else 400
)


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    INVALID = 2
    NOT_FOUND = 3
    CONFLICT = 4
    FORBIDDEN = 5
    UNAVAILABLE = 6
    # With these two, the stop or the undo was accepted, but its outcome is not yet known.
    UNSETTLED = 7
    NEEDS_PERSON = 8
    # The stop was recorded, but the work is observe-only and may go on.
    NOT_FENCED = 9


_EXITS = {
    Invalid: Exit.INVALID,
    NotFound: Exit.NOT_FOUND,
    Archived: Exit.NOT_FOUND,
    CursorExpired: Exit.NOT_FOUND,
    Conflict: Exit.CONFLICT,
    Forbidden: Exit.FORBIDDEN,
    Unavailable: Exit.UNAVAILABLE,
}


def exit_for(receipt: Receipt | GroupReceipt) -> Exit:
    if not receipt.fenced if isinstance(receipt, Receipt) else receipt.observed:
        return Exit.NOT_FENCED
    return Exit.OK if receipt.settled else Exit.NEEDS_PERSON if receipt.needs_person else Exit.UNSETTLED


def fail(error: RescindError, *, as_json: bool) -> Exit:
    """Print an error on standard error, so that standard output holds data or nothing."""
    if as_json:
        names = "current_version", "result_unknown"
        extras = {name: getattr(error, name) for name in names if hasattr(error, name)}
        print(_json({"error": error.code, "message": _escaped(str(error)), **extras}), file=sys.stderr)
    else:
        print(f"rescind: {error.code}: " + "\n".join(map(_escaped, str(error).split("\n"))), file=sys.stderr)
    return exit_of(error)


def exit_of(error: RescindError) -> Exit:
    return _EXITS.get(type(error), Exit.FAILED)


def show(value: T, render: Callable[[T], RenderableType], *, as_json: bool) -> None:
    if getattr(value, "unjournalled", False) and not as_json:
        print("rescind: this is in force, but the journal does not have it yet; check NATS", file=sys.stderr)
    if as_json:
        print(_json(value), flush=True)
    elif console.is_terminal:
        console.print(render(value), crop=False)
    else:
        with console.capture() as captured:
            console.print(render(value))
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
    if isinstance(value, Page) and value.damaged:
        raise RescindError(
            f"left out, since a stored record is damaged: {', '.join(map(repr, value.damaged))}"
        )


@contextmanager
def progress_bar(label: str, total: int, *, quiet: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that moves the bar. It is drawn in a terminal, and leaves nothing behind."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)


def text(value: object, style: str = "", *, most: int | None = None) -> Text:
    shown = _escaped(str(value))
    return Text(shown if most is None or len(shown) <= most else shown[: most - 1] + "…", style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for heading in headings:
        shown.add_column(heading, overflow="fold")
    for row in rows:
        shown.add_row(*map(_cell, row))
    return shown


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Names and values, leaving out those that are empty."""
    shown = Table.grid(padding=(0, 2))
    shown.add_column(style="dim", no_wrap=True)
    shown.add_column(overflow="fold")
    for name, value in rows:
        if value not in (None, ""):
            shown.add_row(name, _cell(value))
    return shown


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else text("" if value is None else value)


def _escaped(value: str) -> str:
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def _json(value: object) -> str:
    # In ASCII, so that it is safe in any terminal and under any locale.
    return json.dumps(msgspec.to_builtins(value, str_keys=True), separators=(",", ":"))
