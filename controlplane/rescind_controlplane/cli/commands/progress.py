"""Commands that show where work has got to, and write in its ledgers."""

from functools import partial
from typing import Annotated

import typer

from rescind import ArtifactKind
from rescind.blocking import connect
from rescind_controlplane.cli.options import Cursor, Id, Json, Limit, Reason, Scope, fetch_pages, parse_time
from rescind_controlplane.cli.render import steering
from rescind_controlplane.cli.render.output import show, text

app = typer.Typer()
command = app.command(rich_help_panel="Where it has got to")


@command
def progress(id: Id, as_json: Json = False) -> None:
    """Show the plan's steps, and the writes so far."""
    with connect() as client:
        show(client.progress(id), steering.progress, as_json=as_json)


@command
def packet(id: Id, as_json: Json = False) -> None:
    """Print a handover in Markdown: what another agent or person needs to continue the work."""
    with connect() as client:
        made = client.packet(id)
    if as_json:
        show(made, text, as_json=True)
    else:
        print(made.markdown(), end="")


@command
def ledgers(id: Id, as_json: Json = False) -> None:
    """Show constraints, state, evidence, decisions and waits."""
    with connect() as client:
        show(client.ledgers(id), steering.ledgers, as_json=as_json)


@command
def artifacts(
    id: Id,
    kind: Annotated[
        ArtifactKind | None, typer.Option(metavar="KIND", help="Only artifacts of this kind.")
    ] = None,
    replaced: Annotated[bool, typer.Option("--replaced", help="Include earlier revisions.")] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """List an intent's artifacts (saved results), and whether each is still valid."""
    with connect() as client:
        found = fetch_pages(partial(client.artifacts, id, kind=kind, replaced=replaced), limit, cursor)
    show(found, steering.artifacts, as_json=as_json)


@command
def artifact(
    id: Id, name: Annotated[str, typer.Argument(help="The artifact's name or id.")], as_json: Json = False
) -> None:
    """Show one artifact, with its value."""
    with connect() as client:
        show(client.artifact(id, name), steering.artifact, as_json=as_json)


@command
def constrain(
    id: Id,
    words: Annotated[str, typer.Argument(metavar="TEXT", help="The constraint, in words.")],
    withhold: Annotated[list[str] | None, typer.Option(help="An effect to refuse; may be repeated.")] = None,
    until: Annotated[str | None, typer.Option(help="When it expires: a time, or a wait such as 2h.")] = None,
    scope: Scope = "",
    as_json: Json = False,
) -> None:
    """Add a constraint to the ledger, without stopping anything."""
    with connect() as client:
        made = client.constrain(
            id, words, scope=scope, until=parse_time("--until", until), withhold=withhold or ()
        )
    show(made, steering.constraint, as_json=as_json)


@command
def lift(
    id: Id,
    constraint: Annotated[str, typer.Argument(help="The constraint's id, from `rescind ledgers`.")],
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Lift a constraint that is in the ledger."""
    with connect() as client:
        show(client.lift(id, constraint, reason=reason), steering.constraint, as_json=as_json)


@command
def observe(
    id: Id,
    resource: Annotated[str, typer.Argument(help="The resource, by the name that the workers use.")],
    reference: Annotated[str, typer.Argument(help="Its current commit, ETag or version.")],
    as_json: Json = False,
) -> None:
    """Record that an outside resource has changed, and mark the artifacts that depend on it."""
    with connect() as client:
        seen = client.observe(id, resource, reference)
    message = f"{seen.id} is at {seen.current}; it was found at {seen.found}."
    show(seen, lambda _: text(message), as_json=as_json)
