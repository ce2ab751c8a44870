"""Commands that look back, at a live intent or at an export of one."""

import io
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import typer

from rescind.blocking import Client, connect
from rescind_controlplane.cli.options import Id, Json
from rescind_controlplane.cli.render import feed, forensics
from rescind_controlplane.cli.render.output import show
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.forensics import explanation
from rescind_fence.forensics import export as exports
from rescind_fence.forensics import replay as replays
from rescind_fence.model.feed import NOW, OLDEST, FeedEntry

app = typer.Typer()
command = app.command(rich_help_panel="Looking back")

From = Annotated[
    str | None,
    typer.Option("--from", metavar="FILE", help="Read an export instead of connecting; - is standard input."),
]


@command
def events(
    cursor: Annotated[
        str | None,
        typer.Option(
            help="Start after this entry's cursor, or at `now` or `oldest`. "
            "Default: `now`, or `oldest` with --no-follow."
        ),
    ] = None,
    kinds: Annotated[
        list[str] | None, typer.Option("--kind", help="Show only events of this kind. May be repeated.")
    ] = None,
    follow: Annotated[bool, typer.Option(help="Keep printing new events.")] = True,
    limit: Annotated[int | None, typer.Option(min=1, max=2**31, help="Exit after so many events.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each entry as a line of JSON, with its cursor.")
    ] = False,
) -> None:
    """Follow the events of all the tenant's intents and groups."""
    if cursor is None:
        cursor = NOW if follow else OLDEST
    with connect() as client:
        read = client.watch_all if follow else partial(_so_far, client)
        for entry in itertools.islice(read(cursor=cursor, kinds=kinds or ()), limit):
            show(entry, feed.entry, as_json=as_json)


def _so_far(client: Client, *, cursor: str, kinds: Sequence[str]) -> Iterator[FeedEntry]:
    more = True
    while more:
        page = client.events(cursor=cursor, kinds=kinds, limit=limits.PAGE_ITEMS)
        yield from page.items
        cursor, more = page.cursor, page.more


@command
def export(
    id: Id, as_json: Annotated[bool, typer.Option("--json", help="Print errors as JSON too.")] = False
) -> None:
    """Print an intent's versions and history as JSON Lines."""
    with connect() as client:
        sys.stdout.writelines(client.export(id))
    sys.stdout.flush()


@command
def replay(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The intent's id, unless --from.")] = None,
    at: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The event's number; default: the last.")
    ] = None,
    file: From = None,
    as_json: Json = False,
) -> None:
    """Rebuild what the control plane held, and each run had reported, just after an event."""
    if file is not None:
        _, versions, fold = _read(file, id, at)
        replays.require_reached(fold, at)
        found = replays.replay(fold, versions[fold.version])
    elif id is None:
        raise Invalid("name an intent, or an export with --from FILE")
    else:
        with connect() as client:
            found = client.replay(id, at=at)
    show(found, forensics.replay, as_json=as_json)


@command
def explain(
    names: Annotated[
        list[str],
        typer.Argument(metavar="[ID] KEY", help="The intent's id (unless --from) and the operation's key."),
    ],
    file: From = None,
    as_json: Json = False,
) -> None:
    """Explain an operation: its version, the gate's decisions, who knew what, and how it ended."""
    *ids, key = names
    if len(ids) > 1 or (file is None and not ids):
        raise Invalid("give an intent and an operation's key, or a key and an export with --from FILE")
    if file is not None:
        _, versions, fold = _read(file, ids[0] if ids else None, None)
        found = explanation.explain(fold, key, versions)
    else:
        with connect() as client:
            found = client.explain(ids[0], key)
    show(found, forensics.explanation, as_json=as_json)


def _read(file: str, id: str | None, until: int | None) -> exports.Contents:
    name = "standard input" if file == "-" else file
    try:
        with open(0 if file == "-" else file, "rb") as data:
            # Windows PowerShell's `>` writes UTF-16. Bad bytes are let through, to be named with their line.
            encoding = json.detect_encoding(data.peek(4))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            with io.TextIOWrapper(data, encoding, errors) as lines:
                contents = exports.read(lines, until)
    except OSError as error:
        raise Invalid(f"{name} cannot be read: {error.strerror}") from None
    except Invalid as error:
        raise Invalid(f"{name}: {error}") from None
    if id not in (None, contents.header.intent):
        raise Invalid(f"{name} is an export of intent {contents.header.intent!r}, not {id!r}")
    return contents
